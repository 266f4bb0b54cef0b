"""`--format transformers` and `--format peft`."""

import json
import shutil
from collections import Counter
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
from trainer.core.engine.parameters.names import Parameter, select
from trainer.core.engine.protocols.data import DecodesLabels, HasProcessor
from trainer.core.engine.protocols.model import (
    Adaptable,
    Arguments,
    HostWeights,
    Pretrained,
)
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.kits.language.models.llama_format import keeping_its_tokenizer
from trainer.core.kits.pytorch import heads, sentences, subwords, transformers_library
from trainer.core.kits.pytorch.transformers import Transformers
from trainer.core.kits.pytorch.transformers_weights import labelled

BASE = "base"  # The subfolder for the model that an adapter fits, where no published one does.
BASE_CONFIG = "base_config.json"


def write_transformers(
    run: StoredRun, recipe: Recipe, model: Any, arrays: HostWeights, out: Path
) -> tuple[int, str]:
    """Returns the number of the model's arrays, and the dtype in which it will compute."""
    arguments = _arguments(run, recipe)
    is_merged_into_nf4 = run.metadata.is_quantized and any(map(lora.is_adapter, arrays))
    metadata = {nf4.MERGED: "true"} if is_merged_into_nf4 else {}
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
    write_safetensors(out / "model.safetensors", theirs, format="pt", **metadata)
    _write_preprocessing(run, arguments, arrays, out)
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
            "--format peft: this is for a run with [lora] on gpt, llama or transformers."
        )
    arguments = _arguments(run, recipe)
    frozen = {name: array for name, array in arrays.items() if not lora.is_adapter(name)}
    saved = _trained_layers(recipe, model, arguments, frozen)
    whole = {n: a for n, a in frozen.items() if n.startswith(tuple(f"{each}/" for each in saved))}
    base = recipe.model.arguments
    if not _is_pretrained(recipe, model, frozen, whole, quantized_parameters(run)):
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
    names, is_transposed = model.transformers_layers(arguments)
    adapted = {ours: theirs for ours, theirs in names.items() if f"{ours}/{lora.A}" in arrays}
    tensors = {
        f"base_model.model.{theirs}.lora_{letter}.weight": arrays[f"{ours}/{part}"].T
        for ours, theirs in adapted.items()
        for letter, part in (("A", lora.A), ("B", lora.B))
    }
    tensors |= {f"base_model.model.{name.replace('/', '.')}": a for name, a in whole.items()}
    write_safetensors(out / "adapter_model.safetensors", tensors, format="pt")
    _write_preprocessing(run, arguments, frozen, out)
    if "labels" in arguments:
        files.write_text(out / BASE_CONFIG, labelled(arguments).to_json_string())
        notices.say(f"Load its base with the config in {BASE_CONFIG}, which has the labels.")
    rank = arrays[f"{next(iter(adapted))}/{lora.A}"].shape[1]  # A blend may have doubled it.
    config = {
        "peft_type": "LORA",
        "task_type": heads.TASKS.get(arguments["head"], (None, None))[1],
        "modules_to_save": [name.replace("/", ".") for name in saved] or None,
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


def _trained_layers(
    recipe: Recipe, model: Any, arguments: Arguments, frozen: HostWeights
) -> list[str]:
    """Those that PEFT is to store whole: a head, or a layer of the backbone."""
    if not (patterns := recipe.lora and recipe.lora.train):
        return []
    every = [Parameter((name,), (), np.dtype("f")) for name in frozen]
    trained = select(every, patterns, "lora.train")
    backbone = Counter(name.partition("/")[0] for name in frozen).most_common(1)[0][0]
    tops = {name.partition("/")[0] for name in trained} - {backbone}
    inner = {name.rpartition("/")[0] for name in trained if name.startswith(f"{backbone}/")}
    if model is not Transformers or "scale" in arguments or "labels" not in arguments:
        raise InputError(
            f"--format peft: lora.train = {listing(patterns)} also changed weights outside the "
            "adapters, which only a classifier can keep. Use --format transformers."
        )
    return sorted(tops | inner)


def quantized_parameters(run: StoredRun) -> list[Parameter]:
    parameters = TrainedModel(run, 0).network.parameters if run.metadata.is_quantized else []
    return [p for p in parameters if p.packed_axis is not None]


def _is_pretrained(
    recipe: Recipe,
    model: Any,
    arrays: HostWeights,
    trained: HostWeights,
    quantized: list[Parameter],
) -> bool:
    """Whether the pretrained weights can be read, and are these but for the `trained` ones."""
    if not (recipe.model.arguments.get("pretrained") and isinstance(model, Pretrained)):
        return False
    try:
        base = model.pretrained_weights(recipe.model.arguments) or {}
    except InputError:
        return False
    axes = {p.name: p.packed_axis for p in quantized}
    if model is Transformers:  # It keeps a tied weight under any one of its names.
        arrays = {name: array for name, array in arrays.items() if name in base}
        base = {name: base[name] for name in arrays}
    return base.keys() == arrays.keys() and all(
        np.array_equal(nf4.rounded(np.asarray(base[name], array.dtype), axes.get(name)), array)
        for name, array in arrays.items()
        if name not in trained
    )


def _is_float(array: np.ndarray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _dtype_of(arrays: HostWeights) -> str:
    is_short = all(a.dtype == jnp.bfloat16 for a in arrays.values() if _is_float(a))
    return "bfloat16" if is_short else "float32"


def _processor_files(run: StoredRun, arguments: Arguments) -> Mapping[str, str]:
    normalization = {key: arguments.get(key) for key in ("mean", "std")}
    if isinstance(kind := data_kind(run), HasProcessor):
        content = kind.transformers_files(run.data_schema, normalization)
        if arguments["head"] == heads.TEXTS and "tokenizer.json" in content:
            settings = labelled(arguments)
            if heads.usual_head(settings) == heads.CAUSAL:
                return subwords.padding_with(content, settings.pad_token_id)
        return content
    if head_of(run) != heads.IMAGES or "x" not in run.data_schema.spec.example:
        return {}
    settings = {  # For images that the run got as arrays.
        "image_processor_type": "ViTImageProcessor",
        "do_resize": False,
        "do_rescale": run.data_schema.spec.example["x"].dtype == np.uint8,
        "image_mean": normalization["mean"] or 0.0,
        "image_std": normalization["std"] or 1.0,
    }
    return {"preprocessor_config.json": json.dumps(settings, indent=1) + "\n"}


def _write_preprocessing(
    run: StoredRun, arguments: Arguments, weights: HostWeights, out: Path
) -> None:
    codec = text_codec(run)
    for name, text in {
        **(codec.files() if codec else {}),
        **_processor_files(run, arguments),
    }.items():
        files.write_text(out / name, text)
    if layers := transformers_library.sentence_files(arguments):
        context = run.recipe.as_dict()["data"].get("context")
        prompt = run.data_schema.encoder.get("prompt", "")
        for name, content in sentences.exported(layers, weights, context, prompt).items():
            (out / name).parent.mkdir(exist_ok=True)
            (files.write_json if name.endswith(".json") else write_safetensors)(out / name, content)


def head_of(run: StoredRun) -> str:
    arguments = run.recipe.model.arguments
    return heads.head_of(arguments if "architecture" in arguments else {}, run.data_schema.spec)


def _arguments(run: StoredRun, recipe: Recipe) -> dict[str, Any]:
    return {**recipe.model.arguments, "head": head_of(run), **_labels(run)}


def _labels(run: StoredRun) -> dict[str, Any]:
    """What a classifier's or a regressor's outputs mean."""
    if tags := run.data_schema.spec.tags:
        return {"labels": list(tags)}
    if head_of(run) == heads.CAUSAL or "y" not in run.data_schema.spec.example:
        labels = run.data_schema.spec.example.get("labels")
        is_classifier = head_of(run).endswith("Classification")
        return {
            "has_float_labels": is_classifier and labels is not None and labels.dtype.kind == "f"
        }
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
