"""The live table of a sweep's trials."""

from collections import Counter
from typing import Any

from trainer.cli.text import number
from trainer.config.errors import printable

_MOST_ROWS = 12


def summary(standings: Any) -> str:
    counts = Counter(row.state for row in standings.rows)
    counts["waiting"] += standings.total - len(standings.rows)
    step = min((row.step for row in standings.rows if row.state == "running"), default=None)
    states = ", ".join(f"{count} {state}" for state, count in counts.items() if count > 0)
    return states if step is None else f"step {step:,}: {states}"


def table(standings: Any) -> Any:
    """The best trials, and always one that is running."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    rows = standings.rows[:_MOST_ROWS]
    running = [row for row in standings.rows if row.state == "running"][:1]
    shown = Table(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        caption=summary(standings),
        caption_justify="left",
    )
    for name, side in (
        ("trial", "left"),
        ("state", "left"),
        ("step", "right"),
        (standings.metric, "right"),
    ):
        shown.add_column(Text(printable(name)), justify=side, no_wrap=name != "trial")  # type: ignore[arg-type]
    for row in dict.fromkeys([*rows, *running]):
        shown.add_row(
            Text(printable(row.name), no_wrap=True), row.state, f"{row.step:,}", number(row.value)
        )
    return shown
