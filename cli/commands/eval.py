from pathlib import Path
from typing import Annotated, Any

from typer import Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result
from trainer.cli.text import number


def command(
    run: shared.Run,
    data: Annotated[str | None, Option(metavar="FILE", help="Default: the held-out data.")] = None,
    weights: shared.Weights = None,
    step: shared.Step = None,
    set: shared.SetData = None,
    media: Annotated[
        Path | None, Option(metavar="FOLDER", help="Where the hooks' pictures and text go.")
    ] = None,
) -> Any:
    """Score a checkpoint."""
    from trainer.core.commands.eval import evaluate_run

    return evaluate_run(run, data, weights, step, set, media)


def show(result: Result) -> None:
    text.say(f"Step {result['step']:,}, weights {result['weights']}:")
    shown = {
        k: number(v) for k, v in result.items() if isinstance(v, int | float | None) and k != "step"
    }
    text.pairs((name, value + text.beside(result, name)) for name, value in shown.items())
