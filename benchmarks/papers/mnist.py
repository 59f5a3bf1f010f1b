"""Table 5 of "Learning Separable Filters": separable layers in a small network on MNIST.

python -m benchmarks.papers.mnist [--cache DIR]
"""

import argparse
import copy
import gzip
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import sepdask as sd
from benchmarks.common import data_folder, hardware, times_in_turn

# Kernel sizes, and the paper's errors in percent before and after.
PAPER = {(5, 5): (5.17, 5.27), (5, 9): (4.17, 4.84), (9, 9): (3.17, 3.47)}
RANKS = {"0": 3, "3": 4}
BATCH, EPOCHS, EXAMPLES = 50, 5, 2000


def digits(part):
    def read(kind, header):
        packed = (data_folder() / "mnist" / f"{part}-{kind}-ubyte.gz").read_bytes()
        return torch.tensor(np.frombuffer(gzip.decompress(packed), np.uint8, offset=header))

    return read("images-idx3", 16).reshape(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


def papers_network(first, second):
    """With the sigmoids, mean pooling and starting weights of the toolbox that it used."""
    side = ((28 - first + 1) // 2 - second + 1) // 2
    network = nn.Sequential(
        *(nn.Conv2d(1, 6, first), nn.Sigmoid(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 12, second), nn.Sigmoid(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(12 * side**2, 10), nn.Sigmoid()),
    )
    for values in network.parameters():
        (nn.init.xavier_uniform_ if values.ndim > 1 else nn.init.zeros_)(values)
    return network


def trained(sizes, images, labels, cache):
    torch.manual_seed(0)
    network = papers_network(*sizes)
    path = cache and cache / f"mnist_{sizes[0]}_{sizes[1]}.pt"
    if path and path.exists():
        network.load_state_dict(torch.load(path, weights_only=True))
        return network
    targets = nn.functional.one_hot(labels)
    optimiser = torch.optim.SGD(network.parameters(), lr=1)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimiser.zero_grad()
            ((network(images[batch]) - targets[batch]).square().sum() / (2 * BATCH)).backward()
            optimiser.step()
    if path:
        cache.mkdir(parents=True, exist_ok=True)
        torch.save(network.state_dict(), path)
    return network


def distilled(network, original, images):
    """One pass of training towards the original's logits. It sees no labels."""
    network, batches = copy.deepcopy(network), images.split(BATCH)
    rates = [0.005 * values.square().mean().sqrt().item() for values in network.parameters()]
    optimiser = torch.optim.Adam([{"params": values} for values in network.parameters()])
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, rates, total_steps=len(batches), cycle_momentum=False
    )
    student, teacher = network[:-1], original[:-1]
    for batch in batches:
        with torch.no_grad():
            wanted = teacher(batch)
        optimiser.zero_grad()
        nn.functional.mse_loss(student(batch), wanted).backward()
        optimiser.step()
        schedule.step()
    return network


@torch.no_grad()
def classify(network, images):
    return torch.cat([network(batch).argmax(dim=1) for batch in images.split(BATCH)])


@torch.no_grad()
def convolutions_alone(network, images):
    """A function that runs only the two convolutions, on their usual inputs."""
    inputs = [(k, network[:k](batch)) for batch in images.split(BATCH) for k in (0, 3)]
    return torch.no_grad()(lambda: all(len(network[k](values)) for k, values in inputs))


def multiplications(network, image):
    with FlopCounterMode(display=False) as counter:
        network(image[None])
    return counter.get_total_flops() // 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, metavar="DIR", help="keep the trained networks here")
    cache = parser.parse_args().cache
    torch.set_num_threads(1)
    training, (images, labels) = digits("train"), digits("t10k")
    print(f"{hardware()}, PyTorch {torch.__version__}, one thread, batches of {BATCH}\n")
    names = "error | change | paper | multiplications | s | speed-up | of the convolutions"
    print(f"| kernels | network | {names} |\n{'|---' * 9}|")
    for sizes, (before, after) in PAPER.items():
        original = trained(sizes, *training, cache)
        examples = training[0][:EXAMPLES].split(BATCH)
        fitted = sd.separate_network(original, rank=RANKS, examples=examples)
        networks = {
            "original": original,
            "separable": sd.separate_network(original, rank=RANKS),
            "with examples": fitted,
            "compiled": sd.separate_network(original, rank=RANKS, examples=examples, compiled=True),
            "then distilled": distilled(fitted, original, training[0]),
        }
        runs = {name: partial(classify, network, images) for name, network in networks.items()}
        errors = {name: 100 * (run() != labels).double().mean() for name, run in runs.items()}
        seconds = {name: times.min() for name, times in times_in_turn(runs, 3).items()}
        parts = {name: convolutions_alone(network, images) for name, network in networks.items()}
        alone = {name: times.min() for name, times in times_in_turn(parts, 3).items()}
        published = {"original": f"{before}%", "separable": f"{after}%"}
        for name, network in networks.items():
            print(
                f"| {sizes[0]}, {sizes[1]} | {name} | {errors[name]:.2f}% "
                f"| {errors[name] - errors['original']:+.2f} | {published.get(name, '')} "
                f"| {multiplications(network, images[0]):,} | {seconds[name]:.2f} "
                f"| {seconds['original'] / seconds[name]:.2f} "
                f"| {alone['original'] / alone[name]:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
