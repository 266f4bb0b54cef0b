from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result
from trainer.cli.training import find, show_outcome, summarized, with_progress
from trainer.config.errors import InputError
from trainer.config.overrides import parse_overrides
from trainer.core.engine.host.notices import size_text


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
    on: Annotated[
        str | None,
        Option(metavar="KIND[:COUNT]", help="With --dry-run: compile for such GPUs, as in h100:8."),
    ] = None,
    profile: Annotated[bool, Option("--profile", help="Write a trace of a few steps.")] = False,
    coordinator: shared.Coordinator = None,
    processes: shared.Processes = None,
    process_id: shared.ProcessId = None,
) -> Any:
    """Train a recipe."""

    from trainer.config.recipe import read_recipe

    if on is not None and not dry_run:
        raise InputError("--on only compiles for those GPUs, and cannot train. Add --dry-run.")
    source = find(recipe)
    checked = read_recipe(source, parse_overrides(set))
    if dry_run:
        from trainer.core.tools.commands.dry_run import dry_run as describe

        return describe(checked, source, on)
    from trainer.core.tools.commands import run

    train = partial(run.run_recipe, checked, source, dir, resume)
    return summarized(
        with_progress(train, context, (coordinator, processes, process_id), stop_at, profile)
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
    if "sources" in result:
        rows = [
            [s["name"], f"{s['share']:.1%}", f"{s['examples']:,}", text.number(s["passes"])]
            for s in result["sources"]
        ]
        text.table(["source", "share", "examples", "passes"], rows, right=1)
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
    if "fits" in result:
        _show_fit(result)
        _show_estimate(result["estimate"])


def _show_fit(result: Result) -> None:
    if evaluation := result["evaluation_memory"]:
        text.say(f"An evaluation takes {size_text(evaluation)} in place of a step's memory.")
    needed = size_text(result["needed"])
    available = size_text(result["available"])
    verdict = "It fits" if result["fits"] else "It does not fit"
    text.say(f"\n{verdict}: it needs {needed} of the {available} that a run takes on each device.")
    if result["suggestion"]:
        text.say(f"It does with: {' '.join(f'--set {each}' for each in result['suggestion'])}")
    elif not result["fits"]:
        text.say(
            "No setting that was tried helps enough. Use more or larger GPUs, a shorter context, "
            "[lora], a leaner optimizer or a smaller model."
        )


def _show_estimate(estimate: Result) -> None:
    text.say("\nEstimated time of a step, from the compiled program (not a measurement):")
    seconds = {**estimate["seconds"], "total": estimate["step_seconds"]}
    names = {"products": "matrix products", "memory": "other kernels"}
    text.pairs(
        (names.get(kind, kind), f"{each * 1000:,.3f} ms") for kind, each in seconds.items() if each
    )
    if sent := estimate["communication_bytes"]:
        text.say(f"Each device sends {size_text(sent)} in a step.")
    if tokens := estimate.get("tokens_per_second"):
        text.say(f"That is an estimated {float(f'{tokens:.3g}'):,.0f} tokens a second.")
