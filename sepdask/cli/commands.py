"""The list of commands. Each turns flags into the keywords of one job, and prints its result."""

from collections.abc import Callable
from typing import Annotated

import typer
from typer import Option

import sepdask as sd
from sepdask.cli.convert import convert
from sepdask.cli.demo import demo
from sepdask.cli.denoise import denoise
from sepdask.cli.evaluate import evaluate
from sepdask.cli.features import features
from sepdask.cli.flag_groups import with_groups_spread
from sepdask.cli.info import info
from sepdask.cli.measure import objects, tubes
from sepdask.cli.report import report
from sepdask.cli.run import run
from sepdask.cli.segment import segment
from sepdask.cli.threshold import threshold
from sepdask.cli.train import train
from sepdask.cli.verify import verify

# In the order of the help.
_COMMANDS: list[Callable[..., None]] = [
    demo,
    train,
    segment,
    threshold,
    denoise,
    convert,
    features,
    objects,
    tubes,
    verify,
    info,
    report,
    evaluate,
    run,
]

app = typer.Typer(
    help="Segment and denoise very large microscopy images with learned separable filters.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sepdask {sd.__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


for command in _COMMANDS:
    app.command()(with_groups_spread(command))
