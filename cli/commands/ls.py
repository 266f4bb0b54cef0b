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
    """List runs, with their state, progress and best metric."""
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
    text.table(["run", "state", "step", "done", "best", "age"], map(_row, result["runs"]), right=2)
    for run in result["runs"]:
        if parent := run["parent"]:
            text.say(f"{run['dir']}: forked from {parent['dir']} at step {parent['step']:,}")
        if run["error"]:
            text.say(f"{run['dir']}: {run['error'].splitlines()[0].split('. ')[0][:200]}")


def _row(run: Result) -> list[str]:
    import humanize

    if run["steps"] is None:
        return [str(run["dir"]), run["status"], *"----"]
    best = run["best"]
    return [
        str(run["dir"]),
        run["status"],
        f"{run['step']:,}/{run['steps']:,}",
        f"{100 * run['step'] // run['steps']}%",
        f"{best['metric']} {text.number(best['value'])}" if best else "-",
        humanize.naturaldelta(max(run["age"], 1)),
    ]
