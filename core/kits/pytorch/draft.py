"""`init` for a folder of images or a table of text: a recipe that fine-tunes an encoder."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import reduce
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trainer.config.errors import InputError, RecipeError
from trainer.config.overrides import apply_overrides
from trainer.config.recipe import in_recipe
from trainer.config.validation import validate
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly.assemble import assemble
from trainer.core.engine.assembly.drafts import check_new, write_draft
from trainer.core.engine.assembly.resolve import resolve
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.host import hub, notices
from trainer.core.engine.parameters.calling import forward
from trainer.core.engine.protocols.model import WrapsTorch
from trainer.core.engine.protocols.spec import batch_of
from trainer.core.kits.pytorch import record_files
from trainer.core.kits.pytorch import transformers_library as library
from trainer.core.kits.pytorch.record_files import EMBEDDINGS, SEQ2SEQ, TAGGING
from trainer.core.kits.vision import decoding as images
from trainer.core.kits.vision.images import splits_in

PICTURES_MODEL = "facebook/dinov2-small"
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_MODELS = {
    TAGGING: "distilbert/distilbert-base-uncased",
    SEQ2SEQ: "google-t5/t5-small",
    EMBEDDINGS: TEXT_MODEL,
}
_RATES = {TAGGING: 5e-5, SEQ2SEQ: 3e-4, EMBEDDINGS: 2e-5}
_BATCH = 32
_EPOCHS = 3
_FEWEST_STEPS = 150
_FEW = 1000
_MOST_HELD = 2000
_CPU_OPERATIONS = 3e13  # Some five minutes on two cores.
_SMALL_SIDE = 64


def wants_encoder(overrides: Mapping[str, Any], by_default: bool) -> bool:
    if "model.kind" in overrides:
        return isinstance(components.find("model", str(overrides["model.kind"])), WrapsTorch)
    return by_default or "model.pretrained" in overrides


def draft_images(folder: str, out: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    check_new(out)
    train, tests = splits_in(Path(folder))
    data = {"kind": "images", "path": str(train)}
    if tests:  # A validation set comes after a test set, which is better left for the end.
        data["eval_path"] = str(tests[-1])
    raw: dict[str, Any] = {"run": {}, "data": data, "task": {"kind": "classification"}}
    raw["model"] = {"kind": "transformers", "pretrained": PICTURES_MODEL}
    raw["augment"] = [{"kind": "resized_crop", "smallest": 0.7}]
    if not wants_encoder(overrides, by_default=bool(find_spec("torchax"))):
        notices.say(
            "This trains from scratch. With trainer[torch], init drafts a pretrained model."
        )
        raw["model"] = {"kind": "resnet"}
    return _draft(raw, out, overrides, has_images=True)


def draft_text(
    data: Mapping[str, Any], task: str, out: Path, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    raw = {"run": {}, "data": {"kind": "table", **data}, "task": {"kind": task}}
    raw["model"] = {"kind": "transformers", "pretrained": TEXT_MODEL}
    return _draft(raw, out, overrides, has_images=False)


def draft_records(
    path: str, label: str | None, out: Path, overrides: Mapping[str, Any]
) -> dict[str, Any] | None:
    """None unless it is for one of the three jobs. A causal model takes prompts as a chat."""
    raw: dict[str, Any] = {"run": {}, "data": {"kind": "records", "path": path}}
    raw["data"] |= {"label": label} if label else {}
    given = apply_overrides(raw, overrides)
    job = record_files.job_of(given["data"])
    if job is None or not wants_encoder(overrides, by_default=job != SEQ2SEQ):
        return None
    raw["model"] = {"kind": "transformers", "pretrained": _MODELS[job]}
    if job == SEQ2SEQ and not _has_encoder_and_decoder(_changed(raw, overrides)):
        return None
    check_new(out)
    raw["task"] = {"kind": "model_loss"}
    chosen: dict[str, Any] = {"run.steps": 1, "run.batch_size": _BATCH if job == EMBEDDINGS else 16}
    trial = _trial(raw, chosen, overrides)
    rows = len(trial.data.train or ())
    steps = overrides.get("run.steps", math.ceil(_EPOCHS * rows / trial.recipe.run.batch_size))
    chosen |= _optimizing(trial, steps, _RATES[job]) | {"model.head": trial.model.arguments["head"]}
    if trial.data.heldout and job != SEQ2SEQ:
        chosen["eval.metric"] = "f1" if job == TAGGING else "mrr"
    write_draft(_changed(raw, chosen, overrides), _comments(trial, steps), out)
    rows += len(trial.data.heldout or ())
    return {"out": out, "task": job, "rows": rows, "columns": {}, "dropped": {}}


def _has_encoder_and_decoder(raw: dict[str, Any]) -> bool:
    with in_recipe(Path("init")):
        source = str(hub.source_of(validate(raw).model.arguments))
        path = hub.fetch(source, "config.json", "model.pretrained")
        return bool(hub.read_settings(path, "model.pretrained").get("is_encoder_decoder"))


def _changed(raw: dict[str, Any], *changes: Mapping[str, Any]) -> dict[str, Any]:
    paths = {f"data.{key}": raw["data"][key] for key in raw["data"] if key.endswith("path")}
    return reduce(apply_overrides, [paths, *changes], raw)


def _trial(raw: dict[str, Any], *changes: Mapping[str, Any]) -> Run:
    with in_recipe(Path("init")):
        return assemble(resolve(validate(_changed(raw, {"optimizer.kind": "adamw"}, *changes))))


def _comments(trial: Run, steps: int) -> dict[str, str]:
    epochs = steps * trial.recipe.run.batch_size / len(trial.data.train or ())
    return {"run": f"Drafted by `trainer init`, for {epochs:.1f} epochs."}


def _optimizing(trial: Run, steps: int, rate: float) -> dict[str, Any]:
    chosen = {
        "run.steps": steps,
        "optimizer.kind": "adamw",
        "optimizer.learning_rate": rate,
        "optimizer.weight_decay": 0.01,
        "optimizer.clip_norm": 1.0,
        "optimizer.schedule": {"kind": "cosine", "warmup_steps": steps // 10},
        "eval.every": math.ceil(steps / 2),
        "log.every": max(steps // 20, 1),
    }
    if trial.layout.hardware.has_bfloat16:
        chosen["run.precision"] = "bfloat16"
    if module := getattr(trial.network.adapter, "module", None):
        chosen["optimizer.mask"] = library.decayed(module)
    return chosen


def _draft(
    raw: dict[str, Any], out: Path, overrides: Mapping[str, Any], has_images: bool
) -> dict[str, Any]:
    chosen: dict[str, Any] = {"run.steps": 1, "run.batch_size": _BATCH}
    trial = _trial(raw, chosen, overrides)
    is_cpu = trial.layout.hardware.platform == "cpu"
    is_pretrained = isinstance(trial.model.factory, WrapsTorch)
    shorter = _shorter(trial, is_cpu) if is_pretrained else {}
    try:
        with notices.hushed():
            smaller = _trial(raw, chosen | shorter, overrides) if shorter else trial
        operations = _operations(smaller)
        chosen |= shorter
    except RecipeError:  # Some models take one size alone.
        with in_recipe(Path("init")):
            operations = _operations(trial)
    rows = len(trial.data.train or ())
    affordable = _CPU_OPERATIONS / operations if is_cpu else math.inf
    # A text encoder's frozen features are poor, so it is better trained on part of the data.
    is_frozen = has_images and (rows < _FEW or affordable / 3 < _FEWEST_STEPS * _BATCH)
    is_frozen = is_pretrained and bool(overrides.get("params.freeze", is_frozen))
    examples = min(_EPOCHS * rows, affordable / (1 if is_frozen else 3))
    fewest = _FEWEST_STEPS if is_pretrained else 10 * _FEWEST_STEPS
    steps = max(math.ceil(examples / trial.recipe.run.batch_size), fewest)
    steps = overrides.get("run.steps", steps)
    chosen |= _optimizing(trial, steps, 5e-5 if is_pretrained else 3e-3)
    held = len(trial.data.heldout or ())
    if "eval_path" not in raw["data"] and held > _MOST_HELD:
        chosen["data.holdout"] = round(_MOST_HELD / (rows + held), 4)
    comments = _comments(trial, steps)
    if is_pretrained:
        backbone = _backbone(trial)
        chosen["optimizer.groups"] = [{"match": f"^(?!{backbone}/)", "learning_rate": 3e-3}]
        chosen |= {"params.freeze": [f"^{backbone}/"]} if is_frozen else {}
        comments["optimizer.groups"] = "The new head learns faster than the pretrained backbone."
        comments["params"] = "Only the head is trained. Remove this to train the backbone too."
        comments["model"] = (
            "" if is_frozen else f'To freeze its backbone: params.freeze = ["^{backbone}/"]'
        )
        _offer(is_frozen, is_cpu or rows < _FEW, backbone)
    write_draft(_changed(raw, chosen, overrides), comments, out)
    texts = trial.recipe.as_dict()["data"].get("text")
    columns = {"text": texts} if texts else {}
    task = trial.recipe.task.kind
    return {"out": out, "task": task, "rows": rows + held, "columns": columns, "dropped": {}}


def _backbone(trial: Run) -> str:
    """The outermost layer that has the most parameters."""
    layers = Counter(p.name.partition("/")[0] for p in trial.network.parameters)
    return layers.most_common(1)[0][0]


def _offer(is_frozen: bool, is_worth_it: bool, backbone: str) -> None:
    if is_frozen:
        notices.say(
            "The backbone is frozen, which is three times as quick and suits few examples. To "
            "train it too, remove [params] from the recipe."
        )
    elif is_worth_it:
        notices.say(
            "A frozen backbone would be three times as quick, and overfit less. For that, run with "
            f"--set 'params.freeze=[\"^{backbone}/\"]'."
        )


def _shorter(trial: Run, is_cpu: bool) -> dict[str, Any]:
    """Settings that spare the model work which the data does not call for."""
    train = trial.data.train
    if train is None or trial.recipe.data is None:
        raise InputError("There is no data to train on.")
    some = np.linspace(0, len(train) - 1, min(len(train), _MOST_HELD)).astype(int)
    if "words" in trial.data.schema.spec.example:
        lengths = (train[some]["words"][:, 0] >= 0).sum(axis=1)
        return {"data.context": 8 * math.ceil(np.quantile(lengths, 0.95 if is_cpu else 0.99) / 8)}
    folder = Path(trial.recipe.data.arguments["path"])
    names = images.find_images(folder)[0]
    side = max(max(images.look_at(folder / name).size) for name in names[:: len(names) // 50 + 1])
    if not is_cpu or side > _SMALL_SIDE:
        return {}
    return {"data.size": [56 * math.ceil(side / 32)] * 2, "data.crop": 1.0}


def _operations(trial: Run) -> float:
    """Those of a forward pass over one example."""

    def apply(weights: Any, batch: Any) -> jax.Array:
        return forward(trial.network.bind(weights, jax.random.key(0), batched=True), batch)

    weights = {p.name: jax.ShapeDtypeStruct(p.shape, p.dtype) for p in trial.network.parameters}
    lowered = jax.jit(apply).lower(weights, batch_of(trial.data.schema.spec, _BATCH))
    return (lowered.cost_analysis() or {}).get("flops", _BATCH) / _BATCH
