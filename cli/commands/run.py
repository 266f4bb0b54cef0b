from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result
from trainer.cli.training import find, show_outcome, summarized, watched
from trainer.config.overrides import parse_overrides
from trainer.core.host.notices import size_text


def command(
    context: typer.Context,
    recipe: shared.Recipe,
    dir: Annotated[Path | None, Option(help="The run folder. Default: runs/<recipe name>.")] = None,
    set: shared.Set = None,
    stop_at: shared.StopAt = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run if it exists.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check and describe; train nothing.")
    ] = False,
    profile: Annotated[bool, Option("--profile", help="Write a trace of a few steps.")] = False,
    coordinator: shared.Coordinator = None,
    processes: shared.Processes = None,
    process_id: shared.ProcessId = None,
) -> Any:
    """Train a recipe."""

    from trainer.config.recipe import read_recipe

    source = find(recipe)
    checked = read_recipe(source, parse_overrides(set))
    from trainer.core.commands import run

    if dry_run:
        return run.dry_run(checked, source)
    train = partial(run.run_recipe, checked, source, dir, resume)
    return summarized(
        watched(train, context, (coordinator, processes, process_id), stop_at, profile)
    )


def show(result: Result) -> None:
    if "status" in result:
        show_outcome(result)
        return
    from trainer.config.recipe import recipe_text

    text.say(recipe_text(result["recipe"]))
    rows = [
        [p["name"], text.shape(p["shape"]), p["dtype"], p["group"]] for p in result["parameters"]
    ]
    text.table(["parameter", "shape", "dtype", "group"], rows)
    text.say(
        f"\n{result['total']:,} parameters, {result['steps']:,} steps, on {result['devices']}."
    )
    if "example" in result:
        text.say(
            "\nAn example, with ⟦brackets⟧ around the tokens that are trained "
            f"on:\n{result['example']}\n"
        )
    text.say("Estimated memory on each device:")
    names = {"step": "gradients and activations"}
    text.pairs(
        (names.get(part, part), size_text(size)) for part, size in result["memory"].items() if size
    )
