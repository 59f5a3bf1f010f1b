import copy
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import sepdask as sd

if find_spec("torch"):
    import torch
    from torch import nn
    from torch.nn.utils import prune

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs the torch extra")


def relative_error(found, expected):
    assert found.shape == expected.shape
    return ((found - expected).norm() / expected.norm()).item()


def planted(layer, rank):
    """Give each input channel's filters a separable basis of their own, of exactly ``rank``."""
    rng = np.random.default_rng(0)
    for group in layer.weight.data.chunk(layer.groups):
        for filters in group.unbind(1):
            factors = [rng.normal(size=(rank, n)) for n in layer.kernel_size]
            bank = sd.SeparableBank(factors, rng.normal(size=(len(filters), rank)))
            filters.copy_(torch.tensor(bank.reconstruct().filters))
    return layer


def test_without_torch_the_error_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"pip install 'sepdask\[torch\]'"):
        sd.separate_network(None, rank=2)


@needs_torch
def test_no_public_name_imports_torch():
    code = "import sys; from sepdask import *; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@needs_torch
@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((3, 5), {"stride": (2, 3), "padding": (1, 3), "bias": False}),
        ((4, 3), {"padding": "same", "dilation": (1, 2), "padding_mode": "reflect"}),
        ((3, 3), {"padding": (2, 1), "stride": 2, "padding_mode": "circular"}),
        ((3, 4, 5), {"padding": (1, 0, 2), "stride": (1, 2, 1), "padding_mode": "replicate"}),
        ((3, 3, 3), {"padding": "same", "dilation": (2, 1, 3)}),
    ],
)
def test_a_layer_of_low_rank_is_reproduced(size, options):
    torch.manual_seed(0)
    kind = nn.Conv2d if len(size) == 2 else nn.Conv3d
    layer = planted(kind(2, 3, size, dtype=torch.float64, **options), 2)
    image = torch.randn(2, 2, *(9, 10, 11)[: len(size)], dtype=torch.float64)
    assert relative_error(sd.separate_network(layer, rank=2)(image), layer(image)) < 2e-3


@needs_torch
def test_groups_keep_their_channels():
    torch.manual_seed(0)
    layer, image = planted(nn.Conv2d(4, 6, 4, groups=2), 2), torch.randn(3, 4, 9, 9)
    for examples in (None, image):
        separated = sd.separate_network(layer, rank=2, examples=examples)
        assert relative_error(separated(image), layer(image)) < 2e-3


@needs_torch
def test_the_copy_keeps_sharing_and_trains_and_the_original_is_untouched():
    torch.manual_seed(0)
    shared, image = nn.Conv2d(1, 1, 3), torch.randn(4, 1, 9, 9)
    network = nn.Sequential(shared, nn.BatchNorm2d(1), nn.Sequential(shared), nn.Conv2d(1, 2, 1))
    before, random_state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    separated = sd.separate_network(network, rank=3, examples=[image])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert separated[0] is separated[2][0]
    assert [stage.kernel_size for stage in separated[0]] == [(3, 1), (1, 3), (1, 1)]
    assert type(separated[3]) is nn.Conv2d
    assert relative_error(separated(image), copy.deepcopy(network)(image)) < 1e-2
    separated(image).square().sum().backward()
    assert all(values.grad is not None for values in separated.parameters())
    torch.optim.SGD(separated.parameters(), lr=1).step()
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert network.training and not shared._forward_hooks


@needs_torch
def test_only_named_layers_change():
    network = nn.Sequential(nn.Conv2d(1, 1, 3), nn.Sequential(nn.Conv2d(1, 4, 3))).eval()
    prune.l1_unstructured(network[0], "weight", 0.5)
    separated = sd.separate_network(network, rank={"1.0": 2}, examples=torch.ones(1, 1, 8, 8))
    assert torch.equal(separated[0].weight, network[0].weight)
    assert separated[1][0].mix.in_channels == 2
    assert not any(module.training for module in separated.modules())


