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
    peft = "peft"


def command(
    run: shared.Run,
    out: Annotated[Path, Option(help="The .safetensors file, or the folder, to write.")],
    format: Annotated[
        Format,
        Option(help="transformers writes a language model as a folder, and peft its adapter."),
    ] = Format.safetensors,
    weights: shared.Weights = None,
    step: shared.Step = None,
) -> Any:
    """Write a model's weights for other programs."""
    from trainer.core.commands.export import export_run

    return export_run(run, out, weights, step, format.value)


def show(result: Result) -> None:
    text.say(
        f"Wrote {result['arrays']} arrays ({result['weights']}, step {result['step']:,}) to "
        f"{result['out']}"
    )
