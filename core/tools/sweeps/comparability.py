"""Which scores compare: those that mean the same, on the same examples.

Every key of a recipe counts unless it is listed here, so a new key makes runs incomparable until
it is known not to. A listed key stands for all the keys under it too.
"""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.config.overrides import flatten
from trainer.config.schema import Recipe
from trainer.core.engine.assembly import components, plugins
from trainer.core.engine.assembly.arguments import parameters_of
from trainer.core.engine.assembly.settings import settings_of
from trainer.core.engine.host import files
from trainer.core.engine.protocols.data import DataSchema


def _in(table: str, names: str) -> list[str]:
    return [f"{table}.{name}" for name in names.split()]


# These decide which weights are scored, and not how.
_TRAINING = [
    *("model", "lora", "optimizer", "params", "warm_start", "checkpoint", "log", "devices"),
    *_in("run", "steps epochs tokens batch_size microbatches seed precision"),
    *_in("run", "per_microbatch on_nonfinite on_spike skip_steps max_time"),
    *_in("eval", "every weights metric mode patience batch_size also"),
    *_in("targets", "kind decay every warmup final_decay width snapshot_every include exclude"),
    *_in("data", "shuffle workers assume_unseen"),
]
_CHOICE = "the examples that are held out"
_SPLIT = _in("data", "holdout split split_seed group skip_last validation")
_HELD_OUT = _in("data", "holdout validation eval_path eval_source eval_examples")
# What the model is shown of an example. That is a setting like any other, if it has one label.
_INPUTS = _in("data", "categorical hashed drop scaling text tokenizer context")
_INPUTS += _in("data", "size channels crop stretch resample processor")
# For each held-out metric of a built-in task, the task's keys that it does not depend on.
_REPLAY = "envs steps_per_update buffer_size warmup epsilon_start epsilon_end epsilon_steps"
_UNREAD = {
    "classification": dict.fromkeys(
        ("loss", "accuracy", "auc", "f1"), "label_smoothing class_weights"
    ),
    "regression": dict.fromkeys(("loss", "rmse", "mae", "r2"), ""),
    "language": dict.fromkeys(("loss", "perplexity"), "z_loss"),
    "dpo": {"loss": "", "margin": "", "accuracy": "beta"},
    "grpo": dict.fromkeys(
        ("loss", "reward", "length"), "generations temperature updates clip beta reference"
    ),
    "dqn": {"loss": _REPLAY, "return": f"{_REPLAY} target discount double"},
}


def meaning_of(
    metric: str,
    recipe: Recipe,
    data: DataSchema,
    sets: Mapping[str, str],
    held_out: str | None = None,
) -> dict[str, Any]:
    """All that decides what this key of the history measures, and on which examples.

    `sets` and `held_out` are the run's hashes of its [[eval.sets]] and of its held-out examples.
    """
    keys = _given(recipe)
    content, ignored = _examples(metric, recipe, data, sets)
    ignored += [*_TRAINING, *_ignored_by_task(metric, recipe, keys)]
    found: dict[str, Any] = {
        f"the data's {name.removeprefix('data.')}": value for name, value in content.items()
    }
    if metric.startswith("eval/") and "data.holdout" not in ignored:
        found[_CHOICE] = held_out
    if _is_plugin(recipe) and metric.endswith("/loss"):  # It may compare a batch's examples.
        found["eval.batch_size"] = settings_of(recipe, 0).eval_batch_size
        found["the label's scale"] = data.spec.label_scale
    elif "y" in data.spec.example and data.spec.example["y"].shape == ():
        ignored += _INPUTS
    if "data.tokenizer" in keys and "alphabet" not in data.encoder:  # By content, not by name.
        encoder = data.encoder.items()
        keys["data.tokenizer"] = {k: v for k, v in encoder if k not in ("ends", "generation")}
    return found | {k: v for k, v in keys.items() if not is_under(_general(k, v), ignored)}


