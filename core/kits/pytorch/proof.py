"""Before a run's first step, its model is compared with eager PyTorch's. A success is cached."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax

from trainer.core.engine.assembly.run import Run
from trainer.core.engine.data.cache import cached_json
from trainer.core.engine.host import files, notices
from trainer.core.engine.protocols.model import Adaptable, Cached, HostWeights

_PACKAGES = ("jax", "jaxlib", "flax", "torch", "torchax", "transformers", "sentence-transformers")


def check_model(run: Run, weights: Callable[[], HostWeights]) -> None:
    """`weights` gives those that the run loads. On a later launch PyTorch may not be imported."""
    arguments = run.recipe.model.arguments
    module = getattr(run.network.adapter, "module", None)
    if hasattr(run.network.adapter, "calls"):
        name = "prove_transformers" if "architecture" in arguments else "prove_module"
        classes = {type(layer) for layer in module.modules()}  # type: ignore[union-attr]
    elif _is_decoder(run.model.factory) and arguments.get("pretrained"):
        if arguments.get("ignore_config") or not (find_spec("torch") and find_spec("transformers")):
            return
        name = "prove_decoder"
        classes = set()
    else:
        return

    def prove() -> bool:
        notices.say("Comparing the model with PyTorch's, which is done once.")
        with jax.default_matmul_precision("highest"):
            getattr(import_module(f"{__package__}.references"), name)(run, weights)
        return True

    here = Path(__file__).parent
    sources: set[Any] = {*here.glob("*.py"), *here.with_name("language").glob("models/*.py")}
    sources |= {getattr(inspect.getmodule(each), "__file__", None) for each in classes}
    sources |= {getattr(inspect.getmodule(run.model.factory), "__file__", None)}
    recipe = run.recipe.as_dict()
    key = {
        "code": sorted(
            files.sha256(Path(file)) for file in sources if file and Path(file).is_file()
        ),
        "recipe": [recipe["model"], recipe["task"].get("kind"), recipe["run"]["precision"]],
        "data": [str(run.data.schema.spec.example), run.data.schema.encoder],
        "hardware": str(replace(run.layout.hardware, mesh=None, is_fused=False)),
        "versions": [each.version for n in _PACKAGES for each in metadata.distributions(name=n)],
    }
    cached_json("proof", key, prove, lambda: None)


def _is_decoder(model: object) -> bool:
    """A language model of our own that is a copy of one of transformers'."""
    return isinstance(model, Adaptable) and isinstance(model, Cached)
