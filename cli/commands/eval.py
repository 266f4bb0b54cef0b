from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result
from trainer.cli.text import number
from trainer.config.errors import InputError, command_line


def command(
    run: Annotated[
        Path, Argument(metavar="RUN", help="A run, a checkpoint, or a recipe for its start.")
    ],
    data: Annotated[str | None, Option(metavar="FILE", help="Default: the held-out data.")] = None,
    weights: shared.Weights = None,
    step: shared.Step = None,
    blend: Annotated[
        list[float] | None,
        Option(min=0, max=1, metavar="F", help=f"{shared.BLEND} May be repeated."),
    ] = None,
    set: shared.SetData = None,
    media: Annotated[
        Path | None, Option(metavar="FOLDER", help="Where the hooks' images and text go.")
    ] = None,
    watch: Annotated[
        bool, Option("--watch", help="Score each checkpoint as it appears, until the run ends.")
    ] = False,
) -> Any:
    """Score a checkpoint, or the weights that a recipe starts from."""
    if run.suffix == ".toml" and not run.is_dir():
        from trainer.cli.training import find
        from trainer.core.tools.commands.eval import evaluate_start

        if data or weights or step or blend or watch:
            raise InputError("A recipe is scored as it starts, so it takes only --set and --media.")
        return evaluate_start(find(run), set, media)
    if watch and (step or media or blend):
        raise InputError(
            "--watch scores every checkpoint, and takes no --step, --media or --blend."
        )
    if watch:
        from trainer.core.tools.commands.watching import watch_run

        return watch_run(run, data, weights, set, show)
    from trainer.core.tools.commands.eval import evaluate_run

    return evaluate_run(run, data, weights, step, set, media, blend or ())


def show(result: Result) -> None:
    if "scores" in result and "step" not in result:
        text.say("The run has ended. Its report has these scores as curves.")
        text.say(
            f"Next: {command_line('report', result['dir'], '--out', text.unused('report.html'))}"
        )
        return
    text.say(f"Step {result['step']:,}, weights {result['weights']}:")
    if rows := result.get("rows"):
        names = [name for name, value in rows[0].items() if isinstance(value, float | None)]
        header, *cells = ([name, *(number(row[name]) for row in rows)] for name in names)
        text.table(header, cells, right=1)
    shown = {
        k: number(v) for k, v in result.items() if isinstance(v, int | float | None) and k != "step"
    }
    text.pairs((name, value + text.beside(result, name)) for name, value in shown.items())
