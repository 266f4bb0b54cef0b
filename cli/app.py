"""The list of commands."""

from importlib import import_module
from typing import Annotated

import typer
from typer import Option

from trainer import __version__
from trainer.cli.output import as_command

app = typer.Typer(
    name="trainer",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"trainer {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """One TOML recipe in, a trained JAX model out. To begin: trainer run digits"""


_COMMANDS = (
    *("run", "resume", "count-params", "init", "eval", "predict", "sample", "inspect", "export"),
    *("explain", "ls", "sweep", "compare", "report", "diff", "average", "ema", "schema", "doctor"),
)
_EXECUTING = ("run", "resume", "eval", "predict", "sample", "export", "explain", "sweep", "ema")
for name in _COMMANDS:
    module = import_module(f"trainer.cli.commands.{name.replace('-', '_')}")
    app.command(name)(as_command(module, needs_trust=name in _EXECUTING))
