"""The 3D networks on one core, beside `mlp` and a U-Net in PyTorch and in ONNX Runtime.

Times are CPU seconds. The parameters are random, which costs what trained ones do with nothing
skipped.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.common import hardware, random_model, random_network, spread
from benchmarks.peers.unet import UNet
from benchmarks.speed.kernel import peak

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
    parser.add_argument("--rounds", type=int, default=3)
    options, made = parser.parse_args(), models()
    torch.set_num_threads(1)
    print(hardware())
    part = np.random.default_rng(0).integers(400, 600, (192, 256, 256), np.uint16)
    runs = {name: (run, np.prod(UNET_SHAPE)) for name, run in unets(folder).items()}
    for name, model in made.items():
        model.predict_proba(part[:20], renormalise=False)  # loads the kernels
        runs[name] = (partial(model.predict_proba, part, renormalise=False), part.size)
    found = rates(runs, options.rounds)
    show("in memory", found, max(list(found)[:2], key=lambda name: np.median(found[name])))
    best = max(peak() for _ in range(20))
    for name in "multiscale", "deep":
        cost = made[name].classifier.architecture(made[name].features).multiply_adds()
        share = spread(found[name] * 1e8 * cost / best, ".0f")
        print(f"{name}: {cost} multiply-adds a voxel, at {share}% of {best / 1e9:.0f} G a second")


if __name__ == "__main__":
    with torch.inference_mode(), threadpool_limits(1), tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
