"""`report`: one HTML page about a run or a sweep, with nothing to fetch."""

import math
import re
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

from trainer.config.errors import listing
from trainer.config.places import absolute
from trainer.config.recipe import recipe_text
from trainer.core.engine.host import files
from trainer.core.engine.loop import layers
from trainer.core.engine.storage import scores
from trainer.core.engine.storage.history import read_records
from trainer.core.engine.storage.media import media_at, media_steps
from trainer.core.engine.storage.outputs import check_output
from trainer.core.engine.storage.start import score_changes
from trainer.core.engine.storage.store import Store
from trainer.core.tools.commands import charts
from trainer.core.tools.commands.diagnosis import diagnose
from trainer.core.tools.commands.targets import key_of, table_of_targets, target_scores
from trainer.core.tools.sweeps.ranking import best_of, compare_runs, ranking_of, table_of
from trainer.core.tools.sweeps.scores import RunSummary, find_runs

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
.charts { display: grid; gap: 1em;
  grid-template-columns: repeat(auto-fill, minmax(min(320px, 100%), 1fr)) }
figure { margin: 0 } figcaption { font-weight: 600; font-size: .9em }
svg { width: 100%; height: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25em 1.2em .25em 0; border-bottom: 1px solid #e7e5e4 }
.table { overflow: auto; max-height: 32em; margin-bottom: 1em }
.table th { position: sticky; top: 0; background: #fff }
.legend { font-size: .9em } .legend > span { display: inline-block; margin-right: 1.2em }
body { overflow-wrap: break-word }
@media (max-width: 600px) { table { font-size: .85em } th, td { padding-right: .4em } }
.key { display: inline-block; width: .8em; height: .8em; border-radius: 2px }
pre { background: #f5f5f4; padding: 1em; border-radius: 6px; overflow-x: auto; font-size: 13px }
.warning { background: #fef3c7; padding: .6em 1em; border-radius: 6px }
.grid table { width: 100%; table-layout: fixed; font-size: .8em }
.grid td, .grid th { text-align: center; padding: .25em 0 }
.bar { height: .8em; background: #2563eb }
.media img { width: 100%; image-rendering: pixelated } .media input { width: 100% }
.worst { display: flex; flex-wrap: wrap; gap: 1em; font-size: .85em; margin-top: 1em }
.worst figure { width: 124px; overflow-wrap: anywhere }
.worst img { width: 100%; image-rendering: pixelated }
.media pre { white-space: pre-wrap; margin: 0 }
"""
_SLIDE = "[...this.nextElementSibling.children].forEach((f, i) => f.hidden = i != this.value)"


def write_report(path: Path, out: Path) -> dict[str, Any]:
    runs = find_runs([path])
    write_page(runs, compare_runs(runs), absolute(path).name, out)
    return {"out": out, "runs": len(runs)}


def write_page(runs: list[RunSummary], comparison: dict[str, Any], name: str, out: Path) -> None:
    check_output(out, (".html", ".htm"), *(run.folder.path for run in runs))
    ranking = ranking_of(runs)
    by_path = {str(run.folder.path): _with_watched_scores(run) for run in runs}
    settings = [[by_path[path] for path in row["runs"]] for row in comparison["rows"]]
    best = best_of(runs, comparison)
    score = best.score(ranking)

    lead = [f"{len(runs)} runs" if len(runs) > 1 else best.status.capitalize()]
    if not comparison["comparable"]:
        lead.append("scored on different data, so they cannot be compared")
    elif score:
        where = f" in {best.folder.path.name}" if len(runs) > 1 else ""
        lead.append(
            f"{'best' if ranking.best else 'last'} {ranking.metric} {score.value:.5g} at step "
            f"{score.step:,}{where}, with the weights {score.weights!r}"
        )
        if earlier := comparison["rows"][0]["earlier"]:
            lead.append(f"after {earlier}")
    lead.append(best.metadata.diverged or f"{best.metadata.counted:,} parameters")
    if len(runs) == 1 and (parent := best.metadata.parent):
        lead.append(f"forked from {parent.dir} at step {parent.step:,}")
    title = escape(name)
    parts = [f"<h1>{title}</h1>", f'<p class="lead">{escape(" · ".join(lead))}</p>']
    if len(runs) > 1:
        parts += [f"<h2>Ranking of {len(settings)}</h2>", _table(*table_of(comparison), keyed=True)]
    step = score.step if score else best.metadata.steps
    if changes := [each.cells for each in score_changes(best.folder, step)]:
        header = ["score", "step 0", f"step {step:,}", ""]
        parts += ["<h2>Before and after</h2>", _table(header, changes)]
    if swept := [charts.against(key, comparison) for key in comparison["keys"][:12]]:
        parts += ["<h2>Settings</h2>", f'<div class="charts">{"".join(swept)}</div>']
    marked = score.step if score and ranking.best else None
    keys = _curve_keys(list(by_path.values()), ranking.metric)
    curves = [charts.curves(key, settings, marked) for key in keys]
    names = [row["name"] for row in comparison["rows"]]
    parts += ["<h2>Curves</h2>", *([charts.legend(names)] if runs[1:] else _trouble(best))]
    parts += [f'<div class="charts">{"".join(curves)}</div>']
    if shown := _media(best.folder.media):
        whose = f" of {escape(best.folder.path.name)}" if len(runs) > 1 else ""
        parts += [f"<h2>Samples{whose}</h2>", f'<div class="charts media">{"".join(shown)}</div>']
    of_best = f" of {escape(best.folder.path.name)}" if len(runs) > 1 else ""
    parts += _targets(best, score.step if score else None, of_best)
    if best.latest and not best.metadata.tokens_per_step:
        parts += diagnose(best.folder.path)
    parts += _layers(best)
    parameters = [
        [" = ".join(p.names), " x ".join(map(str, p.shape)), f"{math.prod(p.shape):,}"]
        for p in best.metadata.parameters.values()
    ]
    parts += [f"<h2>Parameters{of_best}</h2>", _table(["name", "shape", "count"], parameters)]
    parts += _recipe(best, step, of_best)
    body = "\n".join(parts)
    files.write_text(out, _PAGE.format(title=title, style=_STYLE, body=body))


def _with_watched_scores(run: RunSummary) -> RunSummary:
    records = [*run.history, *scores.as_records(run.folder)]
    return replace(run, history=sorted(records, key=lambda record: record["step"]))


def _recipe(run: RunSummary, step: int, whose: str) -> list[str]:
    """The recipe that was in force at the step of the score."""
    recipe = run.run.recipe_in_force(step)
    title = f"Recipe{whose}"
    if run.settings(step) is None:
        title += f" from step {run.metadata.since + 1:,}, which is not the one that was scored"
    elif recipe != run.recipe:
        title += f" at step {step:,}, which has changed since"
    return [f"<h2>{title}</h2>", f"<pre>{escape(recipe_text(recipe.as_dict()))}</pre>"]


def _trouble(run: RunSummary) -> list[str]:
    notes = []
    if spikes := [record["step"] for record in read_records(run.folder.spikes)]:
        notes.append(f"Red lines mark the spikes, at step {listing(spikes)}.")
    if skipped := [f"{each.first} to {each.last}" for each in run.metadata.rewinds]:
        notes.append(f"Orange bands mark the steps that rewinds skipped: {listing(skipped)}.")
    if (step := run.metadata.scored_after) > 0:
        notes.append(f"The scores through step {step:,} do not compare with the later ones.")
    return [f'<p class="warning">{" ".join(notes)}</p>'] if notes else []


def _layers(run: RunSummary) -> list[str]:
    if not (records := read_records(run.folder.layers)):
        return []
    key = "; ".join(f"{n}: {name}" for n, name in enumerate(layers.by_layer(records), 1))
    return [
        "<h2>Layers</h2>",
        *(f'<p class="warning">{escape(words)}</p>' for words in layers.findings(records)),
        f'<div class="charts">{"".join(charts.layers_against_steps(run, records))}</div>',
        f'<p class="lead">Grey is 0, or not finite. {escape(key)}</p>',
    ]


def _targets(run: RunSummary, step: int | None, whose: str) -> list[str]:
    """At the step of the run's score, or else at its last evaluation."""
    records = {r["step"]: r for r in run.history if any(key.startswith("targets/") for key in r)}
    if not records:
        return []
    step = step if step is not None and step in records else max(records)
    recipe = run.run.recipe_in_force(step)
    if not (rows := target_scores(recipe, records[step])):
        return []
    names = [row["weights"] for row in rows]
    figures = [
        charts.lines(f"held-out {m}", [[run.points(key_of(recipe, name, m))] for name in names])
        for m in list(rows[0]["scores"])[:1]
    ]
    distances = [[run.curve(f"targets/{name}/distance")] for name in names]
    figures.append(charts.lines("distance from the model, as a share of its norm", distances))
    return [
        f"<h2>Targets{whose}, at step {step:,}</h2>",
        _table(*table_of_targets(rows), keyed=True),
        f'<div class="charts">{"".join(figures)}</div>',
    ]


def _media(media: Store) -> list[str]:
    """A figure for each name that the hooks have shown, with a slider over its steps."""
    series: dict[str, list[tuple[int, Store]]] = {}
    for step in media_steps(media):
        for name, file in media_at(media, step).items():
            series.setdefault(name, []).append((step, file))
    figures = []
    for name, every in series.items():
        shown = every[:: -math.ceil(len(every) / _MOST_FRAMES)][::-1]
        last = len(shown) - 1
        frames = [
            f"<div{' hidden' if i < last else ''}>step {step:,}{_frame(file)}</div>"
            for i, (step, file) in enumerate(shown)
        ]
        limits = f'max="{last}" value="{last}" autocomplete="off" aria-label="step"'
        slider = f'<input type="range" {limits} oninput="{_SLIDE}">'
        caption = f"<figcaption>{escape(name)}</figcaption>"
        figures.append(
            f"<figure>{caption}{slider * bool(last)}<div>{''.join(frames)}</div></figure>"
        )
    return figures


def _frame(file: Store) -> str:
    if file.name.endswith(".txt"):
        return f"<pre>{escape(file.get().decode())}</pre>"
    return f'<img alt="" src="data:image/png;base64,{b64encode(file.get()).decode()}">'


def _curve_keys(runs: Sequence[RunSummary], first: str) -> list[str]:
    """The ranking's key, the losses, the other metrics, and then the rate and the norms."""
    others = {f"eval/{name}/" for run in runs for name in run.recipe.also_scored}
    keys = {
        key
        for key in {key for run in runs for record in run.history for key in record}
        if key not in ("step", "train/tokens") and not key.endswith("_per_second")
        if key == first or not key.startswith(("targets/", *others))
    }
    gauges = {"_rate": 1, "_norm": 2}
    return sorted(keys, key=lambda k: (k != first, k[-5:] != "/loss", gauges.get(k[-5:], 0), k))


def _breakable(text: str) -> str:
    """On a phone, a name may break after a slash or a comma."""
    return re.sub(r"/|,(?!\d{3}\b)", r"\g<0><wbr>", escape(text))


def _table(header: list[str], rows: list[list[str]], keyed: bool = False) -> str:
    lines = [
        "<tr>"
        + ("<th></th>" if keyed else "")
        + "".join(f"<th>{_breakable(cell)}</th>" for cell in header)
    ]
    for index, row in enumerate(rows):
        key = (
            f'<td><span class="key" style="background:{charts.colour(index)}"></span></td>'
            if keyed
            else ""
        )
        lines.append(f"<tr>{key}" + "".join(f"<td>{_breakable(cell)}</td>" for cell in row))
    return f'<div class="table"><table>{"</tr>".join(lines)}</tr></table></div>'
