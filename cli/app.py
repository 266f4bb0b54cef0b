"""The commands. Each imports the core only when it runs, and after the recipe's own schema has
passed, so that help and simple errors do not wait for JAX.
"""

import time
from collections.abc import Callable
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from trainer import __version__
from trainer.cli import options as shared
from trainer.cli.output import perform
from trainer.config.errors import InputError
from trainer.config.overrides import parse_overrides

app = typer.Typer(
    name="trainer",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


class Format(StrEnum):
    safetensors = "safetensors"
    transformers = "transformers"


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"trainer {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """One TOML recipe in, a trained JAX model out. To begin: trainer run digits"""


@app.command()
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
        from trainer.config.recipe import find_recipe, read_recipe

        source = find_recipe(recipe)
        checked = read_recipe(source, parse_overrides(set))
        if dry_run:
            from trainer.core.commands import start

            return start.dry_run(checked, source)
        from trainer.core.commands.train import run_recipe

        cluster = coordinator, processes, process_id
        return _watched(
            lambda c: run_recipe(checked, source, dir, resume, c),
            context,
            cluster,
            stop_at,
            profile,
        )

    _exit_by_signal(perform(work, "dry_run" if dry_run else "outcome", json))


@app.command()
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
        from trainer.core.commands.train import resume_folder

        return _watched(lambda c: resume_folder(run, overrides, dir, c), context, cluster, stop_at)

    _exit_by_signal(perform(work, "outcome", json))


@app.command()
def count_params(
    source: Annotated[Path, Argument(metavar="RECIPE|RUN", help="A recipe or a run folder.")],
    scope: shared.Scope = None,
    exclude: shared.Exclude = None,
    set: shared.Set = None,
    json: shared.Json = False,
) -> None:
    """Count a model's trainable parameters, without allocating them."""
    perform(lambda: _core("count").count_params(source, scope, exclude or (), set), "count", json)


@app.command()
def init(
    data: Annotated[str, Argument(metavar="DATA", help="A table: one file, or a glob in quotes.")],
    label: Annotated[str, Option(metavar="COLUMN", help="The column to predict.")],
    out: Annotated[Path, Option(metavar="RECIPE", help="The TOML file to write.")],
    set: shared.Set = None,
    json: shared.Json = False,
) -> None:
    """Draft a recipe for a table."""
    perform(
        lambda: _core("draft").draft_recipe(data, label, out, parse_overrides(set)), "draft", json
    )


@app.command("eval")
def evaluate(
    run: shared.Run,
    data: Annotated[str | None, Option(metavar="FILE", help="Default: the held-out data.")] = None,
    weights: shared.Weights = None,
    step: shared.Step = None,
    set: shared.SetData = None,
    json: shared.Json = False,
) -> None:
    """Score a checkpoint."""
    perform(
        lambda: _core("evaluate").evaluate_run(run, data, weights, step, set), "evaluation", json
    )


@app.command()
def predict(
    run: shared.Run,
    file: Annotated[str, Argument(metavar="FILE", help="The rows to predict.")],
    out: Annotated[Path, Option(metavar="FILE", help="The .csv or .parquet file to write.")],
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Copy this column too. May be repeated.")
    ] = None,
    weights: shared.Weights = None,
    step: shared.Step = None,
    set: shared.SetData = None,
    json: shared.Json = False,
) -> None:
    """Write a prediction for each row of a file."""
    perform(
        lambda: _core("predict").predict_file(run, file, out, keep or (), weights, step, set),
        "prediction",
        json,
    )


