"""The commands that read one run, and `doctor`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from trainer.cli import options as shared
from trainer.cli.output import perform


class Format(StrEnum):
    safetensors = "safetensors"
    transformers = "transformers"


def evaluate(
    run: shared.Run,
    data: Annotated[str | None, Option(metavar="FILE", help="Default: the held-out data.")] = None,
    weights: shared.Weights = None,
    step: shared.Step = None,
    set: shared.SetData = None,
    json: shared.Json = False,
) -> None:
    """Score a checkpoint."""
    from trainer.core.commands.evaluate import evaluate_run

    perform(lambda: evaluate_run(run, data, weights, step, set), "evaluation", json)


def predict(
    run: shared.Run,
    file: Annotated[str, Argument(metavar="FILE", help="The rows to predict.")],
    out: Annotated[Path, Option(metavar="FILE", help="The .csv or .parquet file to write.")],
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Copy this column too. May be repeated.")
    ] = None,
    weights: shared.Weights = None,
    step: shared.Step = None,
    set: shared.SetData = None,
    json: shared.Json = False,
) -> None:
    """Write a prediction for each row of a file."""
    from trainer.core.commands.predict import predict_file

    perform(
        lambda: predict_file(run, file, out, keep or (), weights, step, set),
        "prediction",
        json,
    )


def sample(
    run: shared.Run,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")] = "",
    tokens: Annotated[int, Option(min=0, help="How many tokens to add.")] = 200,
    temperature: Annotated[float, Option(min=0, help="0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, Option(min=1, help="Draw from this many likeliest.")] = None,
    seed: Annotated[
        int, Option(min=0, max=2**32 - 1, help="The same seed gives the same text.")
    ] = 0,
    weights: shared.Weights = None,
    step: shared.Step = None,
    json: shared.Json = False,
) -> None:
    """Generate text from a language model."""
    from trainer.core.commands.sample import sample_text

    perform(
        lambda: sample_text(run, prompt, tokens, temperature, top_k, seed, weights, step),
        "sample",
        json,
    )


def inspect(
    run: shared.Run,
    verify: Annotated[bool, Option("--verify", help="Check every checkpoint's files.")] = False,
    json: shared.Json = False,
) -> None:
    """Show a run's latest checkpoint."""
    from trainer.core.commands.inspect import inspect_run

    if perform(lambda: inspect_run(run, verify), "inspect", json).get("damaged"):
        raise typer.Exit(1)


def export(
    run: shared.Run,
    out: Annotated[Path, Option(help="The .safetensors file, or the folder, to write.")],
    format: Annotated[
        Format, Option(help="transformers writes a gpt as a folder.")
    ] = Format.safetensors,
    weights: shared.Weights = None,
    step: shared.Step = None,
    json: shared.Json = False,
) -> None:
    """Write a model's weights for other programs."""
    from trainer.core.commands.export import export_run

    as_folder = format is Format.transformers
    perform(lambda: export_run(run, out, weights, step, as_folder), "export", json)


def doctor(json: shared.Json = False) -> None:
    """Check that this machine's compiler and devices compute correctly."""
    from trainer.core.commands.doctor import examine

    if not perform(lambda: examine(), "doctor", json)["ok"]:
        raise typer.Exit(1)
