"""The report's look at a model of tables or images: its errors, and what it relies on."""

from base64 import b64encode
from collections import Counter
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.errors import TrainerError, listing
from trainer.config.overrides import IMPORT_KEYS, flatten
from trainer.config.recipe import in_recipe
from trainer.core.engine.assembly.resolve import open_data, resolve_components
from trainer.core.engine.data.order import permute
from trainer.core.engine.data.sources import origins_of
from trainer.core.engine.host import notices, trust
from trainer.core.engine.inference.predictor import Predictor
from trainer.core.engine.inference.trained import TrainedModel, data_kind
from trainer.core.engine.protocols.data import Arrays, HasColumns, Source
from trainer.core.engine.protocols.hook import Image
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.engine.storage.media import as_png
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.tools.commands import charts

_MOST_ROWS = 5000
_MOST_VALUES = 2**27
_MOST_PICTURES = 16
_MOST_CLASSES = 10
_MOST_MISTAKES = 5
_MOST_PIXELS = 200
_MOST_BARS = 15
_MOST_COLUMNS = 300


def diagnose(path: Path) -> list[str]:
    """Parts of the page. There are none unless built-in kinds alone were trained on such data."""
    try:
        run = StoredRun.open(path)
        if "y" not in run.data_schema.spec.example:
            return []
        if reason := _why_not(run):
            return _left_out(reason)
        kind = data_kind(run)
        are_images = _are_images(run.data_schema.spec)
        if not (isinstance(kind, HasColumns) or are_images):
            return []
        trained, weights = TrainedModel.load(run, None, None)
        predictor = Predictor(trained, weights)
        with in_recipe(run.source):
            data = open_data(resolve_components(run.recipe), run.data_schema)[1]
    except TrainerError as error:
        return _left_out(str(error))
    if not (predictor.task and (source := data.test or data.heldout)):
        return []
    is_classes = predictor.label == "classes"
    if are_images and not is_classes:
        return []
    most = min(_MOST_ROWS, _MOST_VALUES // max(data.schema.spec.example["x"].size, 1))
    rows = permute(np.arange(min(len(source), most)), len(source), 0)
    arrays = source[rows]
    outputs = predictor.outputs(arrays)
    if is_classes:
        names = predictor.decode(np.arange(outputs.shape[1]))
        figures = [
            _confusion(arrays["y"], outputs.argmax(axis=1), names),
            _calibration(arrays["y"], outputs),
        ]
    else:
        truth, guess = (predictor.decode(values.ravel()) for values in (arrays["y"], outputs))
        figures = [_residuals(truth, guess)]
    importance = leak = ""
    if isinstance(kind, HasColumns):
        importance, leak = _importance(
            predictor, arrays, kind.column_places(data.schema), is_classes
        )
    if leak:
        notices.warn(leak)
    return [
        f"<h2>On {len(outputs):,} held-out {'images' if are_images else 'rows'}</h2>",
        f'<p class="lead">Weights {escape(run.recipe.eval.weights)}, step {trained.step:,}</p>',
        f'<p class="warning">{escape(leak)}</p>' if leak else "",
        f'<div class="charts">{"".join(figures)}{importance}</div>',
        *(_worst(source, rows, arrays, outputs, names) if are_images else ()),
    ]


def _left_out(reason: str) -> list[str]:
    notices.say(message := f"The page has no look at the model's errors. {reason}")
    return [f'<p class="lead">{escape(message)}</p>']


def _why_not(run: StoredRun) -> str | None:
    code = "It would have to run the run's own code, which a report never does."
    if needs := trust.unmet(run.needs_of_trust(run.recipe_text)):
        remedy = code if _names_code(run) else "Agree once with --trust on `eval` or `resume`."
        return f"This run needs your trust, as using it would {listing(needs, 3)}. {remedy}"
    return code if _names_code(run) else None


def _names_code(run: StoredRun) -> bool:
    """Whether loading its model and data would execute more than the built-ins."""
    steps = [run.metadata.steps + 1, *(each.through for each in run.metadata.earlier)]
    return any(
        (key.endswith(IMPORT_KEYS) and ":" in str(value))
        or (key.endswith("trust_remote_code") and value)
        for recipe in map(run.recipe_in_force, steps)
        for key, value in flatten(recipe.as_dict()).items()
        if not key.startswith(("log.", "optimizer."))
    )


def _are_images(spec: DataSpec) -> bool:
    """With one class for each."""
    x, y = (spec.example[name].shape if name in spec.example else None for name in "xy")
    return y == () and x is not None and len(x) > 1 and x[2:] in ((), (1,), (3,))


def _worst(
    source: Source, rows: np.ndarray, arrays: Arrays, chances: np.ndarray, names: np.ndarray
) -> list[str]:
    truth = arrays["y"].astype(int)
    labelled = np.flatnonzero(truth >= 0)
    worst = labelled[np.argsort(chances[labelled, truth[labelled]])[:_MOST_PICTURES]]
    x = arrays["x"][worst]
    x = x if x.dtype == np.uint8 else (x - x.min()) / (np.ptp(x) or 1)
    figures = []
    for row, pixels, (origin, *_) in zip(worst, x, origins_of(source, rows[worst]), strict=True):
        guess = chances[row].argmax()
        image = b64encode(as_png(Image(pixels).pixels)).decode()
        place = "/".join(origin.describe()["source"].split("/")[-2:])
        words = f"{names[truth[row]]}, taken for {names[guess]} ({chances[row, guess]:.0%})"
        figures.append(
            f'<figure><img alt="" src="data:image/png;base64,{image}">'
            f"<figcaption>{escape(words)}</figcaption>{escape(place)}</figure>"
        )
    return ["<h2>The worst examples</h2>", f'<div class="worst">{"".join(figures)}</div>']


def _confusion(truth: np.ndarray, guess: np.ndarray, names: Any) -> str:
    """Counts for a few classes. For more, an image of all, and the commonest mistakes in words."""
    caption = "confusion matrix: true class down, prediction across"
    pairs = Counter(zip(truth[truth >= 0].tolist(), guess[truth >= 0].tolist(), strict=True))
    count = len(names)
    side = min(count, _MOST_PIXELS)
    counts = np.zeros((side, side), int)
    for (row, column), n in pairs.items():
        counts[row * side // count, column * side // count] += n
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    if count > _MOST_CLASSES:
        axes = charts.new_axes()
        extent = 0.5, count + 0.5, count + 0.5, 0.5
        image = axes.imshow(shares, "Blues", vmin=0, vmax=1, extent=extent, interpolation="nearest")
        axes.figure.colorbar(image, label="share of the true class")
        axes.locator_params(integer=True, nbins=5)
        axes.grid(False)
        wrong = [(a, b, n) for (a, b), n in pairs.most_common() if a != b][:_MOST_MISTAKES]
        note = "; ".join(f"{names[a]} taken for {names[b]} ({n:,})" for a, b, n in wrong)
        return charts.as_html(axes, caption, note and f"The commonest mistakes: {note}.")
    is_short = all(len(str(name)) <= 30 // count for name in names)
    labels = [escape(str(name if is_short else n)) for n, name in enumerate(names, 1)]
    rows = ["<tr><th></th>" + "".join(f"<th>{label}</th>" for label in labels)]
    for label, line, shades in zip(labels, counts, shares, strict=True):
        cells = (
            f'<td style="background:rgb(37 99 235/{shade / 2:.2f})">{n}</td>'
            for n, shade in zip(line, shades, strict=True)
        )
        rows.append(f"<tr><th>{label}</th>{''.join(cells)}")
    key = "" if is_short else "; ".join(f"{n}: {name}" for n, name in enumerate(names, 1))
    return (
        f'<figure class="grid"><figcaption>{caption}</figcaption>'
        f'<table>{"</tr>".join(rows)}</tr></table><p class="lead">{escape(key)}</p></figure>'
    )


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
    predictor: Predictor, arrays: Arrays, places: dict[str, tuple[str, Any]], is_classes: bool
) -> tuple[str, str]:
    """What shuffling each column costs, and a warning if one column is all it takes."""
    y = arrays["y"]
    order = np.random.default_rng(0).permutation(len(y))

    def errors(shuffled: list[str]) -> tuple[float, float]:
        """The loss, and the errors as a share of a constant guess's."""
        changed = {name: array.copy() for name, array in arrays.items()}
        for array, part in map(places.__getitem__, shuffled):
            changed[array][:, part] = arrays[array][:, part][order]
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
