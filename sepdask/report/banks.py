"""Pictures of banks, and of how well they are approximated."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from sepdask.errors import InputError, one_of, whole_number
from sepdask.filters.approximation import SEARCHES, approximate, error_floors
from sepdask.filters.banks import Bank, SeparableBank, full_filters
from sepdask.filters.mosaic import mosaic
from sepdask.models.denoising.dictionaries import AnyDictionary

_MAX_ATOMS = 4096
_COLOURS = colormaps["RdBu_r"].with_extremes(bad="#555555")


def plot_bank(
    bank: Bank | AnyDictionary | ArrayLike, approximation: SeparableBank | None = None
) -> Figure:
    """Draw a 2D or 3D bank, beside the separable filters and the rebuilt ones of ``approximation``.

    Red is positive and blue negative. A filter and its rebuilt form share a scale. A 3D filter is
    shown by the yx, zx and zy planes through its largest tap, from top to bottom. A dictionary
    is drawn as the bank of its atoms.
    """
    noun = "filter"
    if isinstance(bank, AnyDictionary):
        if len(bank) > _MAX_ATOMS:
            raise InputError(
                f"The dictionary has {len(bank)} atoms, but at most {_MAX_ATOMS} can be drawn. "
                "Pass an array of some of them."
            )
        bank, noun = bank.atoms, "atom"
    filters = full_filters(bank)
    if filters.ndim not in (3, 4):
        raise InputError(f"The filters are {filters.ndim - 1}D, but must be 2D or 3D to be drawn.")
    panels = {f"{len(filters)} {noun}s": mosaic(filters, filters)}
    if approximation is not None:
        if not isinstance(approximation, SeparableBank) or (
            (len(approximation), *approximation.size) != filters.shape
        ):
            raise InputError(
                f"approximation is {approximation!r}, but must be a SeparableBank that rebuilds "
                f"{len(filters)} filters of size {filters.shape[1:]}. Pass approximate(bank)."
            )
        if approximation.weights is not None:
            basis = full_filters(approximation.basis)
            panels[f"{len(basis)} separable filters"] = mosaic(basis, basis)
        rebuilt = full_filters(approximation)
        whole = np.linalg.norm(filters.astype(float)) or 1
        error = np.linalg.norm(filters.astype(float) - rebuilt) / whole
        panels[f"Rebuilt, with an error of {error:.1%}"] = mosaic(rebuilt, filters)

    figure = Figure(figsize=(5 * len(panels), 5.4), layout="constrained")
    for number, (title, picture) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), number, title=title, anchor="N")
        axes.imshow(picture, cmap=_COLOURS, vmin=-1, vmax=1, interpolation="nearest")
        axes.set_axis_off()
    if filters.ndim == 4:
        figure.supxlabel(f"The yx, zx and zy planes through each {noun}'s peak", fontsize=10)
    return figure


def plot_error_by_rank(
    bank: Bank | ArrayLike,
    ranks: Iterable[int],
    *,
    methods: str | Sequence[str] = "td",
    seed: int = 0,
) -> Figure:
    """Approximate ``bank`` at each of ``ranks``, and draw the errors above their lower bound."""
    filters = full_filters(bank)
    given = ranks if isinstance(ranks, Iterable) else [ranks]
    counts = sorted({whole_number("a rank in ranks", rank) for rank in given})
    names = [methods] if isinstance(methods, str) else list(methods)
    if not counts or not names:
        raise InputError("ranks or methods is empty. Give at least one of each.")
    for name in names:
        one_of("method", name, tuple(SEARCHES))

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Separable filters (rank)", ylabel="Relative error")
    for name in names:
        fits = [approximate(filters, rank=rank, method=name, seed=seed) for rank in counts]
        axes.plot(counts, np.array([fit.error for fit in fits]), marker="o", label=name)
    floors = error_floors(filters.astype(float)).take(counts, mode="clip")
    axes.plot(counts, floors, "--", color="gray", label="as many filters of any kind")
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return figure
