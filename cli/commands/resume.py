from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from trainer.cli import options as shared
from trainer.cli.training import show_outcome, summarized, with_progress
from trainer.config.overrides import parse_overrides


def command(
    context: typer.Context,
    run: shared.Run,
    set: shared.Set = None,
    stop_at: shared.StopAt = None,
    dir: Annotated[
        Path | None, Option(metavar="NEW", help="Fork into this folder, with any change.")
    ] = None,
    cooldown: Annotated[
        int | None,
        Option(min=1, metavar="STEPS", help="In a fork, take the rate linearly to 0 over so many."),
    ] = None,
    coordinator: shared.Coordinator = None,
    processes: shared.Processes = None,
    process_id: shared.ProcessId = None,
) -> Any:
    """Continue a run exactly where it stopped."""

    overrides = parse_overrides(set)
    cluster = (coordinator, processes, process_id)
    from trainer.core.tools.commands.resume import resume_run

    return summarized(
        with_progress(
            lambda c: resume_run(run, overrides, dir, c, cooldown), context, cluster, stop_at
        )
    )


show = show_outcome
