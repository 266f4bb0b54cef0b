from pathlib import Path
from typing import Annotated, Any

from typer import Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result
from trainer.cli.text import number
from trainer.config.errors import InputError


def command(
    run: shared.Run,
    data: Annotated[str | None, Option(metavar="FILE", help="Default: the held-out data.")] = None,
    weights: shared.Weights = None,
    step: shared.Step = None,
    set: shared.SetData = None,
    media: Annotated[
        Path | None, Option(metavar="FOLDER", help="Where the hooks' images and text go.")
    ] = None,
    watch: Annotated[
        bool, Option("--watch", help="Score each checkpoint as it appears, until the run ends.")
    ] = False,
) -> Any:
    """Score a checkpoint."""
    if watch and (step or media):
        raise InputError("--watch scores every checkpoint, and takes neither --step nor --media.")
    if watch:
        from trainer.core.tools.commands.watching import watch_run

        return watch_run(run, data, weights, set, show)
    from trainer.core.tools.commands.eval import evaluate_run

    return evaluate_run(run, data, weights, step, set, media)


def show(result: Result) -> None:
    if "scores" in result and "step" not in result:
        text.say(
            f"The run has ended. To see these scores as curves: trainer report {result['dir']}"
        )
        return
    text.say(f"Step {result['step']:,}, weights {result['weights']}:")
    shown = {
        k: number(v) for k, v in result.items() if isinstance(v, int | float | None) and k != "step"
    }
    text.pairs((name, value + text.beside(result, name)) for name, value in shown.items())
