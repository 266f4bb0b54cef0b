"""`export`: a run's weights as a safetensors file, or as a folder that `transformers` loads."""

from pathlib import Path
from typing import Any

from trainer.config.errors import InputError
from trainer.core import files
from trainer.core.assembly.stored import Step, StoredRun
from trainer.core.data.tokenizer import load_tokenizer
from trainer.core.models import gpt2_format
from trainer.core.storage.weights import HostWeights, write_safetensors


def export_run(
    path: Path, out: Path, weights: str | None = None, step: Step = None, transformers: bool = False
) -> dict[str, Any]:
    run = StoredRun.open(path)
    if not transformers:
        files.check_output(out, (".safetensors",))
    elif run.recipe.model.kind != "gpt":
        raise InputError(
            f"--format transformers: this is for gpt, and the model is {run.recipe.model.kind}."
        )
    elif out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"--out {out}: must be a new or empty folder.")
    name = weights or run.recipe.eval.weights
    checkpoint, arrays = run.weights(name, step)
    if transformers:
        _write_folder(run, arrays, out)
    else:
        write_safetensors(out, arrays, step=str(checkpoint.step), weights=name)
    return {"out": out, "step": checkpoint.step, "weights": name, "arrays": len(arrays)}


def _write_folder(run: StoredRun, weights: HostWeights, out: Path) -> None:
    arguments = run.recipe.model.arguments | {
        "vocabulary": len(weights["token_embedding/embedding"]),
        "context": len(weights["position_embedding/embedding"]),
    }
    is_text = run.recipe.data is not None and run.recipe.data.kind == "text"
    tokenizer = load_tokenizer(run.fitted.encoder) if is_text else None
    theirs = gpt2_format.weights_to(weights, int(arguments["layers"]))
    write_safetensors(out / "model.safetensors", theirs, format="pt")
    if tokenizer:
        files.write_text(out / "tokenizer.json", tokenizer.definition)
        files.write_json(
            out / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"}
        )
    # A newline separates a character model's documents, but it must not end generation.
    end = tokenizer.separator if tokenizer and "definition" in run.fitted.encoder else None
    files.write_json(out / "config.json", gpt2_format.config_from(arguments, end))
