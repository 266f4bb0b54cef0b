from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result
from trainer.config.errors import listing
from trainer.config.overrides import parse_overrides


class Format(StrEnum):
    safetensors = "safetensors"
    transformers = "transformers"
    peft = "peft"
    onnx = "onnx"
    jax = "jax"


def command(
    run: shared.Run,
    out: Annotated[Path, Option(help="The .safetensors or .onnx file, or the folder, to write.")],
    format: Annotated[
        Format,
        Option(help="onnx and jax run without trainer, and transformers is for its pipelines."),
    ] = Format.safetensors,
    weights: shared.Weights = None,
    step: shared.Step = None,
    blend: shared.Blend = None,
    function: Annotated[
        str | None, Option(metavar="NAME", help="Export this function of the run's plug-ins.")
    ] = None,
    set: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="An argument of that function.")
    ] = None,
) -> Any:
    """Write a model, or its weights, for other programs."""
    from trainer.core.tools.commands.export import export_run

    return export_run(run, out, weights, step, format.value, function, parse_overrides(set), blend)


def show(result: Result) -> None:
    text.say(
        f"Wrote {result['arrays']} arrays ({result['weights']}, step {result['step']:,}) to "
        f"{result['out']}"
    )
    if "inputs" in result:
        text.say(f"It takes {listing(result['inputs'])}.")
    if result.get("difference") is not None:
        text.say(f"It is within {result['difference']:.1g} of the run's own model.")
