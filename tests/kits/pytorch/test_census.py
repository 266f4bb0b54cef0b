"""Every model type of transformers that can be built tiny, against eager PyTorch. It takes long."""

import numpy as np
import pytest

from trainer.config.errors import RecipeError

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from trainer.core.kits.pytorch import end_tokens, heads, tensors  # noqa: E402
from trainer.core.kits.pytorch import transformers_library as library  # noqa: E402
from trainer.core.kits.pytorch.comparison import Call, Reference  # noqa: E402

SIZES = {
    0: "pad_token_id num_kv_shared_layers",
    1: "bos_token_id n_group topk_group first_k_dense_replace n_groups",
    2: "eos_token_id num_hidden_layers n_layer num_layers encoder_layers decoder_layers n_head "
    "num_attention_heads num_key_value_heads encoder_attention_heads decoder_attention_heads "
    "num_experts_per_tok linear_num_key_heads linear_num_value_heads mamba_num_heads",
    4: "num_experts num_local_experts n_routed_experts",
    8: "kv_lora_rank q_lora_rank qk_nope_head_dim v_head_dim sliding_window rotary_dim chunk_size "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input mamba_chunk_size",
    16: "head_dim moe_intermediate_size shared_expert_intermediate_size qk_rope_head_dim",
    32: "hidden_size d_model n_embd intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim",
    64: "max_position_embeddings image_size",
    128: "vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
ARGUMENTS = {"architecture": "{}"}


def built(head, config_class):
    """The module and its inputs, or None if PyTorch cannot run it at these sizes."""
    torch.manual_seed(0)
    given = {"pixel_values": torch.randn(2, 3, 64, 64)}
    if head != heads.IMAGES:
        given = {"input_ids": torch.randint(3, 128, (2, 12))}
        given["input_ids"][:, -1] = 2
    try:
        fields = config_class().to_dict()
        sizes = {name: size for name, size in SMALL.items() if type(fields.get(name)) is int}
        if kinds := fields.get("layer_types"):
            sizes["layer_types"] = (list(dict.fromkeys(kinds)) * 2)[:2]
        config = config_class(**sizes, use_cache=False)
        size = sum(
            each.numel() for each in library.unallocated(head, config, ARGUMENTS).parameters()
        )
        module = getattr(transformers, head).from_config(config).float() if size < 3e7 else None
        return (module, given) if "logits" in module(**given) else None
    except Exception:
        return None


@pytest.mark.parametrize(
    ("head", "share"), [(heads.CAUSAL, 0.94), (heads.TEXTS, 0.9), (heads.IMAGES, 0.9)]
)
def test_nearly_all_agree_and_none_is_wrong(head, share):
    refusals = {}
    for config_class in getattr(transformers, head)._model_mapping:
        if not (found := built(head, config_class)):
            continue
        module, given = found
        weights = tensors.arrays_of(module)
        call = Call(
            module, lambda module=module, **named: end_tokens.call(module, named).logits, (), given
        )
        try:
            Reference(module, weights.__getitem__, weights).prove(call)
            refusals[config_class.model_type] = ""
        except RecipeError as error:
            refusals[config_class.model_type] = str(error)
        print(config_class.model_type, refusals[config_class.model_type] or "agrees", flush=True)
    assert [why for why in refusals.values() if "does not compute" in why] == []
    assert np.mean([not why for why in refusals.values()]) >= share, set(refusals.values())
