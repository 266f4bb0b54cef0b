"""Write the tiny random models in this folder, with their logits from transformers.

python tests/kits/language/llamas/make.py      # with torch and transformers
"""

import shutil
from pathlib import Path

import numpy as np
import torch
import transformers

FOLDER = Path(__file__).parent
COMMON = {
    "vocab_size": 20,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 48}
FAMILIES = {
    "llama": {"head_dim": 8, "rope_parameters": LLAMA_3, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5, "head_dim": 4},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 6, "rms_norm_eps": 1e-3},
}


def main() -> None:
    torch.manual_seed(0)
    for family, settings in FAMILIES.items():
        config = transformers.AutoConfig.for_model(family, **COMMON | settings)
        model, folder = (
            transformers.AutoModelForCausalLM.from_config(config).eval(),
            FOLDER / family,
        )
        for name, weight in model.named_parameters():
            torch.nn.init.normal_(weight, float("norm" in name), 0.3)
        shutil.rmtree(folder, ignore_errors=True)
        model.save_pretrained(folder, max_shard_size="8KB" if family == "mistral" else "1GB")
        (folder / "generation_config.json").unlink()
        tokens = torch.randint(20, (2, 40))
        np.savez(folder / "expected.npz", tokens=tokens, logits=model(tokens).logits.detach())


if __name__ == "__main__":
    main()
