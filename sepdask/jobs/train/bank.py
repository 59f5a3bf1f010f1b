"""Where a model's bank comes from: it is given, learned, or made of Gaussian derivatives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.filters.approximation import approximate, with_unit_norms
from sepdask.filters.archive import LimitError, StrPath
from sepdask.filters.banks import Bank, FilterBank, SeparableBank
from sepdask.filters.convolution import check_bank
from sepdask.geometry import Shape
from sepdask.jobs.train.inputs import TrainingImages
from sepdask.learn.bank.learning import fade_edges, learn_bank
from sepdask.learn.network.design import Preset
from sepdask.learn.network.initialisation import starting_bank
from sepdask.learn.sampling.blocks import Area
from sepdask.learn.sampling.sampler import Sampler
from sepdask.models.limits import MAX_WIDTH, check_bank_limits
from sepdask.models.model import Model

_DEFAULT_RANK = {2: 25, 3: 16}
_MAX_NETWORK_TAPS = 128


@dataclass(frozen=True)
class BankChoice:
    """Either there are ``given`` banks, one for all channels or for each; or ``n_learned``
    filters of ``size`` are learned; or neither, and they are Gaussian derivatives."""

    inputs: TrainingImages
    given: tuple[Bank, ...]
    n_learned: int | None
    size: Shape
    rank: int | None
    checkpoint: StrPath | None
    is_for_network: bool

    @classmethod
    def of(
        cls,
        inputs: TrainingImages,
        bank: Any,
        *,
        filters: Any,
        size: Any,
        rank: int | None,
        per_slice: bool,
        checkpoint: StrPath | None,
        preset: Preset | None,
    ) -> BankChoice:
        count, taps = inputs.bank_shape(
            "filters",
            filters,
            size,
            per_slice=per_slice,
            checkpoint=checkpoint,
            longest=preset.bank_size if preset else None,
        )
        is_for_network = preset is not None
        default = preset.n_filters if preset else _DEFAULT_RANK[len(taps)]
        if bank is None:
            learned = None if preset and filters is None else count
            choice = cls(
                inputs, (), learned, taps, rank or min(default, count), checkpoint, is_for_network
            )
        else:
            if any(value is not None for value in (filters, size, checkpoint)):
                raise InputError(
                    "filters, size and checkpoint are for a bank to learn. "
                    "Give them or bank, not both."
                )
            given = _given_banks(bank, len(taps), len(inputs.channels))
            if preset and isinstance(given[0], FilterBank):
                rank = rank or min(default, len(given[0]))
            choice = cls(inputs, given, None, given[0].size, rank, None, is_for_network)
        if preset:
            choice._check_network_limits()
        return choice

    @property
    def on_slices(self) -> bool:
        return len(self.size) < len(self.inputs.sources[0].spatial_axes)

    def banks(self, sampler: Sampler, within: list[Area] | None, seed: int) -> tuple[Bank, ...]:
        """One for each channel."""
        if self.given or self.n_learned:
            found = self.given or (self._learn(sampler, within, seed),)
            banks = tuple(self._separated(bank, seed) for bank in found)
        else:
            odd = tuple(n | 1 for n in self.size)
            banks = (starting_bank(self.rank or 1, odd),)
        return banks * (len(self.inputs.channels) // len(banks))

    def _learn(self, sampler: Sampler, within: list[Area] | None, seed: int) -> Bank:
        learned = learn_bank(
            sampler.client,
            self.inputs.sources,
            self.inputs.masks,
            channels=self.inputs.channels,
            n_filters=self.n_learned or 1,
            size=(1,) * self.on_slices + self.size,
            seed=seed,
            within=within,
            checkpoint=self.checkpoint,
            progress=sampler.show,
        )
        return fade_edges(
            FilterBank(learned.filters.reshape(-1, *self.size), history=learned.history)
        )

    def _separated(self, bank: Bank, seed: int) -> Bank:
        if self.rank is not None:
            bank = approximate(with_unit_norms(bank), rank=self.rank, seed=seed)
        if not isinstance(bank, SeparableBank):
            return bank
        if self.is_for_network:  # whose filters have a middle tap
            padding = ([(0, 0), (0, 1 - factor.shape[1] % 2)] for factor in bank.factors)
            return SeparableBank(list(map(np.pad, bank.factors, padding)))
        return bank.basis  # classifiers project or whiten, so combining first adds nothing

    def _check_network_limits(self) -> None:
        rank = self.rank or getattr(self.given[0], "rank", 0)
        count = rank * len(self.inputs.channels)
        if count > MAX_WIDTH or max(self.size) > _MAX_NETWORK_TAPS:
            raise LimitError(
                f"A network starts from up to {MAX_WIDTH} filters over all channels, of "
                f"up to {_MAX_NETWORK_TAPS} taps, but there would be {count} of size {self.size}. "
                "Choose fewer channels, a lower rank or a smaller size."
            )


def _given_banks(value: Any, ndim: int, n_channels: int) -> tuple[Bank, ...]:
    banks = value.features.banks if isinstance(value, Model) else (value,)
    check_bank(bank := banks[0])
    if bank.ndim != ndim:
        other = ", or train on slices (per_slice=True, --per-slice)" if bank.ndim == 2 else ""
        raise InputError(
            f"The bank is {bank.ndim}D, but the model is to be {ndim}D. Use another bank{other}."
        )
    check_bank_limits(bank)
    return banks if len(banks) == n_channels else banks[:1]
