"""The ``info`` command."""

from typing import Annotated, Any

from typer import Argument, Option

from sepdask.cli.printing import Json, show
from sepdask.display import printable
from sepdask.jobs.declaration.base import Summary


def info(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="An image, an output, a model, bank or dictionary.")
    ],
    axes: Annotated[
        str | None, Option(metavar="LETTERS", help="The stored axes, such as zyx.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Describe an image, an output (finished or not) or a saved model."""
    from sepdask.jobs.inspect.info import info as describe

    fields = describe(source, axes=axes)
    rows = [f"{name + ':':<12}{value}" for name, value in _rows(fields).items() if value]
    rows += [f"{'Doubt:':<12}{doubt}" for doubt in fields.get("doubts", ())]
    show(Summary(fields, list(map(printable, [fields["source"], *rows]))), as_json=as_json)


def _rows(fields: dict[str, Any]) -> dict[str, Any]:
    if "summary" in fields:
        kind, _, summary = fields["summary"].partition(": ")
        return {
            "Kind": kind,
            "Holds": summary,
            "Voxel size": _times(fields.get("voxel_size") or ()),
            "SHA-256": fields.get("sha256"),
        }
    channels = enumerate(fields.get("channel_names", ()))
    is_chunked = max(fields["chunks"]) > 1  # ones stand for pixels that are read by region
    return (_output_rows(fields) if fields["kind"] == "output" else {}) | {
        "Axes": fields["axes"] or f"not known. {fields['problem']}",
        "Shape": _times(fields["shape"]),
        "Type": fields["dtype"],
        "Chunks": _times(fields["chunks"]) if is_chunked else "none",
        "Voxel size": _measures(fields["voxel_size"], fields["units"]) or "not given",
        "Origin": _measures(fields.get("origin", {}), fields["units"]),
        "Channels": ", ".join(f"{index} {name}" for index, name in channels),
        "Levels": ", ".join(map(_times, fields["levels"])),
    }


def _output_rows(fields: dict[str, Any]) -> dict[str, Any]:
    job, stages = fields["job"], fields["stages"].items()
    unfinished = "NOT FINISHED: parts would read as zeros. Run its job again."
    if fields["marked_finished"]:
        unfinished = "DAMAGED: its record has gaps. Run 'sepdask verify --repair' on it."
    classes = fields.get("classes")
    return {
        "State": "finished" if fields["finished"] else unfinished,
        "Job": f"{job['kind']} of {job['image']['location'] or 'an array'}",
        "Shards": ", ".join(f"{name} {n['done']:,} of {n['shards']:,}" for name, n in stages),
        "Classes": classes and f"{classes}, background {fields['background']}",
        "Model": job.get("model"),
        "Written by": f"sepdask {fields.get('version')}",
    }


def _measures(values: dict[str, float], units: dict[str, str]) -> str:
    return ", ".join(f"{axis} {n:g} {units.get(axis, '')}".strip() for axis, n in values.items())


def _times(sizes: Any) -> str:
    return "×".join(map(str, sizes))
