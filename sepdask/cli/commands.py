"""The list of commands: one for each declared job, and a few others."""

from typing import Annotated

import typer
from typer import Option

from sepdask._version import __version__
from sepdask.cli.demo import demo
from sepdask.cli.info import info
from sepdask.cli.jobs import command_for
from sepdask.cli.log_flags import with_log_flags
from sepdask.cli.run import run
from sepdask.cli.view import view
from sepdask.jobs.declaration.base import declared_jobs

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
        print(f"sepdask {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


_commands = {spec.command: command_for(spec) for spec in declared_jobs() if spec.command}
_commands |= {command.__name__: command for command in (demo, info, run, view)}
for name, command in sorted(_commands.items()):
    app.command(name)(with_log_flags(name, command))
