"""What is exported: a function of one example, with rows to try it on and the right results."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from trainer.config.errors import InputError, listing
from trainer.config.overrides import flatten
from trainer.core.engine.assembly import plugins
from trainer.core.engine.assembly.arguments import bind, parameters_of
from trainer.core.engine.data.labels import needs_float64
from trainer.core.engine.inference.predictor import Predictor
from trainer.core.engine.inference.trained import TrainedModel, data_kind
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.protocols.data import Arrays, Preprocesses, Preprocessing
from trainer.core.engine.protocols.spec import Batch
from trainer.core.tools.export.comparison import Expected, example_rows

SEED = "seed"
_CALLS = 5  # The examples that a function is tried on.


@dataclass(frozen=True)
class Program:
    """A model or a function, with its weights.

    Attributes:
        function: From the weights and one example's inputs, without a batch axis, to its outputs.
        examples: Rows of each input. Those named in `categories` are text, and reach it as ids.
        classes: The names for which the output "prediction" gives a number, if it does.
        is_seeded: Whether the input "seed" is what it draws random numbers from.
        offsets: For each input and output that is float64, a number that `function` works without,
            so that float32 holds the rest.
    """

    function: Callable[[Weights, Batch], Batch]
    weights: Weights
    examples: Arrays
    categories: Mapping[str, Mapping[str, int]]
    classes: Sequence[str]
    expected: Expected
    is_seeded: bool = False
    offsets: Mapping[str, float] = field(default_factory=dict)

    @property
    def forms(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Those of the inputs of `function`."""
        dtypes = dict.fromkeys(self.categories, "int32")
        return {
            name: jax.ShapeDtypeStruct(
                array.shape[1:], jax.dtypes.canonicalize_dtype(dtypes.get(name, array.dtype))
            )
            for name, array in self.examples.items()
        }

    def given(self, rows: slice) -> Arrays:
        """These examples, in the dtypes that the export takes."""
        dtypes = dict.fromkeys(self.categories, "object") | dict.fromkeys(self.offsets, "float64")
        return {
            name: self.examples[name][rows].astype(dtypes.get(name, form.dtype))
            for name, form in self.forms.items()
        }


def predicting(trained: TrainedModel, weights: Weights) -> Program:
    """It gives what `predict` does."""
    predictor = Predictor(trained, weights)
    kind = data_kind(trained.run)
    if isinstance(kind, Preprocesses):
        reading = kind.preprocessing(trained.data_schema)
    else:
        reading = Preprocessing(_inputs_among(example_rows(trained), predictor, weights), dict, {})
    if clash := {"prediction", "probabilities"} & set(reading.examples):
        raise InputError(f"The input {clash.pop()!r} has the name of one of an export's outputs.")
    parts = predictor.read(dict(reading.examples)).parts
    outputs = np.concatenate([predictor.outputs(arrays) for _, arrays in parts])
    expected = Expected.of(predictor, outputs)
    offsets = dict(reading.offsets)
    if needs_float64(expected.center, expected.scale):
        offsets["prediction"] = expected.center

    def function(weights: Weights, example: Batch) -> Batch:
        batch = reading.encode({name: array[None] for name, array in example.items()})
        output = predictor.apply(weights, batch)[0]
        if predictor.label == "classes":
            return {"probabilities": output[0], "prediction": predictor.decide(output)[0]}
        if predictor.label == "values":
            output = output * expected.scale + (expected.center - offsets.get("prediction", 0))
        return {"prediction": output[0, 0] if output.shape[1:] == (1,) else output[0]}

    names = predictor.decode(np.arange(outputs.shape[-1])) if predictor.label == "classes" else ()
    classes = [str(name) for name in names]
    return Program(
        function, weights, reading.examples, reading.categories, classes, expected, offsets=offsets
    )


def _inputs_among(arrays: Arrays, predictor: Predictor, weights: Weights) -> Arrays:
    """Without those that only training reads, such as a policy's own actions."""
    jaxpr = jax.make_jaxpr(lambda batch, weights: predictor.apply(weights, batch))(arrays, weights)
    used = {id(atom) for equation in jaxpr.eqns for atom in equation.invars}
    variables = dict(zip(sorted(arrays), jaxpr.jaxpr.invars, strict=False))
    return {n: a for n, a in arrays.items() if n in ("x", "ids") or id(variables[n]) in used}


def calling(
    trained: TrainedModel, weights: Weights, name: str, settings: Mapping[str, Any]
) -> Program:
    """A plug-in's `function(model, ...)`, for one seed and one example at a time."""
    found = _find_function(trained, name)
    asked = list(parameters_of(found))
    wanted = [n for n in trained.data_schema.spec.example if {n, "batch"} & set(asked[1:])]
    arrays = example_rows(trained) if wanted else {}
    examples = {n: a[np.arange(_CALLS) % len(a)] for n, a in arrays.items() if n in wanted}
    if "key" in asked:
        examples[SEED] = np.arange(_CALLS, dtype=np.uint32)
    if not examples:
        raise InputError(f"--function {name}: it takes no `key`, `batch` or array of the data.")
    given = ({"count": 1} if "count" in asked else {}) | dict(settings)
    bound = bind(found, given, name, supplied=[asked[0], "key", "batch", *examples])

    def function(weights: Weights, example: Batch) -> Batch:
        batch = {n: array[None] for n, array in example.items() if n != SEED}
        offered = {"batch": batch, **batch, "key": jax.random.key(example.get(SEED, 0))}
        model = trained.network.bind(weights, jax.random.key(0))
        result = bound.partial(model, **{n: v for n, v in offered.items() if n in asked[1:]})
        results = result if isinstance(result, Mapping) else {"output": result}
        if not all(isinstance(each, jax.Array) for each in results.values()):
            raise InputError(f"--function {name}: it must return an array, or a dict of them.")
        return {n: a[0] if a.shape[:1] == (1,) else a for n, a in results.items()}

    compiled = jax.jit(function)
    try:
        rows = [compiled(weights, {n: a[i] for n, a in examples.items()}) for i in range(_CALLS)]
    except jax.errors.JAXTypeError as error:
        raise InputError(
            f"--function {name}: only JAX code can be exported. {str(error).splitlines()[0]}"
        ) from None
    expected = Expected(jax.tree.map(lambda *arrays: np.stack(arrays), *rows))
    return Program(function, weights, examples, {}, (), expected, is_seeded="key" in asked)


def _find_function(trained: TrainedModel, name: str) -> Callable[..., Any]:
    kinds = [v for k, v in flatten(trained.recipe.as_dict()).items() if k.endswith(".kind")]
    places = list(dict.fromkeys(kind.rpartition(":")[0] for kind in kinds if ":" in str(kind)))
    file, _, attribute = name.rpartition(":")
    for place in places:
        if place.endswith(file):
            try:
                found = plugins.resolve(f"{place}:{attribute}", "--function")
            except InputError:
                continue
            if callable(found) and not inspect.isclass(found):
                return found
    where = listing(place.rpartition("/")[2] for place in places) or "none"
    raise InputError(f"--function {name}: no plug-in of the run has it. Its plug-ins: {where}.")
