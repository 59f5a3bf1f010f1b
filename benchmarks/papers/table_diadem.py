"""Table 3 of the filter paper: voxel classification on OP_4, with L1 logistic regression."""

from functools import partial

import numpy as np
from scipy.special import expit
from threadpoolctl import threadpool_limits

import sepdask as sd
from benchmarks.common import hardware, times_in_turn
from benchmarks.datasets import cached, diadem
from benchmarks.papers.strategies import (
    approximations,
    as_probability,
    filtered_by_fft,
    paper_scores,
    parse_options,
    print_header,
    print_row,
)

VOXEL_SIZE = (3.03, 1, 1)
OOF_RADII = (1.5, 2, 3, 4)  # those of the masks' tubes
BASELINE = "NON-SEP-FFT(49)"


def predictors(image, cache):
    """By row: functions that give the probabilities of ``image``, and that only filter it."""
    bank, separable = approximations("diadem", 16, cache)
    banks = {
        BASELINE: bank,
        "SEP-CPD(49)": separable["svd"],
        "SEP-COMB*(16)": separable["comb"],
        "SEP-TD*(16)": separable["td"],
    }
    train = partial(
        sd.train, *diadem("training")[:2], classifier="logistic", samples=200_000, zero="background"
    )
    models = {
        name: cached(cache, f"diadem-{name.replace('*', '')}.model", partial(train, bank=bank))
        for name, bank in banks.items()
    }
    responses = np.empty((len(bank), *image.shape), np.float32)

    def by_fft(model):
        (weights,), (biases,) = model.classifier.weights, model.classifier.biases
        logits = weights.T @ filtered_by_fft(model, image[None], responses) + biases
        return expit(logits).reshape(image.shape)

    def only_filter(name, bank):
        method = {"method": "fft"} if name == BASELINE else {}
        bank = bank if method else bank.basis
        return partial(sd.convolve, image, bank, out=responses[: len(bank)], **method)

    filterers = {name: only_filter(name, bank) for name, bank in banks.items()}
    return {
        "thresholding": lambda: image / np.float32(255),
        "OOF": lambda: as_probability(sd.oriented_flux(image, OOF_RADII, voxel_size=VOXEL_SIZE)),
        BASELINE: partial(by_fft, models.pop(BASELINE)),
    } | {
        name: lambda m=model: m.predict_proba(image)[1] for name, model in models.items()
    }, filterers


if __name__ == "__main__":
    options = parse_options(__doc__)
    print(hardware())
    (volume,), (truth,) = map(diadem("test").arrays, ("images", "labels"))
    rows, filtering = predictors(volume, options.cache)
    if options.only != "times":
        print_header("method", "AUC", "F", "VI", "RI")
        for row, predict in rows.items():
            print_row(row, *paper_scores(predict(), truth))
    if options.only != "scores":
        for title, functions in {"filtering and classifying": rows, "filtering": filtering}.items():
            with threadpool_limits(1):
                seconds = {row: times.min() for row, times in times_in_turn(functions, 2).items()}
            print_header(title, "seconds", f"times {BASELINE}")
            for row, best in seconds.items():
                print_row(row, best, f"{seconds[BASELINE] / best:.1f}")
