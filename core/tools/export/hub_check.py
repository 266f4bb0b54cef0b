"""A written folder, loaded by `transformers` and PEFT as its users will, against the run."""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.special

from trainer.config.errors import InputError, RunError, TrainerError
from trainer.core.engine.host import files, notices
from trainer.core.engine.inference.predictor import Predictor
from trainer.core.engine.inference.trained import TrainedModel, check_weights, data_kind, text_codec
from trainer.core.engine.parameters import nf4
from trainer.core.engine.parameters.calling import forward
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.protocols.data import Arrays, ReadsInputs
from trainer.core.engine.protocols.model import HostWeights
from trainer.core.engine.protocols.spec import Batch
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.kits.pytorch import heads, subwords
from trainer.core.kits.pytorch import transformers_library as library
from trainer.core.kits.vision.processor import Processor
from trainer.core.tools.export.comparison import Expected, example_rows
from trainer.core.tools.export.hub_folders import BASE, BASE_CONFIG, head_of

_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.2}  # A deep model's own rounding can reach 0.05.
_ROWS = 4
_TOKENS = 128
_POSITIONS = np.s_[:, ::-16]  # Those whose logits are compared, as all of them would be large.
_PIXEL_LEVELS = 8  # Of 255, on average. Libraries resample and decode JPEG a little differently.


def check_folder(
    run: StoredRun, step: int, weights: HostWeights, folder: Path, dtype: str
) -> float | None:
    """How far the folder's model is from the run's, if the libraries to run it are installed.

    It empties `weights` before it loads the folder, so that a large model is never held twice.
    """
    is_adapter = (folder / "adapter_config.json").exists()
    needed = ("torch", "transformers", "peft") if is_adapter else ("torch", "transformers")
    if not all(map(find_spec, needed)):
        notices.say(f"The export was not compared with the run, which needs {', '.join(needed)}.")
        return None
    trained = TrainedModel(run, step, is_portable=dtype == "float32")
    batch, expected = _run_ours(trained, weights, dtype)
    try:
        with library.quiet(), import_module("torch").no_grad():
            if "anchor" in batch:
                logits = _embedded(trained, folder, batch["anchor"])
            else:
                inputs = _their_inputs(trained, folder, batch)
                module = _load(trained, folder, dtype, is_adapter)
                outputs = (heads.first_output(module(**row)) for row in inputs)
                logits = np.concatenate([each.float().numpy() for each in outputs])
    except TrainerError:
        raise
    except Exception as error:
        raise RunError(f"transformers cannot run the export: {files.reason(error)}") from None
    if head_of(run) == heads.CAUSAL and "x" in batch:
        logits = logits[_POSITIONS]
    if not expected.decide:
        return expected.difference({"prediction": logits}, slice(None), _TOLERANCES[dtype])
    is_multilabel = module.config.problem_type == "multi_label_classification"
    chances = scipy.special.expit(logits) if is_multilabel else scipy.special.softmax(logits, -1)
    return expected.difference({"probabilities": chances}, slice(None), _TOLERANCES[dtype])


