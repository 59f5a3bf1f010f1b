"""The 3D networks on one core, beside `mlp` and a U-Net in PyTorch and in ONNX Runtime.

Times are CPU seconds. The parameters are random, which costs what trained ones do.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import zarr
from threadpoolctl import threadpool_limits

import sepdask as sd
from benchmarks.common import hardware, random_model, random_network, spread
from benchmarks.peers.unet import UNet

UNET_SHAPE = (64, 96, 96)  # without any halo, which flatters it


def models():
    made = {"mlp": random_model((13,) * 3, 16, (32, 16), 500, 0.01)}
    return made | {name: random_network(name) for name in ("multiscale", "deep")}


def unets(folder):
    """By name, functions that run a U-Net of 16 to 128 channels once."""
    import onnxruntime

    network, image = UNet(3, 1).fused(), torch.randn(1, 1, *UNET_SHAPE)
    torch.onnx.export(network, (image,), folder / "unet.onnx", input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "unet.onnx", options)
    network.to(memory_format=torch.channels_last_3d)
    return {
        "U-Net, PyTorch": partial(network, image.to(memory_format=torch.channels_last_3d)),
        "U-Net, ONNX Runtime": partial(session.run, None, {"x": image.numpy()}),
    }


def rates(runs, rounds):
    """Millions of voxels a CPU second, by name and round. ``runs`` are (function, voxels)."""
    found = {name: [] for name in runs}
    for _ in range(rounds):
        for name, (run, voxels) in runs.items():
            started = time.process_time()
            run()
            found[name].append(voxels / (time.process_time() - started) / 1e6)
    return {name: np.array(values) for name, values in found.items()}


def show(title, found, peer):
    print(f"\n| {title} | M voxels/s | times {peer} |\n|---|---|---|")
    for name, values in found.items():
        print(f"| {name} | {spread(values, '.2f')} | {spread(values / found[peer], '.2f')} |")


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=512, help="of the volume that is segmented")
    parser.add_argument("--rounds", type=int, default=3)
    options, made = parser.parse_args(), models()
    torch.set_num_threads(1)
    print(hardware())
    image = np.random.default_rng(0).integers(400, 600, (options.side,) * 3, np.uint16)
    part = image[:192, :256, :256]
    runs = {name: (run, np.prod(UNET_SHAPE)) for name, run in unets(folder).items()}
    for name, model in made.items():
        sd.segment(part[:20, :40, :40], model, folder / f"{name}.zarr", renormalise=False)
        runs[name] = (partial(model.predict_proba, part, renormalise=False), part.size)
    found = rates(runs, options.rounds)
    show("in memory", found, max(list(found)[:2], key=lambda name: np.median(found[name])))

    zarr.create_array(folder / "in.zarr", data=image, chunks=(64,) * 3, dimension_names="zyx")
    segment = partial(sd.segment, folder / "in.zarr", renormalise=False, overwrite=True)
    runs = {
        name: (partial(segment, made[name], folder / f"{name}.zarr"), image.size)
        for name in ("mlp", "multiscale")
    }
    show("zarr to zarr", rates(runs, options.rounds), "mlp")


if __name__ == "__main__":
    with torch.inference_mode(), threadpool_limits(1), tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
