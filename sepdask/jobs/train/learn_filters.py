"""Learn a bank of filters from images, without labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from distributed import Client

from sepdask.cluster.connect import connect
from sepdask.errors import check_bool, whole_number
from sepdask.filters.archive import StrPath
from sepdask.filters.banks import Bank, SeparableBank
from sepdask.filters.low_rank import rank_one_factors
from sepdask.jobs.train.inputs import TrainingImages
from sepdask.learn.bank.learning import learn_bank


def learn_filters(
    images: Any,
    *,
    n_filters: int | None = None,
    size: int | Sequence[int] | None = None,
    separable: bool = False,
    masks: Any = None,
    channel: int | str | Sequence[int | str] | None = None,
    voxel_size: Sequence[float] | None = None,
    axes: str | None = None,
    level: int | None = None,
    seed: int = 0,
    checkpoint: StrPath | None = None,
    client: Client | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: str | int | None = None,
    progress: bool = False,
) -> Bank:
    """Learn filters by convolutional sparse coding of patches sampled from ``images``.

    ``images`` and ``masks`` are one item or a list, paired in order; an item is a path, a URL or
    an array of any size. Only voxels where the mask is not zero are used. ``size`` is one length
    or one for each spatial axis; the default bank is 121 of 21² in 2D and 49 of 13³ in 3D,
    shorter along axes where the voxels are longer. ``voxel_size`` supplies or overrides their size.
    Every ``channel`` (an index or a name; by default all) gives patches to the same bank.

    The filters are centred, have norm 1 and come most used first. The bank's ``history`` is the
    objective at each iteration. The result is a `FilterBank`, or with ``separable`` a
    `SeparableBank` whose filters were driven to rank one while they were learned.

    ``checkpoint`` is a file in which progress is kept. The same call resumes from it.
    """
    inputs = TrainingImages.open(
        images, masks, channel=channel, axes=axes, level=level, voxel_size=voxel_size
    )
    count, taps = inputs.bank_shape("n_filters", n_filters, size, checkpoint=checkpoint)
    seed = whole_number("seed", seed, minimum=0)
    separable = check_bool("separable", separable)
    read = [*inputs.sources, *inputs.masks]
    with connect(
        client, workers=workers, scheduler=scheduler, memory=memory, inputs=read
    ) as cluster:
        bank = learn_bank(
            cluster,
            inputs.sources,
            inputs.masks,
            channels=inputs.channels,
            n_filters=count,
            size=taps,
            seed=seed,
            separable=separable,
            checkpoint=checkpoint,
            progress=progress,
        )
    if separable:
        return SeparableBank(rank_one_factors(bank.filters), history=bank.history)
    return bank
