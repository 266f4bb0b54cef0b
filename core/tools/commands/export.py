"""`export`: a run's weights, or its whole model, for other programs."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from trainer.config.errors import InputError, command_line
from trainer.config.recipe import in_recipe
from trainer.core.engine.assembly import components
from trainer.core.engine.host import files
from trainer.core.engine.host.tensors import metadata_of, write_safetensors
from trainer.core.engine.inference.trained import TrainedModel, check_weights
from trainer.core.engine.parameters import nf4
from trainer.core.engine.protocols.model import Exportable, HostWeights
from trainer.core.engine.storage.outputs import check_empty_folder, check_output
from trainer.core.engine.storage.stored import ENCODING, Step, StoredRun
from trainer.core.tools.export import program
from trainer.core.tools.export.jax_folder import write_jax
from trainer.core.tools.export.origin import write_origin


def export_run(
    path: Path,
    out: Path,
    weights: str | None = None,
    step: Step = None,
    form: str = "safetensors",
    function: str | None = None,
    settings: Mapping[str, Any] | None = None,
    blend: float | None = None,
) -> dict[str, Any]:
    if (function or settings) and not (function and form in ("onnx", "jax")):
        raise InputError("--function goes with --format jax or onnx, and --set with --function.")
    run = StoredRun.open(path, blend=blend)
    run.report_changes()
    if form in ("safetensors", "onnx"):
        check_output(out, (f".{form}",), path, weights=weights)
    else:
        check_empty_folder(out)
    checkpoint, arrays = run.weights(weights, step)
    name = weights or run.stored_recipe.eval.weights
    if blend is not None:
        name += f" blended at {blend:g}"
    public_name = Path(name).name  # A file's folder is no one else's business.
    result = {"out": out, "step": checkpoint.step, "weights": name, "arrays": len(arrays)}
    origin = {"id": run.metadata.id, "step": str(checkpoint.step), "weights": public_name}
    metadata = dict(run.file_metadata)
    if run.names_a_file(weights):  # A file has its own origin.
        own = metadata_of(Path(str(weights)))
        origin = {key: own[key] for key in ("id", "step") if key in own} | {"weights": public_name}
        metadata.pop(ENCODING, None)
        metadata |= {key: own[key] for key in own.keys() & {nf4.MERGED, ENCODING}}
    if form == "safetensors":
        write_safetensors(out, arrays, **origin, **metadata)
        return result
    if form in ("onnx", "jax"):
        trained = TrainedModel(run, checkpoint.step, is_portable=True)
        with in_recipe(run.source), jax.default_matmul_precision("highest"):
            result |= _write_program(trained, arrays, form, function, settings or {}, out, origin)
    else:
        result |= _write_folder(run, checkpoint.step, arrays, public_name, form, out)
    if out.is_dir():
        write_origin(out, origin)
    return result


def _write_folder(
    run: StoredRun, step: int, arrays: HostWeights, weights: str, form: str, out: Path
) -> dict[str, Any]:
    from trainer.core.tools.export import hub_folders
    from trainer.core.tools.export.hub_check import check_folder
    from trainer.core.tools.export.model_card import model_card

    recipe = run.recipe_at(step)
    with in_recipe(run.source):
        model = components.find("model", recipe.model.kind)
    if form == "transformers" and not isinstance(model, Exportable):
        file = out.with_name(f"{out.name}.onnx")
        raise InputError(
            "--format transformers: this is for gpt, llama, transformers and other models with "
            f"to_transformers, and the model is {recipe.model.kind}.",
            f"Try: {command_line('export', run.folder.store, '--format', 'onnx', '--out', file)}",
        )
    write = hub_folders.write_peft if form == "peft" else hub_folders.write_transformers
    with _drafting(out) as draft, jax.default_matmul_precision("highest"):
        count, dtype = write(run, recipe, model, arrays, draft)
        if form == "transformers":
            card = model_card(run, step, weights, hub_folders.head_of(run))
            files.write_text(draft / "README.md", card)
        return {"arrays": count, "difference": check_folder(run, step, arrays, draft, dtype)}


def _write_program(
    trained: TrainedModel,
    arrays: HostWeights,
    form: str,
    function: str | None,
    settings: Mapping[str, Any],
    out: Path,
    origin: Mapping[str, str],
) -> dict[str, Any]:
    weights = jax.device_put(check_weights(trained.network, arrays, trained.recipe))
    if function:
        exported = program.calling(trained, weights, function, settings)
    else:
        exported = program.predicting(trained, weights)
    if form == "jax":
        with _drafting(out) as draft:
            return {"difference": write_jax(exported, draft), "inputs": list(exported.forms)}
    from trainer.core.tools.export.onnx_file import write_onnx

    with files.replacing(out) as draft:
        difference, inputs = write_onnx(exported, draft, origin)
    return {"difference": difference, "inputs": inputs}


@contextmanager
def _drafting(out: Path) -> Iterator[Path]:
    """A hidden folder in `out`, whose files move up if all goes well."""
    is_new = not out.exists()
    draft = out / ".partial"
    try:
        with files.writing(out):
            draft.mkdir(parents=True)
            yield draft
            for file in draft.iterdir():
                file.rename(out / file.name)
        is_new = False
    finally:
        shutil.rmtree(out if is_new else draft, ignore_errors=True)
