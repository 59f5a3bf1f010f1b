"""Learning atoms on two worker processes beside one."""

import argparse
from contextlib import ExitStack
from functools import partial

import numpy as np
from PIL import Image

import sepdask as sd
from benchmarks.common import data_folder, hardware
from benchmarks.papers.learn_workers import measure
from sepdask.cluster.connect import connect

SIGMA = 10
CASES = {
    "the default, 65,536 patches": {},
    "250,000 patches": {"n_patches": 250_000},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="the quickest round counts")
    rounds = parser.parse_args().rounds
    rng, folder = np.random.default_rng(0), data_folder() / "denoise"
    clean = [np.array(Image.open(folder / f"{name}.png"), float) for name in ("barbara", "boat")]
    images = [image + rng.normal(0, SIGMA, image.shape) for image in clean]

    def learn(client, **arguments):
        return sd.learn_dictionary(images, sigma=SIGMA, client=client, **arguments)

    print(f"K-SVD on Barbara and Boat, sigma {SIGMA}, sampling included. {hardware()}\n")
    print("| case | workers | seconds | speed-up | client CPU | workers' CPU | equal atoms |")
    print("|---" * 7 + "|")
    with ExitStack() as opened:
        clients = {count: opened.enter_context(connect(workers=count)) for count in (1, 2)}
        for client in clients.values():  # so that each worker has loaded its kernels
            learn(client, iterations=1)
        for case, arguments in CASES.items():
            runs = {count: [] for count in clients}
            for _ in range(rounds):
                for count, client in clients.items():
                    runs[count].append(measure(client, partial(learn, **arguments)))
            best = {count: min(runs[count], key=lambda run: run[1]) for count in runs}
            for count, (dictionary, seconds, own, busy, _) in best.items():
                print(
                    f"| {case} | {count} | {seconds:.1f} | {best[1][1] / seconds:.2f} | {own:.1f} "
                    f"| {' + '.join(f'{value:.1f}' for value in busy)} "
                    f"| {np.array_equal(dictionary.atoms, best[1][0].atoms)} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
