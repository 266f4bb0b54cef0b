"""The commands that set several runs or weights side by side."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trainer.cli import options as shared
from trainer.cli.output import perform
from trainer.config.errors import InputError


def compare(
    runs: Annotated[
        list[Path], Argument(metavar="RUN_OR_SWEEP...", help="Runs, or folders of runs.")
    ],
    json: shared.Json = False,
) -> None:
    """Rank runs, showing the keys that differ."""
    from trainer.core.commands.compare import compare as compare_runs

    perform(lambda: compare_runs(runs), "comparison", json)


def report(
    run: Annotated[Path, Argument(metavar="RUN_OR_SWEEP", help="A run, or a folder of runs.")],
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write.")],
    json: shared.Json = False,
) -> None:
    """Write one HTML page of curves and tables."""
    from trainer.core.commands.report import write_report

    perform(lambda: write_report(run, out), "report", json)


def diff(
    a: Annotated[str, Argument(metavar="A", help=shared.SOURCE)],
    b: Annotated[str, Argument(metavar="B", help="The same.")],
    scope: shared.Scope = None,
    exclude: shared.Exclude = None,
    weights: shared.SourceWeights = None,
    json: shared.Json = False,
) -> None:
    """Measure how far two sets of weights are apart."""
    from trainer.core.commands import combine

    perform(lambda: combine.diff(a, b, scope, exclude or (), weights), "diff", json)


def average(
    sources: Annotated[list[str], Argument(metavar="A B...", help=shared.SOURCE)],
    out: Annotated[Path, Option(metavar="FILE.safetensors", help="The file to write.")],
    shares: Annotated[str | None, Option(metavar="3,1", help="How much each counts.")] = None,
    weights: shared.SourceWeights = None,
    json: shared.Json = False,
) -> None:
    """Average checkpoints into one set of weights."""
    from trainer.core.commands import combine

    def work() -> Any:
        try:
            numbers = [float(share) for share in shares.split(",")] if shares else []
        except ValueError:
            raise InputError(f"--shares {shares}: expected numbers such as 3,1.") from None
        return combine.average(sources, out, numbers, weights)

    perform(work, "average", json)
