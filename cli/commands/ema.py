import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result

_BAR = 24


def command(
    run: shared.Run,
    width: Annotated[
        list[float] | None, Option(metavar="W", help="May be repeated. Default: search a range.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.safetensors", help="Write the best width's weights.")
    ] = None,
) -> Any:
    """Choose the length of the weights' average after training."""
    from trainer.core.tools.commands.ema import choose_width

    return choose_width(run, width or (), out)


def show(result: Result) -> None:
    rows = result["rows"]
    metric = result["metric"]
    names = [
        n
        for n, value in rows[0].items()
        if isinstance(value, float | None) and n not in ("width", "error")
    ]
    values = [row[metric] for row in rows if row.get(metric) is not None]

    def bar(row: Result) -> str:
        if row.get(metric) is None or min(values) == max(values):
            return ""
        length = 1 + round((row[metric] - min(values)) / (max(values) - min(values)) * (_BAR - 1))
        return "█" * length + (" best" if row["width"] == result["best"] else "")

    text.say(f"Power averages at step {result['step']:,}:")
    cells = [
        [f"{r['width']:g}", *(text.number(r[n]) for n in names), f"{r['error']:.3f}", bar(r)]
        for r in rows
    ]
    text.table(["width", *names, "fit's error", metric if values[1:] else ""], cells)
    if result["out"]:
        text.say(f"Wrote the average of width {result['best']:g} to {shlex.quote(result['out'])}")
    elif result["best"] is not None and rows[1:]:
        text.say(
            f"Best width: {result['best']:g}. To write its weights, add --out FILE.safetensors"
        )
