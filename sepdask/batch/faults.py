"""What is wrong with a job file, gathered so that it is reported in one go."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

from sepdask.errors import InputError


class Faults(list[str]):
    """A line for each fault."""

    @contextmanager
    def noted(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.extend(f"{where}{line}" for line in str(error).splitlines())


def unknown_key(key: str, known: Sequence[str]) -> InputError:
    close = get_close_matches(key.lower(), known, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(known)}."
    return InputError(f"{key!r} is not a key here. {hint}")
