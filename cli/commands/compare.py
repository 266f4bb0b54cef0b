from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from trainer.cli import text
from trainer.cli.output import Result
from trainer.config.errors import listing


def command(
    runs: Annotated[
        list[Path], Argument(metavar="RUN_OR_SWEEP...", help="Runs, or folders of runs.")
    ],
) -> Any:
    """Rank runs, showing the keys that differ."""
    from trainer.core.tools.commands.compare import compare

    return compare(runs)


def show(result: Result) -> None:
    from trainer.core.tools.sweeps.ranking import has_winner, table_of

    text.table(*table_of(result))
    if has_winner(result):
        text.say(f"Best: {listing(result['rows'][0]['runs'], 3)}")
