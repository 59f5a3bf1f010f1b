"""Learning filters on two worker processes beside one: python -m benchmarks.papers.learn_workers"""

import argparse
import time
from contextlib import ExitStack

import numpy as np

import sepdask as sd
from benchmarks.common import hardware, timed
from benchmarks.datasets import diadem, drive
from sepdask.cluster.connect import connect


def worker_totals(dask_worker):
    return time.process_time(), dask_worker.transfer_outgoing_bytes_total


def measure(client, learn):
    """The bank; then seconds in all, of this process's CPU and of each worker's; and bytes sent."""
    before, start = client.run(worker_totals), time.process_time()
    bank, seconds = timed(lambda: learn(client))
    own, after = time.process_time() - start, client.run(worker_totals)
    busy, sent = np.transpose([np.subtract(after[name], before[name]) for name in after])
    return bank, seconds, own, busy, sent.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=["drive", "diadem"], default="drive")
    parser.add_argument("--rounds", type=int, default=1, help="the quickest round counts")
    options = parser.parse_args()
    split = {"drive": drive, "diadem": diadem}[options.data]("training")

    def learn(client, **arguments):
        return sd.learn_filters(split.images, masks=split.masks, client=client, **arguments)

    with ExitStack() as opened:
        clients = {count: opened.enter_context(connect(workers=count)) for count in (1, 2)}
        runs = {count: [] for count in clients}
        for client in clients.values():  # so that each worker has loaded its kernels
            sd.learn_filters(split.images[0], n_filters=2, size=3, client=client)
        for _ in range(options.rounds):
            for count, client in clients.items():
                runs[count].append(measure(client, learn))

    best = {count: min(runs[count], key=lambda run: run[1]) for count in runs}
    print(f"{best[1][0]} from {options.data}, sampling included. {hardware()}\n")
    print("| workers | seconds | speed-up | client and scheduler CPU | workers' CPU | MB sent |")
    print("|---|---|---|---|---|---|")
    for count, (_, seconds, own, busy, sent) in best.items():
        print(
            f"| {count} | {seconds:.1f} | {best[1][1] / seconds:.2f} | {own:.1f} "
            f"| {' + '.join(f'{value:.1f}' for value in busy)} | {sent / 1e6:.0f} |"
        )
    print(f"\nEqual filters: {np.array_equal(best[1][0].filters, best[2][0].filters)}")


if __name__ == "__main__":
    main()
