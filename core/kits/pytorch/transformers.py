"""Any model that the transformers library has for images, for a table's text, or for language."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config.errors import InputError, RecipeError
from trainer.core.engine.host import hub
from trainer.core.engine.host.tensors import read_safetensors
from trainer.core.engine.protocols.model import Arguments, HostWeights
from trainer.core.engine.protocols.spec import DataSpec, Json
from trainer.core.kits.pytorch import transformers_library as library
from trainer.core.kits.pytorch.transformers_library import CAUSAL, IMAGES, TEXTS
from trainer.core.kits.supervised.layers import as_float

_USUAL_CONTEXT = {TEXTS: 128, CAUSAL: 1024}


class Transformers:
    """The pretrained model's backbone, under the head that the data calls for.

    Args:
        config: Fields to change in its config.json.
        architecture: Its config.json, which the run keeps so that it needs no download again.
        mean, std: Those with which its image processor normalizes values from 0 to 1.
    """

    torch_module: Any = None

    def __init__(
        self,
        pretrained: str,
        revision: str | None = None,
        trust_remote_code: bool = False,
        config: dict[str, Any] | None = None,
        param_dtype: Literal["float32", "bfloat16"] = "float32",
        mean: list[float] | None = None,
        std: list[float] | None = None,
        architecture: str = "",
        *,
        spec: DataSpec | None = None,
    ) -> None:
        arguments = {
            "pretrained": pretrained,
            "revision": revision,
            "trust_remote_code": trust_remote_code,
            "config": config,
            "param_dtype": param_dtype,
            "architecture": architecture,
        }
        settings = library.configuration(arguments)
        self._head = _head_for(spec, settings)
        if self._head != CAUSAL and spec and spec.outputs:
            settings.num_labels = spec.outputs
        self._settings = settings
        self._mean = np.array(mean or 0, np.float32)
        self._std = np.array(std or 1, np.float32)
        self.torch_module = library.unallocated(self._head, settings, arguments)
        if spec and self._head != IMAGES:
            _check_tokens(spec, settings.get_text_config())

    def __call__(
        self, module: Callable[..., Any], x: jax.Array, words: jax.Array | None = None
    ) -> jax.Array:
        if self._head == IMAGES:
            return module(pixel_values=self._pixels(x)).logits
        if self._head == CAUSAL:
            return module(input_ids=x, use_cache=False).logits
        if words is None:
            raise TypeError("This model reads text: pass the batch's words too.")
        is_token = words[:, 0] >= 0
        tokens = jnp.where(is_token, words[:, 0], self._settings.pad_token_id or 0)
        given = {"input_ids": tokens, "attention_mask": is_token.astype(jnp.int32)}
        if getattr(self._settings, "type_vocab_size", 0) > 1:
            given["token_type_ids"] = jnp.maximum(words[:, 1], 0)
        return module(**given).logits

    def _pixels(self, x: jax.Array) -> jax.Array:
        x = as_float(x if x.ndim == 4 else x[..., None])
        x = jnp.broadcast_to(x, (*x.shape[:3], getattr(self._settings, "num_channels", 3)))
        return ((x - self._mean) / self._std).transpose(0, 3, 1, 2)

    @staticmethod
    def pinned_arguments(arguments: Arguments) -> Arguments:
        source = None if "architecture" in arguments else hub.source_of(arguments)
        commit = source and hub.commit_of(source, "model.pretrained")
        return {"revision": commit} if commit else {}

    @staticmethod
    def recipe_defaults(arguments: Arguments) -> Arguments:
        source = hub.source_of(arguments)
        if "architecture" in arguments or source is None:
            return {}
        architecture = library.read_architecture(source, bool(arguments.get("trust_remote_code")))
        arguments = {**arguments, "architecture": architecture}
        settings = library.configuration(arguments)
        head = library.usual_head(settings)
        suggested: dict[str, Json] = {"model.architecture": architecture}
        if head != CAUSAL:
            backbone = library.unallocated(head, settings, arguments).base_model_prefix
            suggested["lora.train"] = [f"^(?!{backbone}/)"]
        if head == IMAGES:
            return suggested | library.read_processor(source, arguments)
        longest = getattr(settings.get_text_config(), "max_position_embeddings", None)
        context = min(longest or _USUAL_CONTEXT[head], _USUAL_CONTEXT[head])
        suggested |= {"data.tokenizer": source, "data.context": context, "data.pack": False}
        return suggested | ({"data.kind": "text"} if head == CAUSAL else {})

    pretrained_weights = staticmethod(library.pretrained_weights)

    @staticmethod
    def to_transformers(
        arguments: Arguments, weights: HostWeights, end_token: int | None
    ) -> tuple[dict[str, Json], HostWeights]:
        """`arguments` also has the `labels`' names, and for a quantity its `center` and `scale`."""
        settings = library.configuration(arguments)
        head = library.usual_head(settings)
        if labels := arguments.get("labels"):
            head = TEXTS if head == CAUSAL else head
            if head == TEXTS:
                _set_pad_token(settings)
            settings.id2label = dict(enumerate(labels))
            settings.label2id = {name: number for number, name in enumerate(labels)}
            settings.problem_type = arguments["problem_type"]
        module = library.holding(weights, head, settings, arguments)
        if "scale" in arguments:
            library.rescale_output(module, arguments["center"], arguments["scale"])
        with tempfile.TemporaryDirectory() as folder, library.quiet():
            module.save_pretrained(folder, max_shard_size="100TB")  # It knows the files' names.
            config = json.loads(Path(folder, "config.json").read_bytes())
            arrays = read_safetensors(Path(folder, "model.safetensors"))
        # The code that the run computed with goes into the export's folder, and no other is named.
        config.pop("custom_pipelines", None)
        classes = config.pop("auto_map", {})
        if classes and arguments.get("trust_remote_code"):
            config["auto_map"] = {
                auto: name.rpartition("--")[2]
                for auto, name in classes.items()
                if type(name) is str
            }
        return config, arrays


def _head_for(spec: DataSpec | None, settings: Any) -> str:
    usual = library.usual_head(settings)
    if spec is None:
        return usual
    x = spec.example.get("x")
    name = settings.model_type
    if usual == IMAGES:
        if x is None or x.ndim not in (2, 3) or x.shape[2:] not in ((), (1,), (3,)):
            raise RecipeError(
                f"data: {name} reads images, as (height, width, channels). Give data.path a "
                "folder with a subfolder for each class."
            )
        return IMAGES
    if "words" in spec.example:
        _set_pad_token(settings)
        return TEXTS
    if usual == TEXTS or x is None or x.dtype.kind not in "iu":
        raise InputError(
            f"data.text: {name} reads a table's text. Name its column, or a pair of them, as in "
            'text = ["review"].'
        )
    return CAUSAL


def _set_pad_token(settings: Any) -> None:
    if settings.pad_token_id is None:  # A decoder finds a text's last token by it.
        settings.pad_token_id = np.ravel(settings.eos_token_id or 0)[0].item()


def _check_tokens(spec: DataSpec, settings: Any) -> None:
    length = spec.example.get("words", spec.example["x"]).shape[-1]
    longest = getattr(settings, "max_position_embeddings", None)
    if longest and length > longest:
        raise RecipeError(f"data.context: is {length}, but the model reads {longest} at most.")
    tokens = spec.word_buckets or spec.outputs or 0
    if tokens > settings.vocab_size:
        raise RecipeError(
            f"data.tokenizer: it has {tokens:,} tokens, and the model {settings.vocab_size:,}. "
            "Remove the key, to use the model's own."
        )
