"""What Tables 2 and 3 of the filter paper share: its strategies, and its way of scoring."""

import argparse
from pathlib import Path

import numpy as np

import sepdask as sd
from benchmarks.datasets import cached, learned_bank
from sepdask.learn.bank.learning import fade_edges


def parse_options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--cache", type=Path, help="keep banks and models in this folder")
    parser.add_argument("--only", choices=("scores", "times"))
    return parser.parse_args()


def approximations(name, rank, cache):
    """The bank that `train` would approximate, and each separable form of it."""
    bank = fade_edges(learned_bank(name, cache))
    choices = {"svd": {}, "comb": {"rank": rank}, "td": {"rank": rank}}
    return bank, {
        method: cached(
            cache,
            f"{name}-{method}.bank",
            lambda method=method: sd.approximate(bank, method=method, **choices[method]),
        )
        for method in choices
    }


def filtered_by_fft(model, image, out):
    """The responses of a non-separable model to ``image`` (C, *spatial), into ``out``."""
    features = model.features
    scaling = features.normalisation
    for c, (bank, part) in enumerate(zip(features.banks, np.split(out, len(image)), strict=True)):
        sd.convolve((image[c] - scaling.offset[c]) * scaling.scale[c], bank, method="fft", out=part)
    return out.reshape(len(out), -1)


def as_probability(strength):
    """Keeps the order of the values, which is all that the scores depend on."""
    positive = np.maximum(strength, 0).astype(np.float32)
    return positive / (positive + positive.max() / 10)


def paper_scores(probability, truth, mask=None):
    """AUC; and F-measure, VI and RI at the threshold with the best F-measure."""
    threshold = sd.evaluate(probability, truth, mask=mask).best_threshold
    scores = sd.evaluate(probability, truth, mask=mask, threshold=threshold)
    return scores.auc, scores.f1, scores.variation_of_information, scores.rand_index


def print_row(*cells):
    texts = (f"{c:.4f}" if isinstance(c, float) else c or "" for c in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(*names):
    print()
    print_row(*names)
    print(f"|{'---|' * len(names)}")
