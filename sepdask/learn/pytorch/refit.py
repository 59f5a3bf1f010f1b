"""Fit separable layers to what the original ones do on real inputs, not to their weights.

Inputs are smooth and seldom centred, so some errors in a filter matter far more than others.
Layers are fitted in the order that they run, so each also makes up for the earlier ones' errors.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from sepdask.errors import InputError
from sepdask.learn.pytorch.layers import Convolution, layer_kind, with_replacements

# Relative to the inputs' variance. It keeps the original filters where examples say nothing.
_RIDGE = 1e-4
_STEPS = 1000


def example_batches(examples: Any) -> list[torch.Tensor]:
    """Check the user's examples, and return them as a list of batches."""
    is_many = isinstance(examples, Iterable) and not isinstance(examples, torch.Tensor)
    batches = list(examples) if is_many else [examples]
    usable = (isinstance(b, torch.Tensor) and b.numel() and b.isfinite().all() for b in batches)
    if not batches or not all(usable):
        raise InputError(
            "examples must be a finite, non-empty tensor of the network's inputs, or an iterable "
            "of them. From a loader of pairs, give (inputs for inputs, _ in loader)."
        )
    return batches


def refit(
    network: nn.Module,
    replacements: Mapping[Convolution, nn.Sequential],
    batches: list[torch.Tensor],
) -> None:
    """Adjust each replacement in place. A layer that never runs is left as it is."""
    running_order = dict.fromkeys(
        layer for calls in _calls(network, {}, replacements, batches) for layer, _, _ in calls
    )
    fitted: dict[Convolution, nn.Sequential] = {}
    for layer in running_order:
        before, after = (_calls(network, swaps, [layer], batches) for swaps in ({}, fitted))
        moments = _Moments(layer)
        for old, new in zip(before, after, strict=True):
            if [call[1].shape for call in old] != [call[1].shape for call in new]:
                raise InputError(
                    "The network takes another path once its layers are separable, so they cannot "
                    "be matched with the original ones. Leave examples out."
                )
            for (_, _, wanted), (_, inputs, _) in zip(old, new, strict=True):
                moments.add(inputs, wanted)
        _fit(replacements[layer], moments)
        fitted[layer] = replacements[layer]


def _calls(
    network: nn.Module,
    swaps: Mapping[Convolution, nn.Module],
    watched: Iterable[Convolution],
    batches: list[torch.Tensor],
) -> Iterator[list[tuple[Convolution, torch.Tensor, torch.Tensor]]]:
    """For each batch, the layer, input and output of every call of a ``watched`` layer."""
    calls: list[Any] = []
    originals = {copy.deepcopy(layer): layer for layer in watched}

    def record(twin: Convolution, args: Any, kwargs: Any, output: torch.Tensor) -> None:
        inputs = args[0] if args else kwargs["input"]
        calls.append((originals[twin], inputs.clone(), output.clone()))  # ReLUs may work in place

    for twin in originals:
        twin.register_forward_hook(record, with_kwargs=True)
    # Copies, because hooks and evaluation mode would change the caller's modules.
    twins = {layer: twin for twin, layer in originals.items()}
    twins |= {layer: copy.deepcopy(stages) for layer, stages in swaps.items()}
    observed = with_replacements(network, twins).eval()
    for batch in batches:
        with torch.no_grad():
            observed(batch.clone())
        yield calls.copy()
        calls.clear()


class _Moments:
    """For each group of a layer, sums over the patches that it reads and the responses wanted."""

    def __init__(self, layer: Convolution) -> None:
        self.layer, taps = copy.deepcopy(layer).eval(), math.prod(layer.kernel_size)
        geometry = ("kernel_size", "stride", "padding", "dilation", "padding_mode")
        options = {name: getattr(layer, name) for name in geometry}
        # One filter for each tap: this cuts patches exactly as the layer does.
        self.cut = nn.utils.skip_init(layer_kind(layer), 1, taps, bias=False, **options)
        self.cut.requires_grad_(False).weight.copy_(torch.eye(taps).view_as(self.cut.weight))
        self.count = 0
        self.sums: list[Any] = [0] * 4

    def add(self, inputs: torch.Tensor, wanted: torch.Tensor) -> None:
        ndim, groups = len(self.layer.kernel_size), self.layer.groups
        images, responses = (t.cpu().reshape(-1, *t.shape[-ndim - 1 :]) for t in (inputs, wanted))
        positions = math.prod(wanted.shape[-ndim:])
        step = max(2**22 // (images.shape[1] * self.cut.out_channels * positions), 1)
        for some, their in zip(images.split(step), responses.split(step), strict=True):
            patches = self.cut(some.flatten(0, 1)[:, None].float())
            x, y = (
                t.reshape(len(some), groups, -1, positions).permute(1, 2, 0, 3).flatten(2).double()
                for t in (patches, their)
            )
            parts = (x @ x.mT, y @ x.mT, x.sum(2, keepdim=True), y.sum(2, keepdim=True))
            self.sums = [known + part for known, part in zip(self.sums, parts, strict=True)]
            self.count += x.shape[2]


def _fit(stages: nn.Sequential, moments: _Moments) -> None:
    """Minimise the mean squared error of the responses, which the moments are enough to give."""
    xx, yx, x_mean, y_mean = (values / moments.count for values in moments.sums)
    power = xx.diagonal(dim1=1, dim2=2).mean()
    if not (power.isfinite() and yx.isfinite().all()):
        raise InputError("The network's responses to examples are not finite. Check their scale.")
    if stages.mix.bias is not None:  # it takes up the means
        xx, yx = xx - x_mean @ x_mean.mT, yx - y_mean @ x_mean.mT
    original = moments.layer.weight.detach().cpu().double().reshape(yx.shape)
    ridge = _RIDGE * (xx.diagonal(dim1=1, dim2=2).mean() + _RIDGE * power)
    xx, yx = xx + ridge * torch.eye(xx.shape[1]), yx + ridge * original
    scale = (original @ xx * original).sum()
    if not scale:  # all the inputs or all the weights are zero
        return
    values = [stage.weight.detach().cpu().double().clone().requires_grad_() for stage in stages]
    optimiser = torch.optim.LBFGS(
        values, max_iter=_STEPS, history_size=20, line_search_fn="strong_wolfe"
    )

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        filters = _full_filters(values, moments.layer)
        error = ((filters @ xx - 2 * yx) * filters).sum() / scale
        error.backward()
        return error.detach()

    optimiser.step(loss)
    with torch.no_grad():
        for stage, fitted in zip(stages, values, strict=True):
            stage.weight.copy_(fitted)
        if stages.mix.bias is not None:
            stages.mix.bias.copy_((y_mean - _full_filters(values, moments.layer) @ x_mean).ravel())


def _full_filters(weights: list[torch.Tensor], layer: Convolution) -> torch.Tensor:
    """The stages' full filters, as (groups, outputs, inputs × taps) within a group."""
    *factors, mix = weights
    groups, inputs = layer.groups, layer.in_channels // layer.groups
    basis = math.prod(factors[1:], start=factors[0]).flatten(1).unflatten(0, (groups, inputs, -1))
    mixing = mix.reshape(groups, -1, inputs, basis.shape[2])
    return torch.einsum("goik,gikt->goit", mixing, basis).flatten(2)
