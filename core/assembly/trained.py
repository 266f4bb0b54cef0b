"""A stored run as a model again."""

from dataclasses import dataclass

from trainer.config import schema
from trainer.config.errors import InputError, in_recipe, listing
from trainer.core.assembly import components
from trainer.core.assembly.arguments import Bound
from trainer.core.assembly.stored import StoredRun
from trainer.core.network import Network
from trainer.core.storage.weights import HostWeights


@dataclass(frozen=True)
class Rebuilt:
    """A run's model, traced from its own recipe and plug-in copies, with no training data read."""

    recipe: schema.Recipe
    model: Bound
    network: Network

    def check(self, weights: HostWeights) -> HostWeights:
        """The weights, if they are the ones that the model's code now asks for."""
        shapes = {name: array.shape for name, array in weights.items()}
        if unlike := [p.name for p in self.network.parameters if shapes.get(p.name) != p.shape]:
            raise InputError(
                f"The model's code no longer matches the stored weights, in {listing(unlike, 5)}. "
                f"Has {self.recipe.model.kind} changed?"
            )
        return weights


def rebuild(run: StoredRun) -> Rebuilt:
    recipe = run.recipe.model_copy(deep=True)
    run.report_changed_plugins()
    with in_recipe(run.folder.recipe):
        model = components.read_model(recipe)
        return Rebuilt(
            recipe, model, components.build_network(model, run.fitted.spec, recipe.run.precision)
        )
