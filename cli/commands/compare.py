from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trainer.cli import text
from trainer.cli.output import Result
from trainer.config.errors import listing


def command(
    runs: Annotated[
        list[Path], Argument(metavar="RUN_OR_SWEEP...", help="Runs, or folders of runs.")
    ],
    out: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also write a page of their curves.")
    ] = None,
) -> Any:
    """Rank runs, named by what differs between them."""
    from trainer.core.tools.sweeps.ranking import compare_runs
    from trainer.core.tools.sweeps.scores import find_runs

    found = find_runs(runs)
    comparison = compare_runs(found)
    if out:
        from trainer.core.tools.commands.report import write_page

        write_page(found, comparison, "Comparison", out)
    return comparison | {"out": out}


def show(result: Result) -> None:
    from trainer.core.tools.sweeps.ranking import has_winner, table_of

    text.table(*table_of(result))
    if has_winner(result):
        text.say(f"Best: {listing(result['rows'][0]['runs'], 3)}")
    if result.get("out"):
        text.say(f"Wrote {result['out']}")
