from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.commands import compare
from trainer.cli.output import Result
from trainer.cli.training import find, with_progress
from trainer.config.errors import command_line
from trainer.config.overrides import parse_overrides


def command(
    context: typer.Context,
    recipe: shared.Recipe,
    grid: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUES",
            help="A list (0.1,0.01), linspace(a,b,n), logspace(a,b,n) or range(a,b,step). "
            "With --search also uniform(a,b), loguniform(a,b) or int(a,b).",
        ),
    ] = None,
    more: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUES]...", help="More of the grid.")
    ] = None,
    seeds: Annotated[int, Option(min=1, help="Runs for each setting.")] = 1,
    dir: Annotated[Path | None, Option(help="Default: runs/<recipe name>-sweep.")] = None,
    set: shared.Set = None,
    fuse: Annotated[
        bool, Option("--fuse", help="Train trials that differ only in numbers as one program.")
    ] = False,
    search: Annotated[
        int | None, Option(min=1, metavar="N", help="Draw N settings rather than train all.")
    ] = None,
    prune: Annotated[bool, Option("--prune", help="Stop hopeless trials early.")] = False,
) -> Any:
    """Train the settings of a grid or a search, and rank them."""
    from trainer.config.grid import parse_axis
    from trainer.core.tools.commands.sweep import run_sweep
    from trainer.core.tools.sweeps.trials import Sweep

    source = find(recipe)
    overrides = parse_overrides(set)
    axes = [parse_axis(text) for text in [*(grid or ()), *(more or ())]]
    folder = dir or Path("runs", f"{source.stem}-sweep")
    return with_progress(
        lambda c: run_sweep(Sweep(source, folder, overrides, seeds), axes, c, fuse, search, prune),
        context,
    )


def show(result: Result) -> None:
    if result.get("signal"):
        text.say("Stopped and saved. The same command continues the sweep.")
    else:
        compare.show(result)
        if winner := result["winner"]:
            # As a fork, so that the trial still compares with the others.
            words = [winner["dir"], "--dir", text.unused(f"{result['dir']}-winner")]
            words += [word for key in winner["set"] for word in ("--set", key)]
            text.say(f"To train the winner on: {command_line('resume', *words)}")
        out = text.unused("report.html")
        text.say(f"Next: {command_line('report', result['dir'], '--out', out)}")
