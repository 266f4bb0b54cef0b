from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result
from trainer.config.errors import listing
from trainer.core.engine.host.notices import size_text


def command(
    source: Annotated[Path, Argument(metavar="RECIPE|RUN", help="A recipe or a run folder.")],
    scope: shared.Scope = None,
    exclude: shared.Exclude = None,
    set: shared.Set = None,
) -> Any:
    """Count a model's trainable parameters, without allocating them."""
    from trainer.core.tools.commands.count_params import count_params

    return count_params(source, scope, exclude or (), set)


def show(result: Result) -> None:
    rows = list(_tree([(p["name"].split("/"), p) for p in result["parameters"]]))
    if rows:
        text.table(["parameter", "shape", "count", "bytes"], rows, right=2)
    left_out = {f"Excluded by '{pattern}'": part for pattern, part in result["excluded"].items()}
    for reason, part in (
        left_out | ({"Frozen": result["frozen"]} if result["frozen"]["names"] else {})
    ).items():
        text.say(
            f"{reason}: {part['count']:,}"
            + (f" in {listing(part['names'], 6)}" if part["names"] else "")
        )
    text.say(f"Total: {result['total']:,} trainable parameters ({size_text(result['bytes'])})")
    if (whole := result["with_frozen"]) > result["total"]:
        text.say(
            f"With the frozen ones: {whole:,}, of which {result['total'] / whole:.2%} are trained"
        )


def _tree(
    entries: list[tuple[list[str], Result]], indent: str | None = None
) -> Iterable[list[str]]:
    """Rows for parameters nested by path, with a subtotal for each folder of them."""
    branches: dict[str, list[tuple[list[str], Result]]] = {}
    for path, parameter in entries:
        branches.setdefault(path[0], []).append((path[1:], parameter))
    names = sorted(branches, key=lambda name: (int(name) if name.isdecimal() else -1, name))
    for name in names:
        below = branches[name]
        last = name == names[-1]
        label = name if indent is None else f"{indent}{'└─' if last else '├─'} {name}"
        sums = [
            f"{sum(p['count'] for _, p in below):,}",
            size_text(sum(p["bytes"] for _, p in below)),
        ]
        path, parameter = below[0]
        if path:
            yield [label, "", *sums]
            yield from _tree(below, "" if indent is None else indent + ("   " if last else "│  "))
        else:
            tied = f" (also {listing(parameter['tied'])})" if parameter["tied"] else ""
            yield [label + tied, text.shape(parameter["shape"]), *sums]
