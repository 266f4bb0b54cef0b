"""The report's look at a table's model: its errors, its calibration and what it relies on."""

from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.errors import TrainerError
from trainer.config.recipe import in_recipe
from trainer.core.assembly.resolve import open_data, resolve_components
from trainer.core.commands import charts
from trainer.core.data.order import permute
from trainer.core.host import notices
from trainer.core.inference.predictor import Predictor
from trainer.core.inference.trained import TrainedModel, data_kind
from trainer.core.protocols.data import Arrays, HasColumns
from trainer.core.storage.stored import StoredRun

_MOST_ROWS = 5000
_MOST_CLASSES = 20
_MOST_BARS = 15
_MOST_COLUMNS = 300


def diagnose(path: Path) -> list[str]:
    """Parts of the page. There are none unless a built-in kind of task was trained on a table."""
    try:
        run = StoredRun.open(path)
        if not isinstance(kind := data_kind(run), HasColumns):
            return []
        predictor = Predictor(*TrainedModel.load(run, None, None))
        with in_recipe(run.source):
            data = open_data(resolve_components(run.recipe), run.data_schema)[1]
    except TrainerError as error:
        notices.say(f"The page has no look at the model's errors: {error}")
        return []
    if not (predictor.task and (source := data.test or data.heldout)):
        return []
    arrays = source[permute(np.arange(min(len(source), _MOST_ROWS)), len(source), 0)]
    outputs = predictor.outputs(arrays)
    is_classes = predictor.label == "classes"
    if is_classes:
        names = predictor.decode(np.arange(outputs.shape[1]))
        figures = [
            _confusion(arrays["y"], outputs.argmax(axis=1), names),
            _calibration(arrays["y"], outputs),
        ]
    else:
        truth, guess = (predictor.decode(values.ravel()) for values in (arrays["y"], outputs))
        figures = [_residuals(truth, guess)]
    importance, leak = _importance(predictor, arrays, kind.column_places(data.schema), is_classes)
    if leak:
        notices.warn(leak)
    return [
        f"<h2>On {len(outputs):,} held-out rows</h2>",
        f'<p class="warning">{escape(leak)}</p>' * bool(leak),
        f'<div class="charts">{"".join(figures)}{importance}</div>',
    ]


def _confusion(truth: np.ndarray, guess: np.ndarray, names: Any) -> str:
    shown = np.sort(
        np.argsort(-np.bincount(truth, minlength=len(names)), kind="stable")[:_MOST_CLASSES]
    )
    rows = ["<tr><th></th>" + "".join(f"<th>{escape(str(names[k]))}</th>" for k in shown)]
    for k in shown:
        counts = [int(((truth == k) & (guess == other)).sum()) for other in shown]
        shades = (
            f'<td style="background:rgb(37 99 235/{0.5 * n / max(sum(counts), 1):.2f})">{n:,}</td>'
            for n in counts
        )
        rows.append(f"<tr><th>{escape(str(names[k]))}</th>{''.join(shades)}")
    caption = "<figcaption>confusion matrix: true class down, prediction across</figcaption>"
    return f'<figure class="grid">{caption}<table>{"</tr>".join(rows)}</tr></table></figure>'


def _calibration(truth: np.ndarray, chances: np.ndarray) -> str:
    """For two classes, of the second one's probability; for more, of the likeliest's."""
    chosen = np.ones_like(truth) if chances.shape[1] == 2 else chances.argmax(axis=1)
    claimed = chances[np.arange(len(truth)), chosen]
    axes = charts.new_axes()
    groups = np.array_split(np.argsort(claimed), min(10, max(len(truth) // 10, 1)))
    axes.plot([0, 1], [0, 1], ":", color="#78716c")
    axes.plot(
        [claimed[g].mean() for g in groups],
        [(truth == chosen)[g].mean() for g in groups],
        "o-",
        color=charts.colour(0),
    )
    axes.set(xlabel="predicted probability", ylabel="observed frequency")
    return charts.as_html(axes, "calibration")


def _residuals(truth: np.ndarray, guess: np.ndarray) -> str:
    axes = charts.new_axes()
    axes.axhline(0, color="#78716c", linestyle=":")
    axes.plot(guess[:1000], (truth - guess)[:1000], ".", color=charts.colour(0), alpha=0.4)
    axes.set(xlabel="prediction", ylabel="truth minus prediction")
    return charts.as_html(axes, "residuals")


def _importance(
    predictor: Predictor, arrays: Arrays, places: dict[str, tuple[str, slice]], is_classes: bool
) -> tuple[str, str]:
    """What shuffling each column costs, and a warning if one column is all it takes."""
    y = arrays["y"]
    order = np.random.default_rng(0).permutation(len(y))

    def errors(shuffled: list[str]) -> tuple[float, float]:
        """The loss, and the errors as a share of a constant guess's."""
        changed = {name: array.copy() for name, array in arrays.items()}
        for array, part in map(places.__getitem__, shuffled):
            changed[array][:, part] = arrays[array][order, part]
        outputs = predictor.outputs(changed)
        if not is_classes:
            share = float(((outputs.ravel() - y) ** 2).mean() / (y.var() or 1))
            return share, share
        loss = -np.log(np.maximum(outputs[np.arange(len(y)), y], 1e-12)).mean()
        return float(loss), (outputs.argmax(axis=1) != y).sum() / max(
            len(y) - np.bincount(y).max(), 1
        )

    before = errors([])[0]
    rises = {name: errors([name])[0] - before for name in list(places)[:_MOST_COLUMNS]}
    ranked = sorted(rises, key=lambda name: -rises[name])
    full = max(rises[ranked[0]], 1e-9) / 100
    bars = "".join(
        f"<tr><td>{escape(name)}</td><td>{rises[name]:.3g}</td><td style='width:40%'>"
        f"<div class='bar' style='width:{max(rises[name], 0) / full:.0f}%'></div></td></tr>"
        for name in ranked[:_MOST_BARS]
    )
    leak = ""
    if ranked[1:] and len(y) >= 20 and errors([n for n in places if n != ranked[0]])[1] < 0.03:
        leak = (
            f"The column {ranked[0]!r} alone gives the label away. If it is not known at the "
            "time of a real prediction, add it to data.drop."
        )
    change = "rise in the loss" if is_classes else "fall in r2"
    caption = f"<figcaption>permutation importance: the {change}</figcaption>"
    return f"<figure>{caption}<table style='width:100%'>{bars}</table></figure>", leak