def _run_ours(trained: TrainedModel, weights: HostWeights, dtype: str) -> tuple[Arrays, Expected]:
    rows = example_rows(trained)
    batch = {name: array[:: max(len(array) // _ROWS, 1)] for name, array in rows.items()}
    check_weights(trained.network, weights, trained.recipe)
    on_device = {name: jax.device_put(weights.pop(name)) for name in list(weights)}
    if "x" not in batch:
        given = batch
        if "anchor" in batch:  # The library reads text, so both get that of these tokens.
            texts = _texts(trained, batch["anchor"])
            _, given = next(iter(Predictor(trained, {}).read(texts).parts))

        def outputs(weights: Weights, batch: Batch) -> jax.Array:
            model: Any = trained.network.bind(weights, jax.random.key(0))
            return model.embed(batch["anchor"]) if "anchor" in batch else model.outputs(batch)

        return batch, Expected({"prediction": np.asarray(jax.jit(outputs)(on_device, given))})
    if head_of(trained.run) != heads.CAUSAL:
        predictor = Predictor(trained, on_device)
        return batch, Expected.of(predictor, predictor.outputs(batch))
    batch = {"x": batch["x"].reshape(-1, batch["x"].shape[-1])[:2, :_TOKENS].clip(0)}

    def logits(weights: Weights, batch: Batch) -> jax.Array:
        model = trained.network.bind(weights, jax.random.key(0), batched=True)
        return forward(model, batch)[_POSITIONS]

    # Compiled as a whole for a CPU, a bfloat16 model would hold all its weights in float32 too.
    with jax.disable_jit(dtype == "bfloat16"):
        return batch, Expected({"prediction": np.asarray(jax.jit(logits)(on_device, batch))})


def _load(trained: TrainedModel, folder: Path, dtype: str, is_adapter: bool) -> Any:
    arguments = trained.recipe.model.arguments
    auto = getattr(import_module("transformers"), head_of(trained.run))
    if not is_adapter:
        trusts = bool(arguments.get("trust_remote_code"))
        return auto.from_pretrained(folder, trust_remote_code=trusts)
    base = folder / BASE if (folder / BASE).exists() else arguments["pretrained"]
    revision = arguments.get("revision")
    labels = {}
    if (folder / BASE_CONFIG).exists():
        settings = import_module("transformers").AutoConfig.from_pretrained(folder / BASE_CONFIG)
        labels = {"config": settings, "ignore_mismatched_sizes": True}
    module = auto.from_pretrained(
        base, revision=revision, dtype=dtype, trust_remote_code=False, **labels
    )
    if not (folder / BASE).exists():
        _quantize(trained, module)
    return import_module("peft").PeftModel.from_pretrained(module, folder, torch_device="cpu")


def _texts(trained: TrainedModel, rows: np.ndarray) -> list[str]:
    tokenizer = subwords.backend(trained.data_schema.encoder["tokenizer"])
    return [tokenizer.decode(row[row >= 0].tolist()) or "a text" for row in rows]


def _embedded(trained: TrainedModel, folder: Path, rows: np.ndarray) -> np.ndarray:
    model = import_module("sentence_transformers").SentenceTransformer(
        str(folder),
        device="cpu",
        trust_remote_code=bool(trained.recipe.model.arguments.get("trust_remote_code")),
    )
    return model.encode(_texts(trained, rows), show_progress_bar=False)


def _quantize(trained: TrainedModel, module: Any) -> None:
    """Give a base the values that bitsandbytes would, in the layers that the run had in 4 bits."""
    names, is_transposed = trained.model.factory.transformers_layers(trained.recipe.model.arguments)  # type: ignore[attr-defined]
    for p in (p for p in trained.network.parameters if p.packed_axis is not None):
        weight = module.get_submodule(names[p.name.rpartition("/")[0]]).weight
        values = nf4.rounded(weight.float().numpy(), 0 if is_transposed else 1)
        weight.copy_(import_module("torch").from_numpy(values))


def _their_inputs(trained: TrainedModel, folder: Path, batch: Arrays) -> list[Mapping[str, Any]]:
    """Each row alone, as a pipeline gives it to the model."""
    torch = import_module("torch")
    if "x" not in batch:
        as_tensor = import_module("trainer.core.kits.pytorch.comparison").as_tensor
        given = trained.network.adapter.wrapper.inputs(batch)  # type: ignore[attr-defined]
        return [{name: as_tensor(array) for name, array in given.items()}]
    if head_of(trained.run) == heads.IMAGES:
        return _images(trained, folder, batch["x"])
    if "words" in batch:
        rows = [words[:, words[0] >= 0] for words in batch["words"]]
    else:
        rows = list(batch["x"][:, None])
    names = _check_tokenizer(trained, folder, [row[0].tolist() for row in rows])
    return [
        {name: torch.tensor(ids[None]).long() for name, ids in zip(names, row, strict=False)}
        for row in rows
    ]


def _check_tokenizer(trained: TrainedModel, folder: Path, rows: list[list[int]]) -> list[str]:
    """`AutoTokenizer` may overrule tokenizer.json. Returns the ids that it gives the model."""
    if not (folder / "tokenizer.json").exists():
        return ["input_ids"]
    transformers = import_module("transformers")
    theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    plain = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    codec = text_codec(trained.run)
    for text in map((codec or plain).decode, rows):
        ours = codec.encode(text) if codec else plain.encode(text, add_special_tokens=False)
        if theirs.encode(text, add_special_tokens=False) != ours:
            raise InputError(
                f"--format transformers: for this type of model, AutoTokenizer would split "
                f"{text[:40]!r} in another way than data.tokenizer. Use --format safetensors."
            )
    return [name for name in ("input_ids", "token_type_ids") if name in theirs.model_input_names]


def _images(trained: TrainedModel, folder: Path, x: np.ndarray) -> list[Mapping[str, Any]]:
    transformers = import_module("transformers")
    processor = transformers.AutoImageProcessor.from_pretrained(
        folder, backend="pil", trust_remote_code=False
    )
    for file, ours in _files(trained):
        image = transformers.image_utils.load_image(file)
        theirs = Processor(library.portable(processor))(image, *ours.shape[:2])
        if np.abs(np.asarray(theirs, float) - ours).mean() > _PIXEL_LEVELS:
            raise InputError(
                f"--format transformers: a pipeline would read {file} in another way than the run, "
                "as it does with 16 bits, transparency or data.channels = 1. Use --format onnx."
            )
    x = np.broadcast_to(x if x.ndim == 4 else x[..., None], (*x.shape[:3], 3))
    unchanged = {"do_resize": False, "do_center_crop": False, "input_data_format": "channels_last"}
    return [processor(np.array(each), **unchanged, return_tensors="pt") for each in x]


def _files(trained: TrainedModel) -> list[tuple[str, np.ndarray]]:
    """Some of the run's images, if they are files, each with the pixels that the run reads."""
    path = trained.recipe.as_dict()["data"].get("path")
    if not (path and isinstance(data_kind(trained.run), ReadsInputs)):
        return []
    try:
        columns, arrays = next(iter(Predictor(trained, {}).read(path).parts))
    except (InputError, StopIteration):
        return []
    return list(islice(zip(map(str, columns.get("file", ())), arrays["x"], strict=False), _ROWS))
