"""The list of commands.

Each imports the core only when it runs, so that help does not wait for JAX. `run` checks the
recipe's own schema before that, so that a simple error does not wait either.
"""

from collections.abc import Callable
from typing import Annotated

import typer
from typer import Option

from trainer import __version__
from trainer.cli import comparing, training, using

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


_COMMANDS: dict[str, Callable[..., None]] = {
    "run": training.run,
    "resume": training.resume,
    "count-params": training.count_params,
    "init": training.init,
    "eval": using.evaluate,
    "predict": using.predict,
    "sample": using.sample,
    "inspect": using.inspect,
    "export": using.export,
    "sweep": training.sweep,
    "compare": comparing.compare,
    "report": comparing.report,
    "diff": comparing.diff,
    "average": comparing.average,
    "doctor": using.doctor,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)
