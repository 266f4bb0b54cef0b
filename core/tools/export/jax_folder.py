"""`--format jax`: a serialized StableHLO program, its weights, and a few lines that run it."""

import json
import runpy
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config.errors import InputError
from trainer.core.engine.host import files, notices
from trainer.core.tools.export.program import Program


def write_jax(program: Program, folder: Path) -> float:
    """Returns how far the written model is from the run's."""
    notices.import_extra("flatbuffers", "--format jax")
    weights = {  # NumPy's files cannot hold bfloat16.
        name: np.asarray(array, np.float32 if array.dtype == jnp.bfloat16 else None)
        for name, array in program.weights.items()
    }
    (rows,) = jax.export.symbolic_shape("rows")
    batch = {n: jax.ShapeDtypeStruct((rows, *f.shape), f.dtype) for n, f in program.forms.items()}
    # Mapped over the rows, so that the model's own code never meets a symbolic size.
    mapped = jax.jit(jax.vmap(program.function, (None, 0)))
    try:
        with _without_file_names():
            exported = jax.export.export(mapped, platforms=["cpu", "cuda", "tpu"])(weights, batch)
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"--format jax: it cannot be exported: {files.reason(error)}") from None
    inputs = {
        name: {"shape": form.shape, "dtype": form.dtype.name}
        | ({"categories": program.categories[name]} if name in program.categories else {})
        for name, form in program.forms.items()
    }
    (folder / "model.jax").write_bytes(exported.serialize())
    about = {"inputs": inputs, "classes": program.classes, "offsets": program.offsets}
    (folder / "model.json").write_text(json.dumps(about))
    np.savez(folder / "weights.npz", allow_pickle=False, **weights)
    shutil.copyfile(Path(__file__).with_name("loader.py"), folder / "model.py")
    predict = runpy.run_path(str(folder / "model.py"))["predict"]
    return max(
        program.expected.difference(predict(program.given(rows)), rows)
        for rows in (slice(1), slice(None))
    )


@contextmanager
def _without_file_names() -> Iterator[None]:
    """JAX notes in a program the path of each Python file that took part in tracing it."""
    option = "jax_hlo_source_file_canonicalization_regex"
    before = getattr(jax.config, option)
    jax.config.update(option, ".*/")
    try:
        yield
    finally:
        jax.config.update(option, before)
