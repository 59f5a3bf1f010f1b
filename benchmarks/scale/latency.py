"""Segment from s3:// to s3:// with 50 ms added to each request, against a local disk.

    python -m benchmarks.scale.latency

The time is that of whole `segment` calls with default settings on warm workers: opening,
creating the output, every pyramid level and finishing. The store runs on the same cores, speaks
plain HTTP on loopback, and has no limit on bandwidth. The local input is in the page cache.
The model has the shape of a default one, or with --classifier logistic of the cheapest.
"""

import argparse
import multiprocessing
import os
import socket
import tempfile
from pathlib import Path

import numpy as np

import sepdask as sd
from benchmarks.common import hardware, random_model, timed
from benchmarks.scale.slow_store import serve
from benchmarks.volumes import logistic_model, write_noisy_volume
from sepdask.cluster.connect import connect


def compare(name, model, folder, requests, client):
    def run(root, image):
        out = f"{root}/{name}-{image}.ome.zarr"
        return sd.segment(f"{root}/inputs/{image}.zarr", model, out, client=client)

    places = (folder, "s3://bucket")
    for root in places:
        run(root, "warm-up")
    before = requests.value
    (local, local_time), (remote, remote_time) = (
        timed(lambda root=root: run(root, "image")) for root in places
    )
    count = requests.value - before
    coarse = (sd.open_image(report.output, level=2).values for report in (local, remote))
    np.testing.assert_array_equal(*coarse)
    rates = [local.voxels / seconds / 1e6 for seconds in (local_time, remote_time)]
    print(
        f"| {name} | {rates[0]:.1f} ({local_time:.1f} s) | {rates[1]:.1f} ({remote_time:.1f} s) "
        f"| {count} | {rates[1] / rates[0]:.0%} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--planes", type=int, default=384, help="of 1024 x 1024 uint16")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--delay", type=float, default=0.05, help="seconds")
    parser.add_argument("--classifier", choices=["mlp", "logistic"], default="mlp")
    options = parser.parse_args()
    models = {
        "logistic": logistic_model(),
        "mlp": random_model((13, 13, 13), 16, (32, 16), offset=2024, scale=12**0.5 / 2048),
    }
    with tempfile.TemporaryDirectory() as name, socket.create_server(("127.0.0.1", 0)) as listener:
        folder = Path(name)
        write_noisy_volume(folder / "inputs/image.zarr", (options.planes, 1024, 1024))
        write_noisy_volume(folder / "inputs/warm-up.zarr", (32, 300, 300))
        os.environ.pop("AWS_ENDPOINT_URL_S3", None)
        os.environ |= {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "unused",
            "AWS_SECRET_ACCESS_KEY": "unused",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        context = multiprocessing.get_context("spawn")
        requests = context.Value("l")
        server = context.Process(target=serve, args=(listener, folder, options.delay, requests))
        server.start()
        print(f"{hardware()}; workers: {options.workers}; {options.planes} x 1024 x 1024\n")
        print(f"| model | local, Mvoxel/s | {1000 * options.delay:g} ms away | requests | ratio |")
        print("|---|---|---|---|---|")
        try:
            with connect(workers=options.workers) as client:
                compare(options.classifier, models[options.classifier], folder, requests, client)
        finally:
            server.kill()
            server.join()


if __name__ == "__main__":
    main()
