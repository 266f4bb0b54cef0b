"""`export`: a run's weights as a safetensors file, or as a folder that `transformers` loads."""

from pathlib import Path
from typing import Any

from trainer.config.errors import InputError
from trainer.config.recipe import in_recipe
from trainer.core.assembly import components
from trainer.core.host import files
from trainer.core.host.tensors import write_safetensors
from trainer.core.protocols.model import Exportable
from trainer.core.runs.stored import Step, StoredRun
from trainer.core.runs.trained import data_kind


def export_run(
    path: Path, out: Path, weights: str | None = None, step: Step = None, transformers: bool = False
) -> dict[str, Any]:
    run = StoredRun.open(path)
    name = weights or run.recipe.eval.weights
    run.report_changes()
    if transformers:
        step, count = _write_folder(run, out, name, step)
    else:
        files.check_output(out, (".safetensors",))
        checkpoint, arrays = run.weights(name, step)
        step, count = checkpoint.step, len(arrays)
        write_safetensors(out, arrays, step=str(step), weights=name)
    return {"out": out, "step": step, "weights": name, "arrays": count}


def _write_folder(run: StoredRun, out: Path, name: str, step: Step) -> tuple[int, int]:
    (checkpoint, arrays), data = run.weights(name, step), data_kind(run)
    settings = run.recipe_at(checkpoint.step).model
    with in_recipe(run.folder.recipe):
        model = components.find("model", settings.kind)
    if not isinstance(model, Exportable):
        raise InputError(
            f"--format transformers: this is for gpt and other models that have to_transformers, "
            f"and the model is {settings.kind}."
        )
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"--out {out}: must be a new or empty folder.")
    tokenizer = data.tokenizer(run.data_schema) if hasattr(data, "tokenizer") else None
    end_token = tokenizer.end_token if tokenizer else None
    config, theirs = model.to_transformers(settings.arguments, arrays, end_token)
    write_safetensors(out / "model.safetensors", theirs, format="pt")
    if tokenizer:
        files.write_text(out / "tokenizer.json", tokenizer.definition)
        files.write_json(
            out / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"}
        )
    files.write_json(out / "config.json", config)
    return checkpoint.step, len(arrays)