@needs_torch
@pytest.mark.parametrize("bias", [True, False])
def test_examples_lower_the_error_on_unseen_inputs_like_them(bias):
    torch.manual_seed(0)
    layer = nn.Conv2d(2, 6, 5, bias=bias)
    images = 1 + nn.functional.avg_pool2d(torch.randn(20, 2, 24, 24), 7, stride=1)
    images[:, 1] = 0  # a dead channel
    plain, fitted = (sd.separate_network(layer, rank=2, examples=e) for e in (None, images[:10]))
    errors = [relative_error(net(images[10:]), layer(images[10:])) for net in (plain, fitted)]
    assert errors[1] < errors[0] / 2


@needs_torch
def test_examples_fit_a_3d_network_with_activations_in_place():
    torch.manual_seed(0)
    first = nn.Conv3d(1, 4, 3, padding=1, stride=(1, 2, 2), padding_mode="reflect")
    network = nn.Sequential(first, nn.ReLU(inplace=True), nn.Conv3d(4, 4, (2, 3, 3), groups=2))
    images = nn.functional.avg_pool3d(torch.randn(16, 1, 10, 16, 16), 5, stride=1) * 10
    plain, fitted = (sd.separate_network(network, rank=2, examples=e) for e in (None, images[:8]))
    errors = [relative_error(net(images[8:]), network(images[8:])) for net in (plain, fitted)]
    assert errors[1] < errors[0]
    network[1].inplace = False
    assert torch.equal(
        sd.separate_network(network, rank=2, examples=images[:8])(images), fitted(images)
    )


@needs_torch
def test_refusals_name_the_cause():
    class Doubled(nn.Conv2d):
        def forward(self, image):
            return 2 * super().forward(image)

    layer, hooked = nn.Conv2d(1, 1, 3), nn.Conv2d(1, 1, 3)
    hooked.register_forward_hook(lambda *_: None)
    for network, options, cause in [
        (layer.state_dict(), {}, "torch.nn.Module"),
        (nn.Linear(2, 2), {}, "no Conv2d"),
        (layer, {"rank": 0}, "rank is 0"),
        (nn.Sequential(layer), {"rank": {"conv": 2}}, "one of 0"),
        (nn.Sequential(layer, layer), {"rank": {"0": 2, "1": 3}}, "shared"),
        (Doubled(1, 1, 3), {}, "own forward"),
        (hooked, {}, "hooks"),
        (layer, {"examples": []}, "empty"),
        (layer, {"examples": [(torch.ones(1, 1, 5, 5), 0)]}, "loader"),
    ]:
        with pytest.raises(sd.InputError, match=cause):
            sd.separate_network(network, **({"rank": 2} | options))


@needs_torch
@pytest.mark.parametrize(
    ("size", "options", "shape"),
    [
        ((5, 4), {}, (50, 3, 9, 11)),
        ((3, 5), {"padding": (2, 1), "dilation": (2, 1), "bias": False}, (1, 3, 17, 40)),
        ((3, 1, 2), {"padding": "same", "padding_mode": "reflect"}, (3, 3, 4, 5, 6)),
        ((3, 3), {"stride": 2}, (2, 3, 9, 9)),
        ((3, 3), {}, (3, 9, 9)),
    ],
)
def test_compiled_layers_equal_pytorchs_and_still_train(size, options, shape):
    torch.manual_seed(0)
    layer = planted((nn.Conv2d, nn.Conv3d)[len(size) - 2](3, 7, size, **options), 2)
    plain, compiled = (sd.separate_network(layer, rank=2, compiled=c) for c in (False, True))
    images = torch.randn(shape)
    compiled(images).sum().backward()
    assert compiled.mix.weight.grad.any()
    with torch.no_grad():
        for network in plain, compiled:
            network.x.weight *= 2  # later training must not be missed
        assert relative_error(compiled(images), plain(images)) < 1e-6
        if len(shape) == len(size) + 2 and "stride" not in options:
            compiled.mix.register_forward_hook(lambda *_: pytest.fail("PyTorch ran it"))
            assert compiled(images).is_contiguous()
