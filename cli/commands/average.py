from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result
from trainer.config.errors import InputError


def command(
    sources: Annotated[list[str], Argument(metavar="A B...", help=shared.SOURCE)],
    out: Annotated[Path, Option(metavar="FILE.safetensors", help="The file to write.")],
    shares: Annotated[str | None, Option(metavar="3,1", help="How much each counts.")] = None,
    weights: shared.SourceWeights = None,
) -> Any:
    """Average checkpoints into one set of weights."""
    from trainer.core.tools.commands.average import average

    try:
        numbers = [float(share) for share in shares.split(",")] if shares else []
    except ValueError:
        raise InputError(f"--shares {shares}: expected numbers such as 3,1.") from None
    return average(sources, out, numbers, weights)


def show(result: Result) -> None:
    text.say(f"Wrote the average of {len(result['sources'])} to {result['out']}")
