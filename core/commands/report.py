"""`report`: one HTML page about a run or a sweep, with nothing to fetch."""

import io
import math
import re
from base64 import b64encode
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from trainer.config.places import absolute
from trainer.core.host import files, notices
from trainer.core.runs.ranking import Trial, compare_trials, find_trials, ranking_of, table_of
from trainer.core.storage.media import media_at, media_steps

_COLOURS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2", "#ca8a04", "#57534e"]
_MOST_POINTS = 1000
_MOST_FRAMES = 50
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><style>{style}</style></head>
<body>{body}</body></html>
"""
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1917; max-width: 1120px;
  margin: 2em auto; padding: 0 1em }
h1 { margin-bottom: 0; overflow-wrap: anywhere } h2 { margin: 1.4em 0 .4em; font-size: 1.15em }
.lead { color: #57534e; margin-top: .2em }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); gap: 1em }
figure { margin: 0 } figcaption { font-weight: 600; font-size: .9em }
svg { width: 100%; height: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25em 1.2em .25em 0; border-bottom: 1px solid #e7e5e4 }
.key { display: inline-block; width: .8em; height: .8em; border-radius: 2px }
pre { background: #f5f5f4; padding: 1em; border-radius: 6px; overflow-x: auto; font-size: 13px }
.media img { width: 100%; image-rendering: pixelated } .media input { width: 100% }
.media pre { white-space: pre-wrap; margin: 0 }
"""
_SLIDE = "[...this.nextElementSibling.children].forEach((f, i) => f.hidden = i != this.value)"


def write_report(path: Path, out: Path) -> dict[str, Any]:
    files.check_output(out, (".html", ".htm"))
    trials = find_trials([path])
    comparison, ranking = compare_trials(trials), ranking_of(trials)
    by_path = {str(trial.folder.path): trial for trial in trials}
    settings = [[by_path[run] for run in row["runs"]] for row in comparison["rows"]]
    scores = [(t.score(ranking.key, ranking.mode, ranking.best), t) for t in settings[0]]
    sign = 1 if ranking.mode == "min" else -1
    score, best = min(scores, key=lambda pair: sign * pair[0][1] if pair[0] else math.inf)

    lead = [f"{len(trials)} runs" if len(trials) > 1 else best.status.capitalize()]
    if not comparison["comparable"]:
        lead.append("scored on different data, so they cannot be compared")
    elif score:
        where = f" in {best.folder.path.name}" if len(trials) > 1 else ""
        lead.append(
            f"{'best' if ranking.best else 'last'} {ranking.key} {score[1]:.5g} at step "
            f"{score[0]:,}{where}"
        )
    lead.append(best.metadata.diverged or f"{best.metadata.counted:,} parameters")
    title = escape(absolute(path).name)
    parts = [f"<h1>{title}</h1>", f'<p class="lead">{escape(" · ".join(lead))}</p>']
    if len(trials) > 1:
        parts += ["<h2>Ranking</h2>", _table(*table_of(comparison), keyed=True)]
    marked = score[0] if score and ranking.best else None
    charts = [_chart(key, settings, marked) for key in _curve_keys(trials, ranking.key)]
    if shown := _media(best.folder.path):
        whose = f" of {escape(best.folder.path.name)}" if len(trials) > 1 else ""
        parts += [f"<h2>Samples{whose}</h2>", f'<div class="charts media">{"".join(shown)}</div>']
    parts += ["<h2>Curves</h2>", f'<div class="charts">{"".join(charts)}</div>']
    parameters = [
        [" = ".join(p.names), " x ".join(map(str, p.shape)), f"{math.prod(p.shape):,}"]
        for p in best.metadata.parameters.values()
    ]
    of_best = f" of {escape(best.folder.path.name)}" if len(trials) > 1 else ""
    parts += [f"<h2>Parameters{of_best}</h2>", _table(["name", "shape", "count"], parameters)]
    parts += [
        f"<h2>Recipe{of_best}</h2>",
        f"<pre>{escape(best.metadata.recipe or best.folder.recipe.read_text('utf-8'))}</pre>",
    ]
    body = "\n".join(parts)
    files.write_text(out, _PAGE.format(title=title, style=_STYLE, body=body))
    return {"out": out, "runs": len(trials)}


