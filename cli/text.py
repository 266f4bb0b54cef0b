"""Lines and tables for a terminal, in which a user's text is only ever shown."""

import itertools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

from trainer.config.errors import printable
from trainer.core.tools.commands.progress import number as number
from trainer.core.tools.commands.progress import tell as tell


def alert(message: str, label: str, colour: str) -> None:
    tell(message, typer.style(label, fg=colour, bold=True) if sys.stderr.isatty() else label)


def beside(scores: Mapping[str, Any], name: str) -> str:
    """A metric's interval, and what a constant guess would score."""
    notes = []
    if (interval := scores.get(f"{name}_interval")) and None not in interval:
        notes.append("95% interval {:.4f} to {:.4f}".format(*interval))
    if name in scores.get("baseline", {}):
        notes.append(f"a constant guess: {number(scores['baseline'][name])}")
    return f"  ({'; '.join(notes)})" if notes else ""


def shape(sizes: Sequence[int]) -> str:
    return " x ".join(map(str, sizes)) or "scalar"


def versions(result: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {version}" for name, version in result["versions"].items())


def say(text: str) -> None:
    print(printable(text))


def pairs(named: Iterable[tuple[str, Any]]) -> None:
    pairs = list(named)
    for name, value in pairs:
        say(f"  {name:<{max(len(name) for name, _ in pairs)}}  {value}")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], right: int | None = None) -> None:
    """Columns from number `right` on are aligned right. Cells are Text, so nothing is markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, name in enumerate(header):
        justify: Any = "right" if right is not None and index >= right else "left"
        table.add_column(Text(printable(name)), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    console = console if console.is_terminal else Console(width=1000)
    with console.capture() as drawn:
        console.print(table)
    print(drawn.get(), end="")


def unused(name: str) -> str:
    """A pasted command must not replace a file."""
    stem, ending = os.path.splitext(name)
    names = itertools.chain([name], (f"{stem}-{count}{ending}" for count in itertools.count(2)))
    return next(each for each in names if not Path(each).exists())
