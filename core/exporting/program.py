"""What is exported: a function of one example, with rows to try it on and the right results."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config.errors import InputError, RunError, listing
from trainer.config.overrides import flatten
from trainer.core.assembly import plugins
from trainer.core.assembly.arguments import bind, parameters_of
from trainer.core.inference.predictor import Predictor
from trainer.core.inference.trained import TrainedModel, data_kind
from trainer.core.parameters.network import Weights
from trainer.core.protocols.data import Arrays, Preprocesses, Preprocessing
from trainer.core.protocols.spec import Batch, DataSpec
from trainer.core.protocols.task import Decides

SEED = "seed"
_EXAMPLES = 5
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Program:
    """A model or a function, with its weights.

    Attributes:
        function: From the weights and one example's inputs, without a batch axis, to its outputs.
        examples: Rows of each input. Those named in `categories` are text, and reach it as ids.
        classes: The names for which the output "prediction" gives a number, if it does.
        expected: The outputs for the `examples`, as the run itself gives them.
        is_seeded: Whether the input "seed" is what it draws random numbers from.
    """

    function: Callable[[Weights, Batch], Batch]
    weights: Weights
    examples: Arrays
    categories: Mapping[str, Mapping[str, int]]
    classes: Sequence[str]
    expected: Arrays
    is_seeded: bool = False

    @property
    def forms(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(
                a.shape[1:], np.int32 if name in self.categories else a.dtype
            )
            for name, a in self.examples.items()
        }

    def difference(self, outputs: Arrays, rows: slice) -> float:
        """The largest, relative to outputs of over 1. It raises if that is too large."""
        found = []
        for name, whole in self.expected.items():
            expected = whole[rows].astype(float)
            gaps = np.abs(outputs[name].astype(float) - expected)
            gaps = np.where(np.isnan(expected) & np.isnan(outputs[name]), 0, gaps)
            found.append(gaps.max() / max(np.nanmax(np.abs(whole), initial=0), 1))
        if not (largest := float(np.max(found))) <= _TOLERANCE:
            raise RunError(
                f"The export differs from the model by {largest:.2g}, so none is written."
            )
        return largest


def predicting(trained: TrainedModel, weights: Weights) -> Program:
    """It gives what `predict` does."""
    predictor = Predictor(trained, weights)
    kind = data_kind(trained.run)
    schema = trained.data_schema
    reading = Preprocessing(_made_up(schema.spec), dict, {})
    if isinstance(kind, Preprocesses):
        reading = kind.preprocessing(schema)
    if clash := {"prediction", "probabilities"} & set(reading.examples):
        raise InputError(f"The input {clash.pop()!r} has the name of one of an export's outputs.")
    arrays = next(iter(predictor.read(dict(reading.examples)).parts))[1]
    outputs = predictor.outputs(arrays)
    is_classes = predictor.label == "classes"
    center, one = predictor.decode(np.array([0.0, 1.0])) if predictor.label == "values" else (0, 1)

    def named(output: Any) -> dict[str, Any]:
        if is_classes:
            return {"probabilities": output}
        output = output * float(one - center) + float(center)
        return {"prediction": output[:, 0] if output.shape[1:] == (1,) else output}

    def function(weights: Weights, example: Batch) -> Batch:
        batch = reading.encode({name: array[None] for name, array in example.items()})
        output = predictor.apply(weights, batch)[0]
        results = named(output)
        return {n: a[0] for n, a in (results | (decided(output) if is_classes else {})).items()}

    def decided(output: Any) -> dict[str, Any]:
        task = predictor.task
        return {
            "prediction": task.decide(output) if isinstance(task, Decides) else output.argmax(-1)
        }

    names = predictor.decode(np.arange(outputs.shape[-1])) if is_classes else ()
    classes = [str(name) for name in names]
    return Program(function, weights, reading.examples, reading.categories, classes, named(outputs))


def calling(
    trained: TrainedModel, weights: Weights, name: str, settings: Mapping[str, Any]
) -> Program:
    """A plug-in's `function(model, ...)`, for one seed and one example at a time."""
    found = _find_function(trained, name)
    asked = list(parameters_of(found))
    arrays = _made_up(trained.data_schema.spec)
    examples = {n: a for n, a in arrays.items() if n in asked[1:] or "batch" in asked[1:]}
    if "key" in asked:
        examples[SEED] = np.arange(_EXAMPLES, dtype=np.uint32)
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
        rows = [compiled(weights, {n: a[i] for n, a in examples.items()}) for i in range(_EXAMPLES)]
    except jax.errors.JAXTypeError as error:
        raise InputError(
            f"--function {name}: only JAX code can be exported. {str(error).splitlines()[0]}"
        ) from None
    expected = jax.tree.map(lambda *arrays: np.stack(arrays), *rows)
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


def _made_up(spec: DataSpec) -> Arrays:
    random = np.random.default_rng(0)
    arrays = {}
    for name, form in spec.example.items():
        shape = (_EXAMPLES, *form.shape)
        if jnp.issubdtype(form.dtype, jnp.floating):
            arrays[name] = random.random(shape).astype(np.float32)
        elif name == "ids" and form.shape == (len(spec.vocabularies),):
            arrays[name] = random.integers(list(spec.vocabularies.values()), size=shape, dtype="i")
        else:
            top = 256 if form.dtype == np.uint8 else 2
            arrays[name] = random.integers(top, size=shape).astype(form.dtype)
    return {name: a for name, a in arrays.items() if name not in ("y", "weight", "segments")}
