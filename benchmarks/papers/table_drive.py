"""Table 2 of the filter paper: pixel classification on DRIVE, with forests."""

from functools import partial

import numpy as np
from scipy import ndimage

import sepdask as sd
from benchmarks.common import best_time, hardware
from benchmarks.datasets import cached, drive
from benchmarks.papers.strategies import (
    approximations,
    as_probability,
    filtered_by_fft,
    paper_scores,
    parse_options,
    print_header,
    print_row,
)
from sepdask.cluster.connect import connect

OOF_RADII = [(1, 2, 3), (1, 2, 3, 4, 5), (2, 3, 4, 5, 6, 7)]


def banks(cache):
    bank, separable = approximations("drive", 25, cache)
    images, _, masks = drive("training")
    learn = partial(sd.learn_filters, images, masks=masks, n_filters=25, separable=True)
    return {
        "NON-SEP(121)": bank,
        "NON-SEP-FFT(121)": bank,
        "SEP-SVD(121)": separable["svd"].basis,
        "SEP-DIRECT(25)": cached(cache, "drive-direct.bank", learn),
        "SEP-COMB*(25)": separable["comb"].basis,
        "SEP-TD*(25)": separable["td"].basis,
    }


def flux(image, inside, radii):
    """On the green channel, continued past the field of view so that its rim is no vessel."""
    nearest = ndimage.distance_transform_edt(~inside, return_distances=False, return_indices=True)
    return as_probability(sd.oriented_flux(image[1][*nearest], radii, dark=True))


def by_fft(model, image):
    responses = np.empty((len(model.features), *image.shape[1:]), np.float32)
    projected = model.classifier.projection(filtered_by_fft(model, image, responses).T)
    return model.classifier.trees.predict(projected.T).reshape(image.shape[1:])


def cases(part):
    images, labels, masks = map(drive(part).arrays, ("images", "labels", "masks"))
    return [(a, b != 0, c != 0) for a, b, c in zip(images, labels, masks, strict=True)]


def best_radii():
    some = cases("training")[:4]
    return max(
        OOF_RADII, key=lambda r: sum(sd.evaluate(flux(a, c, r) * c, b).best_f1 for a, b, c in some)
    )


def print_scores(name, predict, threshold=None):
    """Means over the test images. Outside the field of view, the prediction is 0."""
    rows = []
    for image, truth, inside in cases("test"):
        probability = predict(image, inside) * inside
        scores = [*paper_scores(probability, truth), *paper_scores(probability, truth, inside)]
        if threshold is not None:
            scores.append(sd.evaluate(probability, truth, mask=inside, threshold=threshold).f1)
        rows.append(scores)
    print_row(name, *np.mean(rows, axis=0))


def scores_table(cache):
    training = drive("training")
    measures = ("AUC", "F", "VI", "RI")
    print_header("method", *measures, *(f"{m} inside" for m in measures), "F1 inside, as written")
    second, cells = drive("test", "2nd_manual").arrays("labels"), []
    for masked in (False, True):
        pairs = zip(second, cases("test"), strict=True)
        each = [sd.evaluate(a, b, mask=mask if masked else None) for a, (_, b, mask) in pairs]
        cells += [
            None,
            *np.mean([(s.f1, s.variation_of_information, s.rand_index) for s in each], 0),
        ]
    print_row("second observer", *cells)

    radii = best_radii()
    print_scores(f"OOF, radii {radii[0]} to {radii[-1]}", partial(flux, radii=radii))
    models = {}
    for name, bank in banks(cache).items():
        if "FFT" in name:
            model = models["NON-SEP(121)"]
            print_scores(name, lambda image, _, m=model: by_fft(m, image), model.threshold)
            continue
        train = partial(
            sd.train, *training[:2], masks=training.masks, bank=bank, classifier="forest"
        )
        model = models[name] = cached(cache, f"drive-{name.replace('*', '')}.model", train)
        print_scores(name, lambda image, _, m=model: m.predict_proba(image)[1], model.threshold)


def times_table(cache):
    """Filtering the three channels of one image, on one thread, into a preallocated array."""
    image, _, inside = cases("test")[0]
    print_header("method", "seconds")
    print_row("OOF", best_time(partial(flux, image, inside, best_radii())))
    for name, bank in banks(cache).items():
        out = np.empty((len(bank), *inside.shape), np.float32)
        run = partial(
            sd.convolve, bank=bank, out=out, **({"method": "fft"} if "FFT" in name else {})
        )
        print_row(name, best_time(lambda run=run: [run(channel) for channel in image]))


if __name__ == "__main__":
    options = parse_options(__doc__)
    print(hardware())
    with connect() as client, client.as_current():
        if options.only != "times":
            scores_table(options.cache)
        if options.only != "scores":
            times_table(options.cache)
