"""The report's images. Each holds only numbers; users' words stay in the HTML, escaped."""

import io
import json
import re
from html import escape
from typing import Any

import numpy as np

from trainer.core.engine.host import notices
from trainer.core.engine.loop.layers import by_layer
from trainer.core.engine.storage.history import read_records
from trainer.core.tools.sweeps.scores import RunSummary

_COLOURS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2", "#ca8a04", "#57534e"]
_MOST_POINTS = 1000
_MOST_MARKS = 200


def colour(rank: int) -> str:
    return _COLOURS[rank] if rank < len(_COLOURS) else "#d6d3d1"


def new_axes() -> Any:
    figure = notices.import_extra("matplotlib.figure", "trainer report").Figure
    axes = figure(figsize=(4.4, 2.6), layout="constrained").subplots()
    axes.grid(color="#e7e5e4")
    axes.locator_params("x", nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def as_html(axes: Any, caption: str, note: str = "") -> str:
    svg = io.StringIO()
    axes.figure.savefig(
        svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    image = re.sub(r' xmlns(:\w+)?="[^"]*"', "", svg.getvalue()[svg.getvalue().index("<svg") :])
    below = f'<p class="lead">{escape(note)}</p>' if note else ""
    return f"<figure><figcaption>{escape(caption)}</figcaption>{image}{below}</figure>"


def legend(names: list[str]) -> str:
    """Of the colours, by rank."""
    named = names[: len(_COLOURS)]
    if others := len(names) - len(named):
        named.append(f"{others} more")
    keys = (
        f'<span><span class="key" style="background:{colour(rank)}"></span> {escape(name)}</span>'
        for rank, name in enumerate(named)
    )
    return f'<p class="legend">{"".join(keys)}</p>'


def curves(key: str, settings: list[list[RunSummary]], marked: int | None) -> str:
    # A diverged run's values would flatten every other curve.
    sound = [[run for run in runs if run.status != "diverged"] for runs in settings]
    shown = sound if any(sound) else settings
    axes = new_axes()
    if len(settings) == len(settings[0]) == 1:
        mark_trouble(axes, settings[0][0])
    if marked is not None:
        axes.axvline(marked, color="#78716c", linestyle=":", linewidth=1)
    return lines(key, [[run.curve(key) for run in runs] for runs in shown], axes)


def lines(caption: str, groups: list[list[list[tuple[int, float]]]], axes: Any = None) -> str:
    """Curves against the step, with a colour for each group."""
    axes = axes or new_axes()
    drawn: list[float] = []
    most = max(_MOST_POINTS // len(groups), 200)
    for rank, group in enumerate(groups):
        for points in filter(None, group):
            thinned = {*points[:: -(-len(points) // most)], points[-1]}
            steps, values = zip(*sorted(thinned), strict=True)
            style = {"color": colour(rank), "zorder": 2 + 1 / (rank + 1), "linewidth": 1.2}
            axes.plot(steps, values, marker="o" if len(points) < 3 else None, **style)
            drawn += values
    if not re.search(r"(rate|accuracy|reward|return|skipped|auc|f1|r2)$", caption):
        _scale(axes, "y", drawn)
    axes.set_xlabel("step")
    axes.locator_params("x", integer=True)
    return as_html(axes, caption)


def _scale(axes: Any, side: str, values: list[float]) -> None:
    """A log axis for values that span orders of magnitude. It has a place for a value of 0."""
    least = min((value for value in values if value > 0), default=None)
    if least is None or min(values) < 0 or max(values) < 20 * least:
        return
    scale, axis = getattr(axes, f"set_{side}scale"), getattr(axes, f"{side}axis")
    if min(values):
        scale("log")
    else:
        linear = 10 ** np.floor(np.log10(least))
        scale("symlog", linthresh=linear)
        axes.set(**{f"{side}lim": (-linear / 5, 1.5 * max(values))})
    if max(values) < 100 * least and min(values):
        axis.get_major_locator().set_params(subs=(1, 2, 5))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def mark_trouble(axes: Any, run: RunSummary) -> None:
    for spike in read_records(run.folder.spikes)[:_MOST_MARKS]:
        axes.axvline(spike["step"], color="#dc2626", linewidth=0.8, alpha=0.7)
    for rewind in run.metadata.rewinds:
        axes.axvspan(rewind.first, rewind.last, color="#f59e0b", alpha=0.5)


def layers_against_steps(run: RunSummary, records: list[dict[str, Any]]) -> list[str]:
    """A row for each layer, in the order of their use. They are numbered as in the key below."""
    layers = by_layer(records)
    steps = sorted({record["step"] for record in records})
    steps = steps[:: -(-len(steps) // 200)]
    measures = {
        "gradient norm": lambda norms: norms["grad_norm"],
        "update as a share of the weights": lambda n: (
            n["update_norm"] / max(n["weight_norm"], 1e-3)
        ),
        "weight norm": lambda norms: norms["weight_norm"],
    }
    figures = []
    for caption, measure in measures.items():
        axes = new_axes()
        values = np.array([[measure(norms[step]) for step in steps] for norms in layers.values()])
        with np.errstate(divide="ignore"):
            shades = np.ma.masked_invalid(np.log10(values))
        half = (steps[1] - steps[0]) / 2 if steps[1:] else 0.5
        extent = steps[0] - half, steps[-1] + half, len(layers) + 0.5, 0.5
        image = axes.imshow(shades, aspect="auto", extent=extent, interpolation="nearest")
        axes.figure.colorbar(image, label="power of ten")
        axes.set(xlabel="step", ylabel="layer", facecolor="#d6d3d1")
        axes.yaxis.get_major_locator().set_params(integer=True)
        axes.grid(False)
        mark_trouble(axes, run)
        figures.append(as_html(axes, caption))
    return figures


def against(key: str, comparison: dict[str, Any]) -> str:
    """Each run's metric against its value of one swept key. A pruned run's point is hollow."""
    axes = new_axes()
    values = [row["settings"][key] for row in comparison["rows"]]
    places = values
    note = ""
    if not all(type(value) in (int, float) for value in values):
        names = sorted({json.dumps(value) for value in values})
        places = [names.index(json.dumps(value)) + 1 for value in values]
        note = "; ".join(f"{place}: {name}" for place, name in enumerate(names, 1))
        axes.set_xticks(range(1, len(names) + 1))
    else:
        _scale(axes, "x", values)
    for rank, (place, row) in enumerate(zip(places, comparison["rows"], strict=True)):
        shade = colour(rank) if rank < len(_COLOURS) else "#a8a29e"
        style = {"color": shade, "markerfacecolor": "none" if row["pruned"] else shade}
        axes.plot(
            [place] * len(row["values"]), row["values"], "o", zorder=2 + 1 / (rank + 1), **style
        )
    return as_html(axes, f"{comparison['metric']} against {key}", note)
