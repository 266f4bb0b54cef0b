"""PyTorch code around a transformers language model: its logits in parts, and a cache.

Each function gets the module first, and runs in eager PyTorch as well as in a trace.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias
from unittest.mock import patch

import torch
import transformers

from trainer.config.errors import RecipeError

Tensor: TypeAlias = torch.Tensor
Pairs = list[Any]  # For each layer its keys and values, or None before it has any.
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}


def has_plain_attention(module: Any) -> bool:
    """Whether the library's masks alone decide what a token sees, and positions may be traced."""
    settings = module.config.get_text_config()
    rope = str(getattr(settings, "rope_parameters", ""))
    return (
        {"position_ids", "cache"} <= inspect.signature(module.forward).parameters.keys()
        and module._supports_attention_backend
        and module._can_compile_fullgraph
        and set(getattr(settings, "layer_types", None) or ()) <= _ATTENTION
        and not any(kind in rope for kind in ("dynamic", "longrope"))
    )


def logits(module: Any, given: Mapping[str, Tensor], **more: Any) -> tuple[Tensor, Tensor]:
    """Also what a router adds to the loss, which is the model's loss if its own part is zero."""
    settings = module.config.get_text_config()
    calls = []
    with ExitStack() as patches:
        if "position_ids" not in given:  # A trace would take the rows for packed, and mask them.
            name = "transformers.masking_utils.find_packed_sequence_indices"
            patches.enter_context(patch(name, lambda positions: None))
        if not (module.training and getattr(settings, "output_router_logits", False)):
            return module(**given, **more, use_cache=False).logits, torch.zeros(())

        def no_loss(*arguments: Any, **named: Any) -> Tensor:
            calls.append(arguments)
            return torch.zeros(())

        patches.enter_context(patch.object(module, "_loss_function", no_loss, create=True))
        output = module(**given, **more, labels=given["input_ids"], use_cache=False)
    if not calls:
        raise RecipeError(
            "model.config.output_router_logits: this model does not keep its router's loss apart. "
            'Set that to false, or use task.kind = "model_loss".'
        )
    return output.logits, output.loss


@contextmanager
def _at_output_layer(module: Any, change: Any) -> Iterator[None]:
    layer = module.get_output_embeddings()
    with layer.register_forward_pre_hook(lambda layer, inputs: change(inputs[0])):
        yield


def features(module: Any, given: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """What its output layer reads, and the router's loss."""
    found = []

    def keep(hidden: Tensor) -> Tensor:
        found.append(hidden)
        return hidden[:, :1]

    with _at_output_layer(module, keep):
        router_loss = logits(module, given)[1]
    return found[0], router_loss


def logits_of(module: Any, hidden: Tensor) -> Tensor:
    """With whatever the model does after its output layer. XLA drops the work before it."""
    with _at_output_layer(module, lambda _: hidden):
        return module(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False).logits


class _Layer(transformers.cache_utils.CacheLayerMixin):
    """Room for `capacity` tokens, which are written from `start` on. A mask makes any window."""

    is_compileable = True
    is_sliding = False

    def __init__(self, pair: Any, start: Tensor, capacity: int) -> None:
        super().__init__()
        self.pair = pair
        self._start = start
        self._capacity = capacity

    def lazy_initialization(self, *new: Tensor) -> None:
        self.pair = [each.new_zeros(*each.shape[:2], self._capacity, each.shape[3]) for each in new]

    def update(self, keys: Tensor, values: Tensor, *unused: Any, **unnamed: Any) -> Any:
        if self.pair is None:
            self.lazy_initialization(keys, values)
        places = self._start + torch.arange(keys.shape[2])
        pairs = zip(self.pair, (keys, values), strict=True)
        self.pair = [old.index_copy(2, places, new.to(old.dtype)) for old, new in pairs]
        return tuple(self.pair)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._capacity, 0

    def get_seq_length(self) -> Any:
        return self._start

    def get_max_length(self) -> int:
        return self._capacity


def _cache(module: Any, pairs: Pairs | int, start: Tensor) -> Any:
    """For a number, a new cache with that capacity."""
    if isinstance(pairs, int):
        settings = module.config.get_text_config(decoder=True)
        count = getattr(settings, "num_decoder_layers", None) or settings.num_hidden_layers
        return transformers.Cache([_Layer(None, start, pairs) for _ in range(count)])
    return transformers.Cache([_Layer(pair, start, pairs[0][0].shape[2]) for pair in pairs])


def extend(
    module: Any, pairs: Pairs | int, tokens: Tensor, start: Tensor, last: Tensor
) -> tuple[Tensor, Pairs]:
    """The logits after `tokens[last]`, and the cache with the tokens in it from `start` on."""
    cache = _cache(module, pairs, start)
    positions = start + torch.arange(len(tokens))
    with _at_output_layer(module, lambda hidden: hidden.index_select(1, last[None])):
        output = module(tokens[None], position_ids=positions[None], cache=cache, use_cache=True)
    return output.logits[0, 0], [layer.pair for layer in cache.layers]


def prefill(module: Any, prompt: Tensor, capacity: int) -> tuple[Tensor, dict[str, Any]]:
    """An encoder reads the prompt, which -1 pads, and the decoder its own first token."""
    mask = prompt[None] >= 0
    tokens = torch.where(mask, prompt, module.config.pad_token_id or 0)
    hidden = module.get_encoder()(input_ids=tokens, attention_mask=mask)[0]
    state = {"hidden": hidden, "mask": mask, "own": capacity, "crossed": []}
    # mBART begins with its labels' last token, and a prompt ends as they do.
    first = module.prepare_decoder_input_ids_from_labels(tokens)[0, :1]
    return decode(module, state, first, mask.sum() - 1)


def decode(
    module: Any, state: Mapping[str, Any], tokens: Tensor, start: Tensor, *unused: Tensor
) -> tuple[Tensor, dict[str, Any]]:
    """As `extend` for one token, whose `start` counts the prompt's tokens too."""
    own = _cache(module, state["own"], start + 1 - state["mask"].sum())
    crossed = transformers.DynamicCache(state["crossed"] or None)
    output = module(
        encoder_outputs=(state["hidden"],),
        attention_mask=state["mask"],
        decoder_input_ids=tokens[None],
        cache=transformers.EncoderDecoderCache(own, crossed),
        use_cache=True,
    )
    return output.logits[0, 0], {
        **state,
        "own": [layer.pair for layer in own.layers],
        "crossed": [[layer.keys, layer.values] for layer in crossed.layers],
    }
