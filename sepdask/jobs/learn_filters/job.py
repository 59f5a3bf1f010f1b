"""Learn a bank of filters from images, without labels."""

from sepdask.filters.banks import Bank, SeparableBank
from sepdask.filters.low_rank import rank_one_factors
from sepdask.jobs.learn_filters.spec import LearnFilters
from sepdask.jobs.train.inputs import TrainingImages
from sepdask.learn.bank.learning import learn_bank


def run(spec: LearnFilters) -> Bank:
    inputs = TrainingImages.open(spec.images, spec.masks, channel=spec.channel, **spec.reading)
    count, size = inputs.bank_shape(
        "n_filters", spec.n_filters, spec.size, checkpoint=spec.checkpoint
    )
    with spec.connect([*inputs.sources, *inputs.masks]) as cluster:
        bank = learn_bank(
            cluster,
            inputs.sources,
            inputs.masks,
            channels=inputs.channels,
            n_filters=count,
            size=size,
            seed=spec.seed,
            separable=spec.separable,
            checkpoint=spec.checkpoint,
            progress=spec.progress,
        )
    if spec.separable:
        return SeparableBank(rank_one_factors(bank.filters), history=bank.history)
    return bank
