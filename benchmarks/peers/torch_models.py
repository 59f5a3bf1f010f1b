"""A deep model as PyTorch layers, and a standard U-Net."""

import numpy as np
import torch
from torch import nn

from sepdask.models.classifiers.deep import bank_taps


def _convolution(weights, biases=None, **options):
    weights = torch.tensor(np.ascontiguousarray(weights, np.float32))
    n_in = weights.shape[1] * options.get("groups", 1)
    kind = nn.Conv2d if weights.ndim == 4 else nn.Conv3d
    layer = kind(n_in, len(weights), weights.shape[2:], bias=biases is not None, **options)
    layer.weight.data = weights
    if biases is not None:
        layer.bias.data = torch.tensor(np.array(biases))
    return layer


class _Stage(nn.Module):
    def __init__(self, stage, factors, groups, *, by_axis, rectify):
        super().__init__()
        ndim, filters = len(factors), []
        for axis, factor in enumerate(factors):
            shape = [factor.shape[1] if other == axis else 1 for other in range(ndim)]
            if not (factor.shape[1] == 1 and (factor == 1).all()):
                filters.append(factor.reshape(len(factor), 1, *shape))
        if filters and not by_axis:
            filters = [np.prod(np.broadcast_arrays(*filters), axis=0)]
        layers = [
            _convolution(taps, groups=len(taps) if i else groups, dilation=stage.dilations)
            for i, taps in enumerate(filters)
        ]
        mixing = _convolution(stage.weights.T[..., *[None] * ndim], stage.biases)
        self.layers, self.rectify = nn.Sequential(*layers, mixing), rectify
        reaches = [f.shape[1] // 2 * d for f, d in zip(factors, stage.dilations, strict=True)]
        self.inner = [slice(n, -n or None) for n in reaches] if stage.residual else None

    def forward(self, values):
        mixed = self.layers(values)
        if self.inner:
            mixed += values[..., *self.inner]
        return mixed.relu_() if self.rectify else mixed


def as_torch(model, *, by_axis):
    """Takes a normalised image with its halo. Filters run ``by_axis``, or as outer products."""
    first, *rest = stages = model.classifier.stages
    factors, n_channels = bank_taps(model.features), len(model.channels)
    return nn.Sequential(
        _Stage(first, factors, n_channels, by_axis=by_axis, rectify=True),
        *(
            _Stage(s, s.factors, len(s.weights), by_axis=by_axis, rectify=s is not stages[-1])
            for s in rest
        ),
    ).eval()


class UNet(nn.Module):
    """Ronneberger et al.'s, padded: five levels of 64 to 1,024 channels."""

    def __init__(self, n_channels, widths=(64, 128, 256, 512, 1024)):
        super().__init__()

        def twice(n_in, n_out):
            first, second = (nn.Conv2d(n, n_out, 3, padding=1) for n in (n_in, n_out))
            return nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True))

        self.down = nn.ModuleList(map(twice, (n_channels, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.up = nn.ModuleList(twice(2 * n, n) for n in widths[-2::-1])
        self.last = nn.Conv2d(widths[0], 1, 1)

    def forward(self, values):
        skips = []
        for level in self.down:
            values = level(nn.functional.max_pool2d(values, 2) if skips else values)
            skips.append(values)
        for grow, level, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            values = level(torch.cat([skip, grow(values)], 1))
        return self.last(values)
