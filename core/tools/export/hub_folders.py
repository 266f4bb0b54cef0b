"""`--format transformers` and `--format peft`."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from trainer.config.errors import InputError, listing
from trainer.config.schema import Recipe
from trainer.core.engine.host import files, notices
from trainer.core.engine.host.tensors import write_safetensors
from trainer.core.engine.inference.trained import TrainedModel, data_kind, text_codec
from trainer.core.engine.parameters import lora, nf4
from trainer.core.engine.parameters.names import Parameter
from trainer.core.engine.protocols.data import DecodesLabels, HasProcessor
from trainer.core.engine.protocols.model import (
    Adaptable,
    Arguments,
    HostWeights,
    Pretrained,
)
from trainer.core.engine.protocols.text import TextCodec
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.kits.language.models.llama_format import keeping_its_tokenizer
from trainer.core.kits.pytorch import transformers_library

BASE = "base"  # The subfolder for the model that an adapter fits, where no published one does.


def write_transformers(
    run: StoredRun, recipe: Recipe, model: Any, arrays: HostWeights, out: Path
) -> tuple[int, str]:
    """Returns the number of the model's arrays, and the dtype in which it will compute."""
    arguments = {**recipe.model.arguments, **_labels(run)}
    arrays = lora.merged(arrays, run.lora_scale)
    codec = text_codec(run)
    if codec:
        arguments.setdefault("context", codec.context)
    config, theirs = model.to_transformers(
        arguments, arrays, codec.tokenizer.end_token if codec else None
    )
    dtype = _dtype_of(theirs)  # transformers takes one for all.
    theirs = {n: a.astype(dtype, copy=False) if _is_float(a) else a for n, a in theirs.items()}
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
    for name, content in _processor_files(run, arguments).items():
        files.write_text(out / name, content)
    if "auto_map" in config and "architecture" in arguments:
        for name, file in transformers_library.code_files(arguments).items():
            shutil.copyfile(file, out / name)
    files.write_json(out / "config.json", config)
    return len(arrays), dtype


def write_peft(
    run: StoredRun, recipe: Recipe, model: Any, arrays: HostWeights, out: Path
) -> tuple[int, str]:
    if not (recipe.lora and isinstance(model, Adaptable)):
        raise InputError(
            "--format peft: this is for a run with [lora] on gpt, llama or their like."
        )
    if recipe.lora.train:
        raise InputError(
            f"--format peft: lora.train = {listing(recipe.lora.train)} also changed weights "
            "outside the adapters. Use --format transformers, which has them all."
        )
    frozen = {name: array for name, array in arrays.items() if not lora.is_adapter(name)}
    base = recipe.model.arguments
    if not _is_pretrained(recipe, model, frozen, quantized_parameters(run)):
        notices.say(
            f"This adapter names no base, as the run's other weights are not known to be those of "
            f"`pretrained`. They are in the subfolder {BASE}."
        )
        write_transformers(run, recipe, model, frozen, out / BASE)
        base = {}
    elif Path(base["pretrained"]).is_absolute():
        notices.say(f"This adapter names no base. Load it onto the model in {base['pretrained']}.")
        base = {}
    if run.metadata.is_quantized and not (out / BASE).exists():
        notices.say(
            'Load its base with BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").'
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
    rank = arrays[f"{next(iter(adapted))}/{lora.A}"].shape[1]  # A blend may have doubled it.
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.get("pretrained"),
        "revision": base.get("revision"),
        "r": rank,
        "lora_alpha": lora.scale_of(recipe.lora) * rank,
        "target_modules": sorted(adapted.values()),
        "fan_in_fan_out": is_transposed,
        "inference_mode": True,
    }
    files.write_json(out / "adapter_config.json", config)
    return len(tensors), _dtype_of(frozen)


def quantized_parameters(run: StoredRun) -> list[Parameter]:
    parameters = TrainedModel(run, 0).network.parameters if run.metadata.is_quantized else []
    return [p for p in parameters if p.packed_axis is not None]


def _is_pretrained(
    recipe: Recipe, model: Any, arrays: HostWeights, quantized: list[Parameter]
) -> bool:
    """Whether the pretrained weights can be read, and are these."""
    if not (recipe.model.arguments.get("pretrained") and isinstance(model, Pretrained)):
        return False
    try:
        base = model.pretrained_weights(recipe.model.arguments) or {}
    except InputError:
        return False
    axes = {p.name: p.packed_axis for p in quantized}
    return base.keys() == arrays.keys() and all(
        np.array_equal(nf4.rounded(np.asarray(base[name], array.dtype), axes.get(name)), array)
        for name, array in arrays.items()
    )


def _is_float(array: np.ndarray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _dtype_of(arrays: HostWeights) -> str:
    is_short = all(a.dtype == jnp.bfloat16 for a in arrays.values() if _is_float(a))
    return "bfloat16" if is_short else "float32"


def _processor_files(run: StoredRun, arguments: Arguments) -> Mapping[str, str]:
    normalization = {key: arguments.get(key) for key in ("mean", "std")}
    if isinstance(kind := data_kind(run), HasProcessor):
        return kind.transformers_files(run.data_schema, normalization)
    if pipeline_of(run) != "image-classification":
        return {}
    settings = {  # For images that the run got as arrays.
        "image_processor_type": "ViTImageProcessor",
        "do_resize": False,
        "do_rescale": run.data_schema.spec.example["x"].dtype == np.uint8,
        "image_mean": normalization["mean"] or 0.0,
        "image_std": normalization["std"] or 1.0,
    }
    return {"preprocessor_config.json": json.dumps(settings, indent=1) + "\n"}


def _write_tokenizer(codec: TextCodec | None, out: Path) -> None:
    for name, content in (codec.files() if codec else {}).items():
        files.write_text(out / name, content)


def pipeline_of(run: StoredRun) -> str:
    example = run.data_schema.spec.example
    if "words" in example:
        return "text-classification"
    x = example.get("x")
    is_images = x is not None and "y" in example and x.ndim > 1 and example["y"].shape != x.shape
    return "image-classification" if is_images else "text-generation"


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
    is_multilabel = run.recipe.task.arguments.get("multilabel", spec.label_form == "flags")
    problem = "multi_label" if is_multilabel else "single_label"
    names = [str(name) for name in decode(np.arange(len(names)))]
    return {"labels": names, "problem_type": f"{problem}_classification"}
