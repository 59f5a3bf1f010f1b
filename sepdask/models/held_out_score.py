"""How well a network did on labels that were kept from its training, and what to try next."""

from __future__ import annotations

from dataclasses import dataclass

from sepdask.errors import InputError

_POOR_F1 = 0.7
_LOPSIDED = 0.8  # the smaller of precision and recall, as a share of the larger


@dataclass(frozen=True)
class HeldOutScore:
    """Of the foreground voxels in parts of the training images, before those were trained on."""

    precision: float
    recall: float

    def __post_init__(self) -> None:
        if not (0 <= self.precision <= 1 and 0 <= self.recall <= 1):
            raise InputError("a held-out precision and recall must be from 0 to 1")

    @property
    def f1(self) -> float:
        return 2 * self.precision * self.recall / (self.precision + self.recall or 1)

    def __str__(self) -> str:
        return f"F1 {self.f1:.3f} (precision {self.precision:.3f}, recall {self.recall:.3f})"

    def advice(self) -> str | None:
        """What to try, if the score is poor."""
        if self.f1 >= _POOR_F1:
            return None
        first = "Check that the labels lie on the objects, and that like objects are labelled alike"
        if self.precision < _LOPSIDED * self.recall:
            first = "The model finds much that is labelled background: look for unlabelled objects"
        elif self.recall < _LOPSIDED * self.precision:
            first = "The model misses many labelled voxels: check that the image shows them"
        return (
            f"That is low. {first} ('sepdask report MODEL --image ... --labels ...' draws both). "
            "Then label more, above all where it errs; train for more --steps; or try "
            "--classifier deep. Objects a few voxels wide score low even when all are found."
        )
