from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result


def command(
    run: shared.Run,
    file: Annotated[
        str, Argument(metavar="FILE", help="The rows to predict, or the prompts to answer.")
    ],
    out: Annotated[
        Path, Option(metavar="FILE", help="A .csv or .parquet file, or .jsonl for answers.")
    ],
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Copy this column too. May be repeated.")
    ] = None,
    weights: shared.Weights = None,
    step: shared.Step = None,
    blend: shared.Blend = None,
    set: shared.SetData = None,
    tokens: Annotated[int, Option(min=0, help="The most tokens in an answer.")] = 200,
    temperature: Annotated[float, Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="For a temperature above 0.")] = 0,
) -> Any:
    """Write a prediction for each row of a file, or an answer for each prompt."""
    from trainer.core.engine.protocols.text import SamplingParams
    from trainer.core.tools.commands.predict import predict_file

    how = SamplingParams(tokens, temperature, seed=seed)
    return predict_file(run, file, out, keep or (), weights, step, set, how, blend)


def show(result: Result) -> None:
    text.say(
        f"Wrote {result['rows']:,} predictions from step {result['step']:,} to {result['out']}"
    )
