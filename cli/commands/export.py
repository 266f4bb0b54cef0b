from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result


class Format(StrEnum):
    safetensors = "safetensors"
    transformers = "transformers"


def command(
    run: shared.Run,
    out: Annotated[Path, Option(help="The .safetensors file, or the folder, to write.")],
    format: Annotated[
        Format, Option(help="transformers writes a gpt as a folder.")
    ] = Format.safetensors,
    weights: shared.Weights = None,
    step: shared.Step = None,
) -> Any:
    """Write a model's weights for other programs."""
    from trainer.core.commands.export import export_run

    as_folder = format is Format.transformers
    return export_run(run, out, weights, step, as_folder)


def show(result: Result) -> None:
    text.say(
        f"Wrote {result['arrays']} arrays ({result['weights']}, step {result['step']:,}) to "
        f"{result['out']}"
    )
