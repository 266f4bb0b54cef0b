"""A stored run as a model again."""

import jax

from trainer.config.errors import InputError, RecipeError, listing
from trainer.config.recipe import in_recipe
from trainer.config.schema import Recipe
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly.data import is_data_kind, read_data, serving_kind
from trainer.core.engine.assembly.resolve import resolve_model, task_defaults
from trainer.core.engine.data.mixture import Mixture
from trainer.core.engine.devices.sharding import hardware_of
from trainer.core.engine.parameters.lora import is_adapter
from trainer.core.engine.parameters.network import PORTABLE, Network, Weights
from trainer.core.engine.parameters.nf4 import stored_form
from trainer.core.engine.protocols.data import (
    DataKind,
    DecodesLabels,
    HasColumns,
    HasText,
    ReadsInputs,
)
from trainer.core.engine.protocols.model import HostWeights
from trainer.core.engine.protocols.text import TextCodec
from trainer.core.engine.storage.stored import Step, StoredRun


class TrainedModel:
    """The model that a run had at `step`, traced from its own files with no training data read.

    If it `is_portable`, it computes in float32 and with no kernel of this machine's.
    """

    def __init__(self, run: StoredRun, step: int, is_portable: bool = False) -> None:
        self.run = run
        self.step = step
        self.data_schema = run.data_schema
        run.report_changes()
        with in_recipe(run.source):
            self.recipe, self.model, _ = resolve_model(run.recipe_at(step))
            spec = self.data_schema.spec
            precision = PORTABLE if is_portable else self.recipe.run.precision
            hardware = None if is_portable else hardware_of(jax.local_devices()[0])
            self.network = components.build_network(
                self.model, spec, precision, self.recipe.lora, hardware
            )

    @classmethod
    def load(
        cls, run: StoredRun, weights: str | None, step: Step
    ) -> tuple["TrainedModel", Weights]:
        """The model and its weights, on a device, that `--weights` and `--step` pick."""
        checkpoint, arrays = run.weights(weights, step, packed=True)
        trained = cls(run, checkpoint.step)
        return trained, jax.device_put(check_weights(trained.network, arrays, trained.recipe))


def check_weights(network: Network, weights: HostWeights, recipe: Recipe) -> HostWeights:
    """The weights, if they are the ones that the model's code now asks for."""
    shapes = {name: array.shape for name, array in weights.items()}
    wanted = {p.name: (p.shape, stored_form(p).shape) for p in network.parameters}
    unlike = [name for name in wanted if shapes.get(name) not in wanted[name]]
    # A blend of adapters may have twice their rank.
    if unlike := [name for name in unlike if not (is_adapter(name) and name in shapes)]:
        raise InputError(
            f"The model's code no longer matches the stored weights, in {listing(unlike, 5)}. "
            f"Has {recipe.model.kind} changed?"
        )
    return weights


def data_kind(run: StoredRun) -> DataKind | None:
    """The run's kind of data, if it imports here and has a part that serves a trained model."""
    if not (run.recipe.data and can_import(run, "data")):
        return None
    factory = components.find("data", str(run.recipe.data.kind))
    has_part = isinstance(factory, ReadsInputs | DecodesLabels | HasColumns | HasText)
    if not ((has_part or factory is Mixture) and is_data_kind(factory)):
        return None  # Building it might import the user's own data set, to no purpose.
    with in_recipe(run.source):
        suggested = task_defaults(run.recipe) if factory is Mixture else {}
        return serving_kind(read_data(run.recipe.data, suggested, {}))


def text_codec(run: StoredRun) -> TextCodec | None:
    kind = data_kind(run)
    return kind.text_codec(run.data_schema) if isinstance(kind, HasText) else None


def can_import(run: StoredRun, table: str) -> bool:
    """A model may be served without the packages that its data or its loss needed."""
    settings = getattr(run.recipe, table)
    try:
        return bool(settings and components.find(table, settings.kind))
    except (RecipeError, ImportError):
        return False
