"""The list of commands."""

from importlib import import_module
from itertools import chain
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperGroup

from trainer import __version__
from trainer.cli.output import as_command

_GROUPS = {
    "Train": ("run", "resume", "count-params", "init", "sweep"),
    "Use a model": ("eval", "predict", "sample", "export"),
    "Look at runs": ("ls", "inspect", "compare", "report", "explain"),
    "Work on weights": ("diff", "average", "ema"),
    "Maintenance": ("prune", "doctor", "schema"),
}
_EXECUTING = ("run", "resume", "eval", "predict", "sample", "export", "explain", "sweep", "ema")


class _Grouped(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in _GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(n.ljust(width), self.commands[n].help or "") for n in names])


app = typer.Typer(
    cls=_Grouped,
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


for name in chain(*_GROUPS.values()):
    module = import_module(f"trainer.cli.commands.{name.replace('-', '_')}")
    app.command(name)(as_command(module, needs_trust=name in _EXECUTING))
