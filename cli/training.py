"""The commands that start from a recipe, or make one."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from trainer.cli import options as shared
from trainer.cli.output import perform, tell
from trainer.config.overrides import parse_overrides


def run(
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
    json: shared.Json = False,
) -> None:
    """Train a recipe."""

    def work() -> Any:
        from trainer.config.recipe import read_recipe

        source = _find(recipe)
        checked = read_recipe(source, parse_overrides(set))
        if dry_run:
            from trainer.core.commands import start

            return start.dry_run(checked, source)
        from trainer.core.commands.run import run_recipe

        cluster = coordinator, processes, process_id
        return _watched(
            lambda c: run_recipe(checked, source, dir, resume, c),
            context,
            cluster,
            stop_at,
            profile,
        )

    _exit_by_signal(perform(work, "dry_run" if dry_run else "outcome", json))


def resume(
    context: typer.Context,
    run: shared.Run,
    set: shared.Set = None,
    stop_at: shared.StopAt = None,
    dir: Annotated[Path | None, Option(metavar="NEW", help="Fork into this folder.")] = None,
    coordinator: shared.Coordinator = None,
    processes: shared.Processes = None,
    process_id: shared.ProcessId = None,
    json: shared.Json = False,
) -> None:
    """Continue a run exactly where it stopped."""

    def work() -> Any:
        overrides, cluster = parse_overrides(set), (coordinator, processes, process_id)
        from trainer.core.commands.run import resume_folder

        return _watched(lambda c: resume_folder(run, overrides, dir, c), context, cluster, stop_at)

    _exit_by_signal(perform(work, "outcome", json))


def count_params(
    source: Annotated[Path, Argument(metavar="RECIPE|RUN", help="A recipe or a run folder.")],
    scope: shared.Scope = None,
    exclude: shared.Exclude = None,
    set: shared.Set = None,
    json: shared.Json = False,
) -> None:
    """Count a model's trainable parameters, without allocating them."""
    from trainer.core.commands import count

    perform(lambda: count.count_params(source, scope, exclude or (), set), "count", json)


def init(
    data: Annotated[str, Argument(metavar="DATA", help="A table: one file, or a glob in quotes.")],
    label: Annotated[str, Option(metavar="COLUMN", help="The column to predict.")],
    out: Annotated[Path, Option(metavar="RECIPE", help="The TOML file to write.")],
    set: shared.Set = None,
    json: shared.Json = False,
) -> None:
    """Draft a recipe for a table."""
    from trainer.core.commands.draft import draft_recipe

    perform(lambda: draft_recipe(data, label, out, parse_overrides(set)), "draft", json)


def sweep(
    context: typer.Context,
    recipe: shared.Recipe,
    grid: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUES",
            help="A list (0.1,0.01), linspace(a,b,n), logspace(a,b,n) or range(a,b,step).",
        ),
    ] = None,
    more: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUES]...", help="More of the grid.")
    ] = None,
    seeds: Annotated[int, Option(min=1, help="Runs for each setting.")] = 1,
    dir: Annotated[Path | None, Option(help="Default: runs/<recipe name>-sweep.")] = None,
    set: shared.Set = None,
    json: shared.Json = False,
) -> None:
    """Train every setting of a grid, and rank them."""
    from trainer.core.commands.sweep import sweep as run_sweep

    def work() -> Any:
        from trainer.config.grid import parse_axis

        source, overrides = _find(recipe), parse_overrides(set)
        axes = [parse_axis(text) for text in [*(grid or ()), *(more or ())]]
        folder = dir or Path("runs", f"{source.stem}-sweep")
        return _watched(lambda c: run_sweep(source, axes, seeds, folder, overrides, c), context)

    _exit_by_signal(perform(work, "sweep", json))


def _find(recipe: Path) -> Path:
    from trainer.config.recipe import find_recipe

    source = find_recipe(recipe)
    if recipe.suffix and source != recipe.expanduser():
        tell(f"There is no file {recipe} here, so this is the shipped recipe {source.stem!r}.")
    return source


def _watched(
    train: Callable[[Any], Any],
    context: typer.Context,
    cluster: tuple[Any, ...] = (),
    stop_at: int | None = None,
    profile: bool = False,
) -> Any:
    """Call `train` with controls that show its progress."""
    from trainer.cli.progress import TrainingDisplay
    from trainer.core.cluster import Membership
    from trainer.core.commands.session import Controls

    with TrainingDisplay() as display:
        return train(
            Controls(
                stop_at, profile, Membership(*cluster), display, context.obj or time.monotonic()
            )
        )


def _exit_by_signal(result: dict[str, Any]) -> None:
    if result.get("signal"):
        raise typer.Exit(128 + result["signal"])
