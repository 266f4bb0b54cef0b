"""`--format transformers` and `--format peft`."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.errors import InputError, listing
from trainer.config.schema import Recipe
from trainer.core.host import files, notices
from trainer.core.host.tensors import write_safetensors
from trainer.core.inference.trained import data_kind, text_codec
from trainer.core.models.llama_format import keeping_its_tokenizer
from trainer.core.parameters import lora
from trainer.core.protocols.data import DecodesLabels, HasProcessor
from trainer.core.protocols.model import Adaptable, Exportable, HostWeights, Pretrained
from trainer.core.protocols.text import TextCodec
from trainer.core.storage.stored import StoredRun


def write_transformers(
    run: StoredRun, recipe: Recipe, model: Any, arrays: HostWeights, out: Path
) -> int:
    if not isinstance(model, Exportable):
        raise InputError(
            "--format transformers: this is for gpt, llama, transformers and other models with "
            f"to_transformers, and the model is {recipe.model.kind}. Try --format onnx."
        )
    arguments = {**recipe.model.arguments, **_labels(run)}
    arrays = lora.merged(arrays, run.lora_scale)
    codec = text_codec(run)
    if codec:
        arguments.setdefault("context", codec.context)
    config, theirs = model.to_transformers(
        arguments, arrays, codec.tokenizer.end_token if codec else None
    )
    if len({array.dtype for array in theirs.values()}) > 1:  # transformers would choose one.
        theirs = {name: array.astype(np.float32) for name, array in theirs.items()}
    texts = codec.files() if codec else {}
    if codec and codec.end_tokens[1:]:
        config["eos_token_id"] = codec.end_tokens
    if (
        begin := json.loads(texts.get("generation_config.json", "{}")).get("bos_token_id")
    ) is not None:
        config["bos_token_id"] = begin
    config, theirs = keeping_its_tokenizer(config, theirs, texts.get("tokenizer.json"))
    write_safetensors(out / "model.safetensors", theirs, format="pt")
    _write_tokenizer(codec, out)
    if isinstance(kind := data_kind(run), HasProcessor):
        normalization = {key: arguments.get(key) for key in ("mean", "std")}
        for name, content in kind.transformers_files(run.data_schema, normalization).items():
            files.write_text(out / name, content)
    files.write_json(out / "config.json", config)
    return len(arrays)


def write_peft(run: StoredRun, recipe: Recipe, model: Any, arrays: HostWeights, out: Path) -> int:
    if not (recipe.lora and isinstance(model, Adaptable)):
        raise InputError(
            "--format peft: this is for a run with [lora] on gpt, llama or their like."
        )
    if recipe.lora.train:
        raise InputError(
            f"--format peft: lora.train = {listing(recipe.lora.train)} also changed weights "
            "outside the adapters. Use --format transformers, which has them all."
        )
    base = recipe.model.arguments if _has_its_base(recipe, model, arrays) else {}
    if not base:
        notices.warn(
            "This adapter fits the run's own other weights, which are not those of any "
            "`pretrained`, so it names no base. --format transformers writes the whole model."
        )
    names, is_transposed = model.transformers_layers(recipe.model.arguments)
    adapted = {ours: theirs for ours, theirs in names.items() if f"{ours}/{lora.A}" in arrays}
    tensors = {
        f"base_model.model.{theirs}.lora_{letter}.weight": arrays[f"{ours}/{part}"].T
        for ours, theirs in adapted.items()
        for letter, part in (("A", lora.A), ("B", lora.B))
    }
    write_safetensors(out / "adapter_model.safetensors", tensors, format="pt")
    _write_tokenizer(text_codec(run), out)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.get("pretrained"),
        "revision": base.get("revision"),
        "r": recipe.lora.rank,
        "lora_alpha": lora.scale_of(recipe.lora) * recipe.lora.rank,
        "target_modules": sorted(adapted.values()),
        "fan_in_fan_out": is_transposed,
        "inference_mode": True,
    }
    files.write_json(out / "adapter_config.json", config)
    return len(tensors)


def _has_its_base(recipe: Recipe, model: Any, arrays: HostWeights) -> bool:
    """Whether all the weights but the adapters are still the pretrained ones."""
    if not (recipe.model.arguments.get("pretrained") and isinstance(model, Pretrained)):
        return False
    try:
        base = model.pretrained_weights(recipe.model.arguments) or {}
    except InputError as error:
        notices.warn(f"The base model could not be compared with the run's: {error}")
        return not recipe.warm_start
    return all(
        name in arrays and np.array_equal(np.asarray(tensor, arrays[name].dtype), arrays[name])
        for name, tensor in base.items()
    )


def _write_tokenizer(codec: TextCodec | None, out: Path) -> None:
    for name, content in (codec.files() if codec else {}).items():
        files.write_text(out / name, content)


def pipeline_of(run: StoredRun) -> str:
    example = run.data_schema.spec.example
    if "words" in example:
        return "text-classification"
    x = example.get("x")
    is_pictures = x is not None and "y" in example and x.ndim > 1 and example["y"].shape != x.shape
    return "image-classification" if is_pictures else "text-generation"


def _labels(run: StoredRun) -> dict[str, Any]:
    """What a classifier's or a regressor's outputs mean."""
    if pipeline_of(run) == "text-generation":
        return {}
    schema = run.data_schema
    spec = schema.spec
    kind = data_kind(run)

    def decode(y: np.ndarray) -> list[Any]:
        return (kind.decode(y, schema) if isinstance(kind, DecodesLabels) else y).tolist()

    names = [str(number) for number in range(spec.outputs or 1)]
    if spec.example["y"].dtype.kind == "f" and not spec.label_form:
        center, one = decode(np.array([0.0, 1.0]))
        names = names if names[1:] else [run.recipe.as_dict()["data"].get("label", "value")]
        return {
            "labels": names,
            "problem_type": "regression",
            "center": center,
            "scale": one - center,
        }
    problem = "multi_label" if spec.label_form == "flags" else "single_label"
    names = [str(name) for name in decode(np.arange(len(names)))]
    return {"labels": names, "problem_type": f"{problem}_classification"}
