"""Any model that the transformers library has, under any of its heads."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config.errors import InputError, RecipeError, listing
from trainer.core.engine.data.labels import IGNORED
from trainer.core.engine.protocols import checks
from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.engine.protocols.spec import Batch, DataSpec
from trainer.core.kits.language.models.attention import Positions
from trainer.core.kits.language.models.decoder import count_chunks, score_in_chunks
from trainer.core.kits.pytorch import (
    heads,
    sentences,
    transformers_defaults,
    transformers_weights,
)
from trainer.core.kits.pytorch import transformers_library as library
from trainer.core.kits.pytorch.heads import CAUSAL, EMBEDDINGS, IMAGES, SEQ2SEQ, TEXTS, TOKENS
from trainer.core.kits.pytorch.record_files import NEGATIVE
from trainer.core.kits.supervised.layers import as_float


class Transformers:
    """The pretrained model's backbone under a head, which by default the data calls for.

    Each method that has a `module` gets it as a function of JAX arrays.

    Args:
        config: Fields to change in its config.json.
        architecture: Its config.json, which the run keeps so that it needs no download again.
        mean, std, bgr: How its image processor normalizes values from 0 to 1, and orders them.

    Attributes:
        members: What a task finds on the model, beside the module's own layers.
    """

    torch_module: Any = None

    pinned_arguments = staticmethod(transformers_defaults.pinned_arguments)
    recipe_defaults = staticmethod(transformers_defaults.recipe_defaults)
    class_names = staticmethod(transformers_defaults.class_names)
    pretrained_weights = staticmethod(transformers_weights.pretrained_weights)
    transformers_layers = staticmethod(transformers_weights.transformers_layers)
    to_transformers = staticmethod(transformers_weights.to_transformers)

    def __init__(
        self,
        pretrained: str,
        revision: str | None = None,
        head: str | None = None,
        trust_remote_code: bool = False,
        config: dict[str, Any] | None = None,
        param_dtype: Literal["float32", "bfloat16"] = "float32",
        remat: bool = False,
        mean: list[float] | None = None,
        std: list[float] | None = None,
        bgr: bool | None = None,
        architecture: str = "",
        quantize: Literal["nf4"] | None = None,
        *,
        spec: DataSpec | None = None,
        hardware: Hardware | None = None,
    ) -> None:
        arguments = {
            "pretrained": pretrained,
            "revision": revision,
            "head": head,
            "trust_remote_code": trust_remote_code,
            "config": config,
            "param_dtype": param_dtype,
            "architecture": architecture,
        }
        settings = library.configuration(arguments)
        self.head = heads.head_of(arguments, spec) if spec else head or heads.usual_head(settings)
        if self.head in (IMAGES, TEXTS, TOKENS) and spec and spec.outputs:
            settings.num_labels = spec.outputs
        if self.head == TEXTS:
            transformers_weights.set_pad_token(settings)
        settings.get_text_config().use_cache = False
        self.remat = remat
        self._settings = settings
        self._hardware = hardware or Hardware()
        self._mean = np.array(mean or 0, np.float32)
        self._std = np.array(std or 1, np.float32)
        self._bgr = bgr
        self.torch_module = transformers_weights.unallocated(self.head, settings, arguments)
        self.members = self._members((config or {}).get("use_cache", True))
        self.quantized_layers = _quantized_layers(self.torch_module) if quantize else None
        if spec:
            _check_data(spec, self.head, self.torch_module)

    def _members(self, uses_cache: bool) -> dict[str, Any]:
        from trainer.core.kits.pytorch import decoding

        members: dict[str, Any] = {"own_loss": self.own_loss, "outputs": self.outputs}
        self.packs = self.head == CAUSAL and decoding.has_plain_attention(self.torch_module)
        if self.head in EMBEDDINGS:
            members["embed"] = self.embed
        if self.head == CAUSAL:
            members["map_logits"] = self.map_logits
            if longest := library.most_positions(self.torch_module):
                members["context"] = longest
        if self.packs and uses_cache:
            members["extend"] = lambda module, *given: module.within(decoding.extend, *given)
            first = np.zeros(1, np.int32), np.zeros((), np.int32), np.zeros((), np.int32)
            members["empty_cache"] = partial(_empty_cache, lambda n: (decoding.extend, n, *first))
        if self.head == SEQ2SEQ:
            members["prefill"] = lambda module, *given: module.within(decoding.prefill, *given)
            members["extend"] = lambda module, *given: module.within(decoding.decode, *given)
            members["empty_cache"] = partial(
                _empty_cache, lambda n: (decoding.prefill, np.zeros(n, np.int32), n)
            )
        return members

    @property
    def call_parameters(self) -> dict[str, inspect.Parameter]:
        named = inspect.signature(self).parameters
        return {name: named[name] for name in ("x", "words", "segments")[: 3 if self.packs else 2]}

    def __call__(
        self,
        module: Any,
        x: jax.Array | None = None,
        words: jax.Array | None = None,
        segments: jax.Array | None = None,
        **fields: Any,
    ) -> Any:
        """The logits for the data's arrays, or the module's whole output for its own arguments."""
        if fields:
            return module(**fields)
        return self.outputs(module, {"x": x, "words": words, "segments": segments})

    def inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The module's arguments for a batch, but for the labels."""
        if batch.get("words") is not None:
            return self.tokens(batch["words"][:, 0], batch["words"][:, 1])
        if batch.get("x") is None:
            taken = inspect.signature(self.torch_module.forward).parameters
            return {name: array for name, array in batch.items() if name in taken}
        if self.head == IMAGES:
            return {"pixel_values": self._pixels(batch["x"])}
        if self.head != CAUSAL:
            raise TypeError("This model reads text: pass the batch's words too.")
        if (segments := batch.get("segments")) is None:
            return {"input_ids": batch["x"]}
        positions = Positions.of(segments.shape[1], segments).positions
        return {"input_ids": batch["x"], "position_ids": positions}

    def function(self, module: Any, given: Mapping[str, Any]) -> Any:
        """PyTorch code, from those arguments to the head's one output."""
        from trainer.core.kits.pytorch import decoding, end_tokens

        if self.head in EMBEDDINGS:
            return sentences.embed(module, given)
        if self.head == CAUSAL and "labels" not in given:
            return decoding.logits(module, given)[0]
        return heads.first_output(end_tokens.call(module, given))

    def outputs(self, module: Any, batch: Mapping[str, Any]) -> jax.Array:
        return module.within(self.function, self.inputs(batch))

    def embed(self, module: Any, tokens: jax.Array) -> jax.Array:
        """A vector for each row of tokens, which -1 pads."""
        return self.outputs(module, self.tokens(tokens)).astype(jnp.float32)

    def own_loss(self, module: Any, batch: Batch) -> tuple[jax.Array, jax.Array, Any]:
        """The mean loss, the number of each row's labels in that mean, and any logits."""
        from trainer.core.kits.pytorch import end_tokens

        def run(module: Any, given: Mapping[str, Any]) -> Any:
            output = end_tokens.call(module, given)
            return output.get("loss"), output["logits"].detach() if "logits" in output else None

        given = self.inputs(batch) | ({"labels": batch["y"]} if "y" in batch else {})
        if "weight" in batch or (self.head == CAUSAL and "x" in batch):
            raise RecipeError(
                "task.kind: model_loss gives the model labels as its library defines them, with no "
                "weights and no shift. Use classification, regression or language for this data."
            )
        loss, logits = module.within(run, given)
        if loss is None:
            raise RecipeError(
                f"model.head: {self.head} gives no loss for {listing(given) or 'this data'}. Name "
                "the data's arrays as the model's arguments, with its `labels` among them."
            )
        labels = given.get("labels")
        if labels is None or labels.dtype.kind == "f":
            return loss, jnp.ones(len(next(iter(batch.values())))), logits
        labels = labels.reshape(len(labels), -1)[:, 1 if self.head == CAUSAL else 0 :]
        is_wrong = (labels != IGNORED) & ((labels < 0) | (labels >= logits.shape[-1]))
        checks.report(
            f"a label is {{}}, but the model has {logits.shape[-1]} outputs (see "
            f"model.config.num_labels), and only {IGNORED} means no label.",
            jnp.where(is_wrong, labels, checks.PASSED).max(),
        )
        return loss, (labels != IGNORED).sum(axis=1), logits

    def map_logits(
        self,
        module: Any,
        score: Callable[[jax.Array, jax.Array], jax.Array],
        x: jax.Array,
        labels: jax.Array,
        segments: jax.Array | None = None,
    ) -> jax.Array:
        """In training, each score includes a router's auxiliary loss."""
        from trainer.core.kits.pytorch import decoding

        def scored(logits: jax.Array, labels: jax.Array) -> jax.Array:
            return score(logits.reshape(labels.size, -1), labels.ravel()).reshape(labels.shape)

        def of_features(features: jax.Array, labels: jax.Array) -> jax.Array:
            return scored(module.frozen().within(decoding.logits_of, features), labels)

        given = self.inputs({"x": x, "segments": segments})
        vocabulary = self._settings.get_text_config().vocab_size
        if count := count_chunks(x, vocabulary, self._hardware):
            features, router_loss = module.within(decoding.features, given)
            return score_in_chunks(of_features, features, labels, count) + router_loss
        logits, router_loss = module.within(decoding.logits, given)
        return scored(logits, labels) + router_loss

    def tokens(self, ids: jax.Array, types: jax.Array | None = None) -> dict[str, jax.Array]:
        """A head that reads a row's last position has its padding on the left."""
        given = {"input_ids": ids, "attention_mask": (ids >= 0).astype(jnp.int32)}
        if types is not None and library.reads_token_types(self.torch_module):
            given["token_type_ids"] = jnp.maximum(types, 0)
        given["input_ids"] = jnp.where(ids >= 0, ids, self._settings.pad_token_id or 0)
        if self.head == TEXTS and getattr(self._settings, "summary_type", None) == "last":
            return {n: jax.vmap(jnp.roll)(a, (ids < 0).sum(axis=1)) for n, a in given.items()}
        return given

    def _pixels(self, x: jax.Array) -> jax.Array:
        x = as_float(x if x.ndim == 4 else x[..., None])
        x = jnp.broadcast_to(x, (*x.shape[:3], getattr(self._settings, "num_channels", 3)))
        x = x[..., ::-1] if self._bgr else x
        return ((x - self._mean) / self._std).transpose(0, 3, 1, 2)


