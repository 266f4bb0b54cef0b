import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trainer.cli import text
from trainer.cli.output import Result
from trainer.cli.text import number
from trainer.config.errors import listing
from trainer.core.engine.host.notices import size_text


def command(
    run: Annotated[
        Path, Argument(metavar="RUN_OR_EXPORT", help="A run, a checkpoint, or what was exported.")
    ],
    verify: Annotated[bool, Option("--verify", help="Check every file of the run.")] = False,
) -> Any:
    """Show a run's latest checkpoint, or where an export came from."""
    from trainer.core.tools.commands.inspect import inspect_run

    return inspect_run(run, verify)


def failed(result: Result) -> bool:
    return bool(result.get("damaged"))


def show(result: Result) -> None:
    if "export" in result:
        text.pairs((name, "-" if value is None else value) for name, value in result.items())
        return
    pairs = [
        ("run", result["dir"]),
        ("id", result["id"]),
        ("checkpoints", listing(result["checkpoints"], 30) or "none yet"),
    ]
    if result["step"] is not None:
        best = result["best_step"]
        pairs += [
            ("step", f"{result['step']:,} of {result['steps']:,}"),
            ("best", "-" if best is None else f"{number(result['best_value'])} at step {best:,}"),
            ("checkpoint", f"{size_text(result['bytes'])}, format {result['format']}"),
            (
                "written by",
                f"{result['devices']} x {result['device_kind']}, {text.versions(result)}",
            ),
            ("digest", result["digest"]),
        ]
    for launch in result["launches"][-3:]:
        state = "" if launch["clean"] else " with changes"
        commit = f", commit {launch['commit'][:12]}{state}" if launch["commit"] else ""
        times = f"{launch['started']} to {launch['ended'] or '?'}"
        pairs.append(
            (f"from step {launch['step']:,}", f"{times}{commit}: {shlex.join(launch['command'])}")
        )
    text.pairs(pairs + ([("failed", result["diverged"])] if result["diverged"] else []))
    for name, fault in result.get("damaged", {}).items():
        text.say(f"Step {name} is damaged: {fault}." if name.isdecimal() else f"{name} {fault}.")
    if unchecked := result.get("unchecked"):
        text.say(f"Not checked in full, for lack of a hash: {listing(unchecked)}.")
    if result.get("damaged") == {}:
        text.say(f"Every {'other ' if unchecked else ''}file is sound.")
