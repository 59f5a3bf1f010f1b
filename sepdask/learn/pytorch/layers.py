"""Separable replacements for PyTorch's convolution layers, made only of its own modules."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from sepdask.errors import InputError, one_of, whole_number
from sepdask.filters.approximation import approximate

Convolution = Any  # a Conv2d or a Conv3d


def chosen_layers(network: Any, rank: int | Mapping[str, int]) -> dict[Convolution, int]:
    """The layers to replace, with their ranks. A layer with several names appears once."""
    if not isinstance(network, nn.Module):
        raise InputError(f"network is a {type(network).__name__}, but must be a torch.nn.Module.")
    modules = network.named_modules(remove_duplicate=False)
    layers = {name: m for name, m in modules if isinstance(m, nn.Conv2d | nn.Conv3d)}
    if not isinstance(rank, Mapping):
        wide = (name for name, m in layers.items() if sum(n > 1 for n in m.kernel_size) > 1)
        rank = dict.fromkeys(wide, whole_number("rank", rank))
    if not layers or not rank:
        raise InputError(
            "There is no Conv2d or Conv3d layer to separate. Kernels that are wide on only one "
            "axis are separable already, and a scripted or exported network has no such layers."
        )
    ranks: dict[Convolution, int] = {}
    for name, value in rank.items():
        layer = layers[one_of("A layer's name in rank", name, list(layers))]
        _check_plain(name, layer)
        number = whole_number(f"rank[{name!r}]", value)
        if ranks.setdefault(layer, number) != number:
            raise InputError(
                f"The layer {name!r} is shared under another name, with the rank {ranks[layer]} "
                f"there and {number} here. Give it one rank."
            )
    return ranks


def layer_kind(layer: Convolution) -> Any:
    """The plain PyTorch class of a layer."""
    return nn.Conv2d if isinstance(layer, nn.Conv2d) else nn.Conv3d


def _check_plain(name: str, layer: Convolution) -> None:
    """Refuse a layer that may do more than convolve, since its replacement would not."""
    methods = ("forward", "_conv_forward")
    if any(
        getattr(getattr(layer, m), "__func__", None) is not getattr(layer_kind(layer), m)
        for m in methods
    ):
        cause = "has its own forward method"
    elif layer._forward_hooks or layer._forward_pre_hooks:
        cause = "has hooks (pruning and uninitialised lazy layers use them)"
    elif not layer.weight.is_floating_point():
        cause = f"has weights of {layer.weight.dtype}"
    else:
        return
    raise InputError(
        f"The layer {name!r} {cause}, which a separable one would lose. Make it a plain "
        "convolution, or name only the other layers: rank={name: rank, ...}."
    )


def separable_layer(layer: Convolution, rank: int, seed: int) -> nn.Sequential:
    """A 1D convolution along each axis, then a pointwise one that mixes their responses."""
    # Reading a parametrised weight can change its state, as spectral normalisation does.
    weight = copy.deepcopy(layer).eval().weight.detach()
    size, groups, channels = layer.kernel_size, layer.groups, layer.in_channels
    filters = weight.cpu().double().numpy().reshape(groups, -1, channels // groups, *size)
    by_input = filters.swapaxes(1, 2).reshape(channels, -1, *size)
    banks = [approximate(bank, rank=rank, method="td", seed=seed) for bank in by_input]

    def stage(inputs: int, outputs: int, values: np.ndarray, **options: Any) -> Convolution:
        # skip_init leaves the caller's random numbers alone.
        made = nn.utils.skip_init(
            layer_kind(layer), inputs, outputs, device=weight.device, dtype=weight.dtype, **options
        )
        made.weight.data.copy_(torch.tensor(values).reshape(made.weight.shape))
        return made

    stages = nn.Sequential()
    inputs = channels
    for axis, name in enumerate("zyx"[-len(size) :]):
        factors = np.stack([bank.factors[axis] for bank in banks])
        along = stage(inputs, channels * rank, factors, groups=inputs, **_along(layer, axis))
        stages.add_module(name, along)
        inputs = channels * rank
    mixing = np.array([bank.weights for bank in banks]).reshape(
        groups, channels // groups, -1, rank
    )
    options = {"kernel_size": 1, "groups": groups, "bias": layer.bias is not None}
    stages.add_module("mix", stage(inputs, layer.out_channels, mixing.swapaxes(1, 2), **options))
    stages.requires_grad_(any(values.requires_grad for values in layer.parameters()))
    if layer.bias is not None:
        stages.mix.bias.data.copy_(layer.bias.detach())
    return stages.train(layer.training)


def _along(layer: Convolution, axis: int) -> dict[str, Any]:
    """The geometry of ``layer`` on one axis alone. Every padding mode acts axis by axis."""

    def only(values: tuple[int, ...], elsewhere: int) -> tuple[int, ...]:
        return tuple(value if i == axis else elsewhere for i, value in enumerate(values))

    return {
        "kernel_size": only(layer.kernel_size, 1),
        "stride": only(layer.stride, 1),
        "dilation": only(layer.dilation, 1),
        "padding": layer.padding if isinstance(layer.padding, str) else only(layer.padding, 0),
        "padding_mode": layer.padding_mode,
        "bias": False,
    }


def with_replacements(network: nn.Module, replacements: Mapping[Convolution, nn.Module]) -> Any:
    """A copy of ``network`` in which every reference to a layer leads to its replacement."""
    # Pruned layers keep computed tensors, which deepcopy refuses.
    held = (value for module in network.modules() for value in vars(module).values())
    computed = (value for value in held if isinstance(value, torch.Tensor) and not value.is_leaf)
    copies = {id(value): value.detach().clone() for value in computed}
    return copy.deepcopy(network, copies | {id(old): new for old, new in replacements.items()})