def _empty_cache(first_call: Callable[[int], Any], module: Any, capacity: int) -> Any:
    _, forms = jax.eval_shape(lambda: module.frozen().within(*first_call(capacity)))
    return jax.tree.map(lambda form: jnp.zeros(form.shape, form.dtype), forms)


def _quantized_layers(module: Any) -> str:
    """All but those that the library keeps from bitsandbytes, such as the output layer."""
    from transformers.quantizers.base import get_keys_to_not_convert

    kept = [*get_keys_to_not_convert(module), *(module._keep_in_fp32_modules or ())]
    names = (re.escape(name.removesuffix(".bias").replace(".", "/")) for name in kept)
    return f"^(?!(.*/)?({'|'.join(names)})/)"


def _check_data(spec: DataSpec, head: str, module: Any) -> None:
    settings = module.config.get_text_config()
    name = module.config.model_type
    x = spec.example.get("x")
    if head == IMAGES and "pixel_values" not in spec.example:
        if x is None or x.ndim not in (2, 3) or x.shape[2:] not in ((), (1,), (3,)):
            raise RecipeError(
                f"data: {name} reads images, as (height, width, channels). Give data.path a "
                "folder with a subfolder for each class."
            )
        return
    is_tokens = x is None or (head == CAUSAL and x.dtype.kind in "iu")
    if not (is_tokens or (head == TEXTS and "words" in spec.example)):
        raise InputError(
            f"data.text: {name} reads a table's text. Name its column, or a pair of them, as in "
            'text = ["review"]. For other data, choose model.head.'
        )
    if (bool(spec.tags) and head != TOKENS) or ("anchor" in spec.example) > (head in EMBEDDINGS):
        raise RecipeError(f"model.head: {head} is not for these records. Remove the key.")
    names = (
        "x",
        "words",
        "input_ids",
        "anchor",
        "positive",
        *filter(NEGATIVE.fullmatch, spec.example),
    )
    length = max((spec.example[n].shape[-1] for n in names if n in spec.example), default=0)
    if length > (longest := library.most_positions(module) or length):
        raise RecipeError(f"data.context: is {length}, but the model reads {longest} at most.")
    tokens = spec.word_buckets or (spec.outputs if head == CAUSAL else 0)
    if tokens and tokens > settings.vocab_size:
        raise RecipeError(
            f"data.tokenizer: it has {tokens:,} tokens, and the model {settings.vocab_size:,}. "
            "Remove the key, to use the model's own."
        )
