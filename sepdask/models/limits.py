"""The most that a model or a bank's file may hold. See docs/methods/formats.md."""

from sepdask.filters.archive import LimitError
from sepdask.filters.banks import Bank, SeparableBank

MAX_CLASSES = 100
MAX_STORED_FILTERS, MAX_STORED_SIZE = 65_536, 1025
MAX_STAGES, MAX_SCALES, MAX_WIDTH, MAX_REACH = 64, 8, 512, 512  # of a network
MAX_SCRATCH = 4 * 2**30  # bytes that it may need while it runs


def check_bank_limits(bank: Bank) -> Bank:
    count = max(len(bank), bank.rank if isinstance(bank, SeparableBank) else 0)
    if count > MAX_STORED_FILTERS or max(bank.size) > MAX_STORED_SIZE:
        raise LimitError(
            f"The bank has {count:,} filters of size {bank.size}, but the limits are "
            f"{MAX_STORED_FILTERS:,} filters and {MAX_STORED_SIZE:,} along an axis. "
            "Use fewer, or smaller ones on a coarser level."
        )
    return bank
