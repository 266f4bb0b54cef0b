from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result


def command(
    run: shared.Run,
    file: Annotated[str, Argument(metavar="FILE", help="The rows to predict.")],
    out: Annotated[Path, Option(metavar="FILE", help="The .csv or .parquet file to write.")],
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Copy this column too. May be repeated.")
    ] = None,
    weights: shared.Weights = None,
    step: shared.Step = None,
    set: shared.SetData = None,
) -> Any:
    """Write a prediction for each row of a file."""
    from trainer.core.commands.predict import predict_file

    return predict_file(run, file, out, keep or (), weights, step, set)


def show(result: Result) -> None:
    text.say(
        f"Wrote {result['rows']:,} predictions from step {result['step']:,} to {result['out']}"
    )
