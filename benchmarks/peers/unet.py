"""A standard U-Net in PyTorch, and its usual training for a given amount of CPU time."""

import time
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.peers.ilastik import best_threshold
from sepdask.geometry import Grid, Region

# Narrower than the speed benchmark's, as a wider one gets too few steps in the time.
TRAINED_WIDTHS = {2: (16, 32, 64, 128), 3: (8, 16, 32, 64)}
PATCHES = {2: ((64, 64), 4), 3: ((16, 48, 48), 2)}  # and their number in a step
TILE, MARGIN, CELL = {2: 1024, 3: 128}, 24, 8
LAYOUTS = {2: torch.channels_last, 3: torch.channels_last_3d}


class UNet(nn.Module):
    """Ronneberger et al.'s, padded, with batch normalisation, in 2D or 3D."""

    def __init__(self, ndim, n_channels, widths=(16, 32, 64, 128)):
        super().__init__()
        convolution, transposed, norm, pool = (
            getattr(nn, f"{name}{ndim}d")
            for name in ("Conv", "ConvTranspose", "BatchNorm", "MaxPool")
        )

        def twice(n_in, n_out):
            return nn.Sequential(
                *(convolution(n_in, n_out, 3, padding=1), norm(n_out), nn.ReLU(inplace=True)),
                *(convolution(n_out, n_out, 3, padding=1), norm(n_out), nn.ReLU(inplace=True)),
            )

        self.down = nn.ModuleList(map(twice, (n_channels, *widths), widths))
        self.grow = nn.ModuleList(transposed(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.up = nn.ModuleList(twice(2 * n, n) for n in widths[-2::-1])
        self.pool, self.last = pool(2), convolution(widths[0], 1, 1)

    def forward(self, values):
        skips = []
        for level in self.down:
            values = level(self.pool(values) if skips else values)
            skips.append(values)
        for grow, level, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            values = level(torch.cat([skip, grow(values)], 1))
        return self.last(values)

    def fused(self):
        """For inference, with the normalisations folded into the convolutions."""
        for level in (*self.eval().down, *self.up):
            for at in (0, 3):
                level[at] = nn.utils.fuse_conv_bn_eval(level[at], level[at + 1])
                level[at + 1] = nn.Identity()
        return self


def _normalised(image):
    """By each image's own percentiles, as StarDist and CSBDeep do.

    The upper one is of the voxels above the lower, as a sparse image may be 99.8% zeros.
    """

    def scaled(values):
        values = values.astype(np.float32) - np.float32(np.percentile(values, 3))
        return values / np.float32(np.percentile(values[values > 0], 99.8) if values.max() else 1)

    return np.stack(list(map(scaled, image)))


class UNetPeer(NamedTuple):
    """Images are (C, *spatial)."""

    network: UNet
    threshold: float

    @classmethod
    def train(cls, images, labels, masks, seconds):
        """AdamW on cross-entropy and soft Dice, with flips and random gain and offset."""
        torch.manual_seed(0)
        ndim, rng = labels[0].ndim, np.random.default_rng(0)
        network = UNet(ndim, len(images[0]), TRAINED_WIDTHS[ndim]).to(memory_format=LAYOUTS[ndim])
        optimiser = torch.optim.AdamW(network.parameters(), weight_decay=1e-2)
        batches, started = _batches(images, labels, masks, rng), time.process_time()
        while (done := (time.process_time() - started) / seconds) < 1:
            optimiser.param_groups[0]["lr"] = 3e-3 * min(done / 0.03 + 0.01, 1 - done)
            image, truth, weight = next(batches)
            logits = network(image.to(memory_format=LAYOUTS[ndim]))
            found, truth = logits.sigmoid() * weight, truth * weight
            loss = functional.binary_cross_entropy_with_logits(logits, truth, weight)
            loss = loss - (2 * (found * truth).sum() + 1) / (found.sum() + truth.sum() + 1)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        peer, parts = cls(network.fused(), 0.5), []
        for index in rng.permutation(len(images)):
            scores = peer.scores(images[index])
            parts.append([values[masks[index]][::7] for values in (labels[index], scores)])
            if sum(len(truth) for truth, _ in parts) > 1_000_000:
                break
        truth, scores = map(np.concatenate, zip(*parts, strict=True))
        return peer._replace(threshold=best_threshold(truth, scores))

    @torch.inference_mode()
    def scores(self, image):
        """In overlapping tiles."""
        values, out = _normalised(image), np.empty(image.shape[1:], np.float32)
        for tile in Grid(out.shape, (TILE[out.ndim],) * out.ndim):
            box = tile.grown((MARGIN,) * out.ndim, out.shape)
            given = np.pad(
                values[:, *box.slices], [(0, 0), *((0, -n % CELL) for n in box.shape)], "edge"
            )
            logits = self.network(torch.from_numpy(given[None]).to(memory_format=LAYOUTS[out.ndim]))
            out[tile.slices] = logits[0, 0][tile.relative_to(box).slices].sigmoid()
        return out


def _batches(images, labels, masks, rng):
    """Yield (images, labels, weights). Two patches in three lie around a foreground voxel."""
    shape, count = PATCHES[labels[0].ndim]
    stacks = [
        np.pad(
            np.concatenate([_normalised(image), [truth & mask, mask]], dtype=np.float32),
            [(0, 0), *((0, max(p - n, 0)) for p, n in zip(shape, mask.shape, strict=True))],
            "symmetric",
        )
        for image, truth, mask in zip(images, labels, masks, strict=True)
    ]
    objects = [np.flatnonzero(stack[-2]) for stack in stacks]
    chances = np.array([len(found) for found in objects]) / sum(map(len, objects))

    def patch():
        if rng.random() < 2 / 3:
            stack = stacks[index := rng.choice(len(stacks), p=chances)]
            at = np.unravel_index(rng.choice(objects[index]), stack.shape[1:])
        else:
            at = rng.integers((stack := stacks[rng.integers(len(stacks))]).shape[1:])
        start = np.clip(at - rng.integers(shape), 0, np.subtract(stack.shape[1:], shape))
        part = stack[:, *Region.whole(shape).shifted(start).slices]
        part = np.flip(part, tuple(1 + np.flatnonzero(rng.integers(2, size=len(shape)))))
        part = (part.swapaxes(-1, -2) if rng.random() < 0.5 else part).copy()
        part[:-2] = part[:-2] * np.exp(rng.normal(0, 0.2)) + rng.normal(0, 0.05)
        return part

    while True:
        batch = torch.from_numpy(np.stack([patch() for _ in range(count)]))
        yield batch[:, :-2], batch[:, -2:-1], batch[:, -1:]