def differences(meanings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys in which these are not all alike."""
    keys = dict.fromkeys(key for each in meanings for key in each)
    if len({each.get(_CHOICE) for each in meanings} - {None}) < 2:  # Not every run records it.
        keys.pop(_CHOICE, None)
    return [key for key in keys if any(e.get(key) != meanings[0].get(key) for e in meanings)]


def is_under(key: str, tables: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{table}.") for table in tables)


def keys_of(recipe: Recipe) -> dict[str, Any]:
    """The recipe's dotted keys. A plug-in is named by its code, wherever its file lies."""
    keys = flatten(recipe.as_dict())
    for key, kind in plugins.plugin_files(recipe).items():
        file, _, name = kind.rpartition(":")
        keys.pop(key.rpartition(".")[0], None)  # The list that it is an item of, if any.
        keys[key] = f"{Path(file).name}:{name}"
        with suppress(OSError, SyntaxError):  # Such a run is reported as damaged.
            keys[key] += f" ({_hash_code(plugins.local_copy(file), name)})"
    return keys


def _hash_code(file: Path, name: str) -> str:
    """It leaves out the file's other functions and classes, unless this one uses them."""
    body = ast.parse(file.read_bytes()).body
    others = {n.name: n for n in body if isinstance(n, ast.FunctionDef | ast.ClassDef)}
    others.pop(name.partition(".")[0], None)
    used = [node for node in body if node not in others.values()]
    for node in used:
        names = dict.fromkeys(each.id for each in ast.walk(node) if isinstance(each, ast.Name))
        used += [others.pop(each) for each in names if each in others]
    neighbours = map(files.sha256, plugins.with_neighbours(file)[1:])
    return files.sha256_text(str([*map(ast.dump, used), *neighbours]))[:6]


def _given(recipe: Recipe) -> dict[str, Any]:
    """Its keys, with each schedule under the key that it moves, and without built-in defaults."""
    keys = keys_of(recipe)
    for index, curve in enumerate(recipe.schedules or ()):
        keys = {k.replace(f"schedules.{index}.", f"{curve.key}."): v for k, v in keys.items()}
    for table in ("data", "task"):
        if (kind := keys.get(f"{table}.kind")) in components.BUILT_IN[table]:
            for name, parameter in parameters_of(components.find(table, kind)).items():
                if (keys.get(f"{table}.{name}") or None) == (parameter.default or None):
                    keys.pop(f"{table}.{name}", None)
    return keys


def _general(key: str, value: Any) -> str:
    """The key as the lists name it: without the name of a target, or of a mixture's source."""
    is_column = key.endswith(".weight") and isinstance(value, str)
    if re.match(r"data\.sources\.[\w-]+\.weight\b", key) and not is_column:
        return "data.balance"  # A source's share of the batches.
    key = re.sub(r"^data\.sources\.[\w-]+", "data", key)
    return re.sub(r"^targets\.[\w-]+", "targets", key)


def _examples(
    metric: str, recipe: Recipe, data: DataSchema, sets: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """The fingerprints of what was scored, and the keys that tell no more about that."""
    ignored = _in("data", "path source.path eval_source.path")
    if any(name.endswith("data.eval_path") for name in data.fingerprint):
        ignored.append("data.eval_path")
    content = dict(data.fingerprint)
    table = recipe.as_dict().get("data", {})
    is_apart = ("eval_path" in table or "eval_source" in table) and "validation" not in table
    if is_apart and metric.startswith("eval/"):
        content = {k: v for k, v in content.items() if k.startswith(("data.eval_", "held-out"))}
        ignored += _SPLIT
        if "eval_source" in table:
            ignored.append("data.source")
    for index, each in enumerate(recipe.eval.sets or ()):
        if each.name in metric.split("/")[1:-1]:
            content = {f"set {each.name}": sets.get(each.name, each.path)}
            ignored += [*_SPLIT, *_HELD_OUT, *_in(f"eval.sets.{index}", "name path")]
        else:
            ignored.append(f"eval.sets.{index}")
    return content, ignored


def _ignored_by_task(metric: str, recipe: Recipe, keys: Mapping[str, Any]) -> Iterator[str]:
    """A loss is whatever its function makes of its arguments. Other metrics mean what they say."""
    side, *parts, name = metric.split("/")
    unread = _UNREAD.get(str(recipe.task.kind), {})
    if side == "eval":
        yield from ("augment", "data.balance")
        yield from _in("task", unread.get(name, unread.get("loss", "")))
    if name != "loss":
        yield "task.kind"
    if name != "loss" and _is_plugin(recipe):
        yield from ("losses", "targets")
        yield from (key for key in keys if key.startswith("task.") and key != "task.env")
    for index, loss in enumerate(recipe.losses or ()):
        if loss.name in parts:
            yield from _in(f"losses.{index}", "train every")
        else:
            yield from (f"losses.{index}", f"losses.{loss.name}")
    # A hook cannot take the name of a metric that the task gives.
    is_scored = not recipe.data or any(keys[k] and is_under(k, _HELD_OUT) for k in keys)
    is_tasks = side == "train" or (is_scored and name in ("loss", *unread))
    for index, hook in enumerate(recipe.eval.hooks or ()):
        if is_tasks or hook.kind in components.BUILT_IN["hook"]:
            yield f"eval.hooks.{index}"


def _is_plugin(recipe: Recipe) -> bool:
    return bool(recipe.losses) or recipe.task.kind not in components.BUILT_IN["task"]
