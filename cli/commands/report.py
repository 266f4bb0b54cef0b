from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trainer.cli import text
from trainer.cli.output import Result


def command(
    run: Annotated[Path, Argument(metavar="RUN_OR_SWEEP", help="A run, or a folder of runs.")],
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write.")],
) -> Any:
    """Write one HTML page of curves and tables."""
    from trainer.core.tools.commands.report import write_report

    return write_report(run, out)


def show(result: Result) -> None:
    text.say(f"Wrote {result['out']}")