@app.command()
def sample(
    run: shared.Run,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")] = "",
    tokens: Annotated[int, Option(min=0, help="How many tokens to add.")] = 200,
    temperature: Annotated[float, Option(min=0, help="0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, Option(min=1, help="Draw from this many likeliest.")] = None,
    seed: Annotated[
        int, Option(min=0, max=2**32 - 1, help="The same seed gives the same text.")
    ] = 0,
    weights: shared.Weights = None,
    step: shared.Step = None,
    json: shared.Json = False,
) -> None:
    """Generate text from a language model."""
    drawing = tokens, temperature, top_k, seed
    perform(
        lambda: _core("sample").sample_text(run, prompt, *drawing, weights, step), "sample", json
    )


@app.command()
def inspect(
    run: shared.Run,
    verify: Annotated[bool, Option("--verify", help="Check every checkpoint's files.")] = False,
    json: shared.Json = False,
) -> None:
    """Show a run's latest checkpoint."""
    if perform(lambda: _core("inspect").inspect_run(run, verify), "inspect", json).get("damaged"):
        raise typer.Exit(1)


@app.command()
def export(
    run: shared.Run,
    out: Annotated[Path, Option(help="The .safetensors file, or the folder, to write.")],
    format: Annotated[
        Format, Option(help="transformers writes a gpt as a folder.")
    ] = Format.safetensors,
    weights: shared.Weights = None,
    step: shared.Step = None,
    json: shared.Json = False,
) -> None:
    """Write a model's weights for other programs."""
    as_folder = format is Format.transformers
    perform(lambda: _core("export").export_run(run, out, weights, step, as_folder), "export", json)


@app.command()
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

    def work() -> Any:
        from trainer.config.grid import parse_axis
        from trainer.config.recipe import find_recipe

        source, overrides = find_recipe(recipe), parse_overrides(set)
        axes = [parse_axis(text) for text in [*(grid or ()), *(more or ())]]
        folder = dir or Path("runs", f"{source.stem}-sweep")
        return _watched(
            lambda c: _core("sweep").sweep(source, axes, seeds, folder, overrides, c), context
        )

    _exit_by_signal(perform(work, "sweep", json))


@app.command()
def compare(
    runs: Annotated[
        list[Path], Argument(metavar="RUN_OR_SWEEP...", help="Runs, or folders of runs.")
    ],
    json: shared.Json = False,
) -> None:
    """Rank runs, showing the keys that differ."""
    perform(lambda: _core("compare").compare(runs), "comparison", json)


@app.command()
def report(
    run: Annotated[Path, Argument(metavar="RUN_OR_SWEEP", help="A run, or a folder of runs.")],
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write.")],
    json: shared.Json = False,
) -> None:
    """Write one HTML page of curves and tables."""
    perform(lambda: _core("report").write_report(run, out), "report", json)


@app.command()
def diff(
    a: Annotated[str, Argument(metavar="A", help=shared.SOURCE)],
    b: Annotated[str, Argument(metavar="B", help="The same.")],
    scope: shared.Scope = None,
    exclude: shared.Exclude = None,
    weights: shared.SourceWeights = None,
    json: shared.Json = False,
) -> None:
    """Measure how far two sets of weights are apart."""
    perform(lambda: _core("combine").diff(a, b, scope, exclude or (), weights), "diff", json)


@app.command()
def average(
    sources: Annotated[list[str], Argument(metavar="A B...", help=shared.SOURCE)],
    out: Annotated[Path, Option(metavar="FILE.safetensors", help="The file to write.")],
    shares: Annotated[str | None, Option(metavar="3,1", help="How much each counts.")] = None,
    weights: shared.SourceWeights = None,
    json: shared.Json = False,
) -> None:
    """Average checkpoints into one set of weights."""

    def work() -> Any:
        try:
            numbers = [float(share) for share in shares.split(",")] if shares else []
        except ValueError:
            raise InputError(f"--shares {shares}: expected numbers such as 3,1.") from None
        return _core("combine").average(sources, out, numbers, weights)

    perform(work, "average", json)


@app.command()
def doctor(json: shared.Json = False) -> None:
    """Check that this machine's compiler and devices compute correctly."""
    if not perform(lambda: _core("doctor").examine(), "doctor", json)["ok"]:
        raise typer.Exit(1)


def _core(command: str) -> Any:
    return import_module(f"trainer.core.commands.{command}")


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
