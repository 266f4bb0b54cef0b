from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trainer.cli import text
from trainer.cli.output import Result
from trainer.config.errors import command_line, listing
from trainer.core.engine.host.notices import size_text


def command(
    folder: Annotated[Path, Argument(metavar="RUN_OR_FOLDER", help="A run, or a folder of runs.")],
    yes: Annotated[bool, Option("--yes", help="Delete. Without this, only list.")] = False,
) -> Any:
    """Free disk space, keeping the latest and the best checkpoints."""
    from trainer.core.tools.commands.prune import prune

    return prune(folder, yes)


def failed(result: Result) -> bool:
    return any(run["error"] for run in result["runs"])


def show(result: Result) -> None:
    runs = [run for run in result["runs"] if run["paths"]]
    if runs:
        rows = ([run["dir"], listing(run["paths"], 50), size_text(run["bytes"])] for run in runs)
        text.table(["run", "deleted" if result["deleted"] else "to delete", "size"], rows, right=2)
    for run in result["runs"]:
        if run["skipped"]:
            text.say(f"Passed over {run['dir']}: {run['skipped']}")
    if not runs:
        text.say("There is nothing to delete.")
    elif result["deleted"]:
        text.say(f"Freed {size_text(result['bytes'])}.")
    else:
        text.say(f"Nothing was deleted. This would free {size_text(result['bytes'])}.")
        text.say(f"Next: {command_line('prune', result['dir'], '--yes')}")
