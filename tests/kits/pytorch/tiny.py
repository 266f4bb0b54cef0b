"""Tiny random models in folders, with a tokenizer that splits a plural into two tokens."""

import json
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

WORDS = "red green blue cat dog bird runs sleeps sings fast slow very the a and not".split()  # noqa: SIM905
TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "##s", *WORDS]
IDS = {"vocab_size": len(TOKENS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 16, "initializer_range": 0.3}
CALM = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CONFIGS = {
    "bert": SIZES | CALM,
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
    "mbart": {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5}
    | {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "dropout": 0.0}
    | {"decoder_start_token_id": 2, "forced_eos_token_id": None},
    "bart": {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0.0}
    | {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "init_std": 0.3},
    "llama": SIZES,
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64, "initializer_range": 0.3},
    "gemma2": SIZES
    | {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 3}
    | {"final_logit_softcapping": 2.0},
    "mixtral": SIZES | {"num_key_value_heads": 1, "num_local_experts": 4},
}


def published(kind, head, form="<s> $A </s>", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **IDS | CONFIGS[kind] | changes)
    module = getattr(transformers, head).from_config(config).eval()
    module.save_pretrained("base")
    vocabulary = {token: number for number, token in enumerate(TOKENS)}
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="<unk>"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made.decoder = tokenizers.decoders.WordPiece()
    made.add_special_tokens(TOKENS[:4])
    made.post_processor = tokenizers.processors.TemplateProcessing(
        form, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    names = dict(zip(["pad_token", "bos_token", "eos_token", "unk_token"], TOKENS, strict=False))
    names["model_input_names"] = ["input_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=made, **names)
    tokenizer.save_pretrained("base")
    return module, tokenizer


def texts(count, seed=0):
    random = np.random.default_rng(seed)
    words = [*WORDS, "cats", "dogs"]
    return [" ".join(random.choice(words, random.integers(3, 8))) for _ in range(count)]


def write_records(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def read_records(name):
    return list(map(json.loads, Path(name).read_text().splitlines()))


def settings(**values):
    """As flags, with two underscores for a dot."""
    pairs = (f"{key.replace('__', '.')}={json.dumps(value)}" for key, value in values.items())
    return [word for pair in pairs for word in ("--set", pair)]


def logged(sh, name, run="runs/r"):
    return [record[name] for record in sh.history(run) if name in record]
