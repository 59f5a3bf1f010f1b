"""A deep model on one core: in sepdask, in the fastest of several forms in PyTorch, and a U-Net."""

import argparse
import itertools
from functools import partial

import numpy as np
import torch

import sepdask as sd
from benchmarks.common import best_time, hardware, times_in_turn
from benchmarks.peers.torch_models import UNet, as_torch
from sepdask.geometry import Grid, Region

SHAPES = {2: (576, 576), 3: (64, 128, 128)}
TILES = {2: (144, 288, 576), 3: (64, 128)}


def torch_forms(model, image):
    """By name, functions that give the probabilities of the class that is not background."""
    how, ndim = model.features.normalisation, image.ndim - 1
    column = (-1, *[1] * ndim)

    def run(network, layout, tile):
        values = (image - how.offset.reshape(column)) * how.scale.reshape(column)
        padded = np.pad(values, [(0, 0), *((n, n) for n in model.halo)], "symmetric")
        out = np.empty(image.shape[1:], np.float32)
        for part in Grid(out.shape, (tile,) * ndim):
            context = Region.whole(part.padded(model.halo).shape).shifted(part.start)
            given = torch.from_numpy(padded[None, :, *context.slices]).to(memory_format=layout)
            out[part.slices] = network(given).sigmoid_()[0, 0]
        return out

    last = torch.channels_last if ndim == 2 else torch.channels_last_3d
    layouts = {"channels first": torch.contiguous_format, "channels last": last}
    filters = {"by axis": True, "outer products": False}
    return {
        f"{form}, {order}, tiles of {tile}": partial(
            run,
            as_torch(model, by_axis=filters[form]).to(memory_format=layouts[order]),
            layouts[order],
            tile,
        )
        for form, order, tile in itertools.product(filters, layouts, TILES[ndim])
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", help="as saved by `benchmarks.accuracy.defaults --classifier deep --save`"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    model = sd.load(options.model)
    how, shape = model.features.normalisation, SHAPES[len(model.axes)]
    noise = np.random.default_rng(0).standard_normal((*shape, len(how.scale)), np.float32)
    image = np.ascontiguousarray(np.moveaxis(how.offset + 0.1 * noise / how.scale, -1, 0))
    runs = {"sepdask": lambda: model.predict_proba(image, axes="c" + model.axes)[1]}
    expected, forms = runs["sepdask"](), torch_forms(model, image)
    for form in forms.values():
        np.testing.assert_allclose(form(), expected, atol=1e-3)
    fastest = min(forms, key=lambda name: best_time(forms[name], 1))
    runs[f"the same in PyTorch ({fastest})"] = forms[fastest]
    if len(shape) == 2:
        unet = UNet(len(image)).eval().to(memory_format=torch.channels_last)
        given = torch.from_numpy(image[None]).to(memory_format=torch.channels_last)
        runs["U-Net in PyTorch"] = lambda: unet(given)
    cost = model.classifier.stack(model.features).multiply_adds()
    print(f"{hardware()}\n{shape}, {cost:,} multiply-adds a voxel, a halo of {model.halo}")
    seconds = times_in_turn(runs, options.rounds)
    for name, times in seconds.items():
        ratios = times / seconds["sepdask"]
        print(
            f"{name:70}{expected.size / times.min() / 1e6:7.3f} M voxels/s"
            f"{np.median(ratios):7.1f}× ({ratios.min():.1f} to {ratios.max():.1f})"
        )


if __name__ == "__main__":
    with torch.inference_mode():
        main()
