import sys
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trainer.cli import text
from trainer.cli.output import Result


def command(
    folder: Annotated[
        Path | None, Argument(metavar="[FOLDER]", help="Where to look. Default: runs, or here.")
    ] = None,
    watch: Annotated[bool, Option("--watch", help="Follow the runs until Ctrl-C.")] = False,
) -> Any:
    """List runs, with their state, loss, speed and size."""
    from trainer.core.tools.commands.ls import list_runs

    shown = None
    while watch:
        result = list_runs(folder)
        standing = [run | {"age": None} for run in result["runs"]]
        if sys.stdout.isatty() or standing != shown:
            if sys.stdout.isatty():
                print("\x1b[H\x1b[J", end="")
            elif shown is not None:
                print()
            show(result)
            sys.stdout.flush()
        shown = standing
        time.sleep(1)
    return list_runs(folder)


def show(result: Result) -> None:
    if not result["runs"]:
        text.say(f"There are no runs in {result['dir']}.")
        return
    metrics = {run["best"]["metric"] for run in result["runs"] if run["best"]}
    best = f"best {min(metrics)}" if len(metrics) == 1 else "best"
    header = ["run", "state", "step", "loss", best, "steps/s", "left", "size", "age"]
    text.table(header, (_row(run, len(metrics) > 1) for run in result["runs"]), right=2)
    for run in result["runs"]:
        if parent := run["parent"]:
            text.say(f"{run['dir']}: forked from {parent['dir']} at step {parent['step']:,}")
        if run["error"]:
            text.say(f"{run['dir']}: {run['error'].splitlines()[0].split('. ')[0][:200]}")


def _row(run: Result, names_metric: bool) -> list[str]:
    import humanize

    size = humanize.naturalsize(run["bytes"], gnu=True)
    if run["steps"] is None:
        return [str(run["dir"]), run["status"], *"-----", size, "-"]
    best = run["best"]
    metric = f"{best['metric']} " if best and names_metric else ""
    speed = run["steps_per_second"]
    return [
        str(run["dir"]),
        run["status"],
        f"{run['step']:,}" if run["step"] == run["steps"] else f"{run['step']:,}/{run['steps']:,}",
        "-" if run["loss"] is None else f"{run['loss']:.4g}",
        f"{metric}{best['value']:.4g}" if best else "-",
        f"{float(f'{speed:.3g}'):,g}" if speed else "-",
        _duration(run["seconds_left"]) if run["seconds_left"] else "-",
        size,
        _duration(run["age"]),
    ]


def _duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f}{unit}"
    return f"{max(seconds, 1):.0f}s"
