"""Reading what an earlier stage packed for each shard."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sepdask.engine.worker import checked_file, on_output
from sepdask.errors import JobError
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.packs import Pack
from sepdask.io.output.record import Record
from sepdask.io.output.state import read_root

_USUAL_BYTES = 2**20  # by which a store judges how many to fetch ahead


@dataclass(frozen=True)
class Packs:
    """The packs of a stage by shard number. Each is checked against its entry in ``record``.

    They are the stage's last array, unless ``which`` gives another index.
    """

    folder: OutputFolder
    record: Record
    which: int = -1

    @classmethod
    def of(cls, folder: OutputFolder, stage: str) -> "Packs":
        """Return the packs of a stage of the output in ``folder``."""
        root = on_output(folder, lambda: read_root(folder))
        if root is None:
            raise JobError(f"The output {folder} was removed just now. Run the job again.")
        return cls(
            folder, on_output(folder, lambda: Record.from_metadata(folder, root.form, stage))
        )

    def __getitem__(self, number: int) -> Pack:
        entry = on_output(self.folder, lambda: self.record.entry(self.folder, number))
        return Pack(checked_file(self.folder, self.record, self.which, number, entry))

    def each(self, numbers: Iterable[int]) -> Iterator[Pack]:
        return self.folder.each(self.__getitem__, numbers, lambda _: _USUAL_BYTES)

    def of_frame(self, frame: int) -> range:
        count = len(self.record.shards.space)
        return range(frame * count, (frame + 1) * count)