def _media(run: Path) -> list[str]:
    """A figure for each name that the hooks have shown, with a slider over its steps."""
    series: dict[str, list[tuple[int, Path]]] = {}
    for step in media_steps(run):
        for name, path in media_at(run, step).items():
            series.setdefault(name, []).append((step, path))
    figures = []
    for name, every in series.items():
        shown = every[:: -math.ceil(len(every) / _MOST_FRAMES)][::-1]
        last = len(shown) - 1
        frames = [
            f"<div{' hidden' * (i < last)}>step {step:,}{_frame(path)}</div>"
            for i, (step, path) in enumerate(shown)
        ]
        limits = f'max="{last}" value="{last}" autocomplete="off" aria-label="step"'
        slider = f'<input type="range" {limits} oninput="{_SLIDE}">'
        caption = f"<figcaption>{escape(name)}</figcaption>"
        figures.append(
            f"<figure>{caption}{slider * bool(last)}<div>{''.join(frames)}</div></figure>"
        )
    return figures


def _frame(path: Path) -> str:
    if path.suffix == ".txt":
        return f"<pre>{escape(path.read_text('utf-8'))}</pre>"
    return f'<img alt="" src="data:image/png;base64,{b64encode(path.read_bytes()).decode()}">'


def _curve_keys(trials: Sequence[Trial], first: str) -> list[str]:
    """The ranking's key, the losses, the other metrics, and then the rate and the norms."""
    keys = {key for trial in trials for record in trial.history for key in record}
    keys = {key for key in keys if key != "step" and not key.endswith("_per_second")}
    gauges = {"_rate": 1, "_norm": 2}
    return sorted(keys, key=lambda k: (k != first, k[-5:] != "/loss", gauges.get(k[-5:], 0), k))


def _table(header: list[str], rows: list[list[str]], keyed: bool = False) -> str:
    lines = ["<tr>" + "<th></th>" * keyed + "".join(f"<th>{escape(cell)}</th>" for cell in header)]
    for index, row in enumerate(rows):
        key = f'<td><span class="key" style="background:{_colour(index)}"></span></td>' * keyed
        lines.append(f"<tr>{key}" + "".join(f"<td>{escape(cell)}</td>" for cell in row))
    return f"<table>{'</tr>'.join(lines)}</tr></table>"


def _colour(rank: int) -> str:
    return _COLOURS[rank] if rank < len(_COLOURS) else "#d6d3d1"


def _chart(key: str, settings: list[list[Trial]], marked: int | None) -> str:
    """One key's curves. The picture holds only numbers; users' words stay in the HTML, escaped."""
    figure = notices.import_extra("matplotlib.figure", "trainer report").Figure(
        figsize=(4.4, 2.6), layout="constrained"
    )
    axes = figure.subplots()
    sound = any(trial.status != "diverged" for trials in settings for trial in trials)
    drawn: list[float] = []
    for rank, trials in enumerate(settings):
        for trial in trials:
            points = trial.curve(key)
            # A diverged run's values would flatten every other curve.
            if points and not (sound and trial.status == "diverged"):
                steps, values = zip(*points[:: -(-len(points) // _MOST_POINTS)], strict=True)
                marker = "o" if len(points) < 3 else None
                style = {"color": _colour(rank), "zorder": 2 + 1 / (rank + 1), "linewidth": 1.2}
                axes.plot(steps, values, marker=marker, **style)
                drawn += values
    if drawn and min(drawn) > 0 and max(drawn) > 30 * min(drawn) and not key.endswith("_rate"):
        axes.set_yscale("log")
    if marked is not None:
        axes.axvline(marked, color="#78716c", linestyle=":", linewidth=1)
    axes.set_xlabel("step")
    axes.grid(color="#e7e5e4")
    axes.spines[["top", "right"]].set_visible(False)
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    picture = re.sub(r' xmlns(:\w+)?="[^"]*"', "", svg.getvalue()[svg.getvalue().index("<svg") :])
    return f"<figure><figcaption>{escape(key)}</figcaption>{picture}</figure>"
