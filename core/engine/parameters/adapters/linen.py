"""A Flax Linen module as an NNX one."""

import dataclasses
import inspect
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
from flax import linen, nnx
from flax.errors import ModifyScopeVariableError

from trainer.config.errors import RecipeError, listing
from trainer.core.engine.protocols.model import KEY_NAMES, call_parameters, mode_arguments
from trainer.core.engine.protocols.spec import DataSpec, batch_of


class LinenModel(nnx.bridge.ToNNX):
    """Initializes the module on an example, and tells it when it is being trained.

    Linen has no mode of its own, so the mode goes to an argument of `__call__` or a field
    with a name such as `train`.

    Args:
        inputs: The arguments to initialize it on, or the data's form to find them in by name.
    """

    def __init__(self, module: Any, inputs: DataSpec | tuple | dict, rngs: nnx.Rngs) -> None:
        super().__init__(module, nnx.Rngs(params=rngs.params(), dropout=rngs.dropout()))
        self.to_nnx__training = False  # The bridge takes any other name for a Linen variable.
        self.to_nnx__dtype: Any = None
        self.to_nnx__held: tuple[str, ...] = ()
        self.to_nnx__collections: tuple[tuple[str, ...], tuple[str, ...]] = (), ()
        given = self._example(inputs) if isinstance(inputs, DataSpec) else inputs
        self.lazy_init(*given) if isinstance(given, tuple) else self.lazy_init(**given)
        call = vars(self).pop("to_nnx__call")
        self.to_nnx__collections = call.kept, call.sowing

    @property
    def call_parameters(self) -> dict[str, inspect.Parameter]:
        return dict(call_parameters(self.to_nnx__module))

    @property
    def sown(self) -> dict[str, Any]:
        """By collection, what the last call has sown."""
        return vars(self)["to_nnx__call"].sown

    def _example(self, spec: DataSpec) -> dict[str, Any]:
        example = {name: jnp.zeros(a.shape, a.dtype) for name, a in batch_of(spec, 1).items()}
        asked = {n: p for n, p in self.call_parameters.items() if p.kind is not p.VAR_KEYWORD}
        first = next(iter(asked), "x")
        if "x" in example and first not in example:
            example[first] = example.pop("x")
        required = [
            n for n, p in asked.items() if p.default is p.empty and p.kind is not p.VAR_POSITIONAL
        ]
        required = [n for n in required if not (mode_arguments([n], True) or n in KEY_NAMES)]
        if lacking := [name for name in (first, *required) if name not in example]:
            raise RecipeError(
                f"model.kind: __call__ takes {lacking[0]!r}, but the data has "
                f"{listing(spec.example)}. Name a function that returns the module and example "
                "arguments, such as `Net(), (jnp.zeros((1, 8)), jnp.zeros(1))`."
            )
        rest = [name for name in (*required, "ids") if name != first and name in asked]
        return {"x": example[first]} | {n: example[n] for n in rest if n in example}

    def train(self, **attributes: Any) -> None:
        self._set_mode(True)

    def eval(self, **attributes: Any) -> None:
        self._set_mode(False)

    def hold(self, path: tuple[Any, ...], layers: Collection[str]) -> None:
        """Keep these BatchNorm layers, named from the model's root, on their running statistics."""
        self.to_nnx__held = tuple(
            name.removeprefix("/".join([*map(str, path), ""])) for name in layers
        )

    def _set_mode(self, training: bool) -> None:
        self.to_nnx__training = training
        module = self.to_nnx__module
        fields = [
            field.name
            for field in dataclasses.fields(module)
            if getattr(module, field.name) is not None
        ]
        mode: dict[str, Any] = mode_arguments(fields, training)
        self.to_nnx__module = module.clone(**mode)

    def _intercept(self, call: Any, arguments: Any, named: Any, context: Any) -> Any:
        layer = context.module
        if self.to_nnx__dtype and getattr(layer, "dtype", False) is None:
            # As for NNX's layers, and for the same reasons.
            is_lookup = isinstance(layer, linen.Embed) and context.method_name == "__call__"
            object.__setattr__(layer, "dtype", jnp.float32 if is_lookup else self.to_nnx__dtype)
            try:
                result = self._intercept(call, arguments, named, context)
            finally:
                object.__setattr__(layer, "dtype", None)
            return result.astype(self.to_nnx__dtype) if is_lookup else result
        is_norm = isinstance(layer, linen.BatchNorm) and context.method_name == "__call__"
        if is_norm and "/".join(layer.path) in self.to_nnx__held:
            object.__setattr__(layer, "use_running_average", None)  # It refuses to be told twice.
            return call(*arguments[:1], **named | {"use_running_average": True})
        return call(*arguments, **named)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        asked = list(self.call_parameters)
        training = self.to_nnx__training
        if not args and "x" in kwargs and "x" not in asked[1:]:
            args = (kwargs.pop("x"),)
        if "ids" not in asked or kwargs.get("ids", 0) is None:
            kwargs.pop("ids", None)
        given: dict[str, Any] = mode_arguments(asked[len(args) :], training)
        for name, wanted in list(self.call_parameters.items())[len(args) :]:
            if name in KEY_NAMES and wanted.default is wanted.empty and name not in kwargs:
                given[name] = self.to_nnx__rngs.dropout()  # type: ignore[union-attr]
        if training:
            given["mutable"] = ["batch_stats", *self.to_nnx__collections[0]]
        # Through vars, as NNX refuses to set an attribute inside the caller's vmap or scan.
        call = _Call(self.to_nnx__module, *self.to_nnx__collections)
        vars(self).update(to_nnx__module=call, to_nnx__call=call)
        try:
            with linen.intercept_methods(self._intercept):
                return super().__call__(*args, **(given | kwargs))
        finally:
            vars(self).update(to_nnx__module=call.module)


class _Call:
    """Stands in for the module during one call, to keep what it sows out of the model's state.

    Attributes:
        kept, sowing: The collections that are state, beside the parameters, and those that are not.
    """

    def __init__(self, module: Any, kept: tuple[str, ...], sowing: tuple[str, ...]) -> None:
        self.module = module
        self.kept = kept
        self.sowing = sowing
        self.sown: dict[str, Any] = {}

    def init_with_output(self, *arguments: Any, **named: Any) -> tuple[Any, Any]:
        def note(call: Any, arguments: Any, named: Any, context: Any) -> Any:
            object.__setattr__(context.module, "sow", lambda col, *_, **__: sowing.add(col))
            return call(*arguments, **named)

        sowing: set[str] = set()
        with linen.intercept_methods(note):
            output, variables = self.module.init_with_output(*arguments, **named)
        self.kept = tuple(name for name in variables if name != "params")
        self.sowing = tuple(sorted(sowing - set(variables)))
        return output, variables

    def apply(self, *arguments: Any, mutable: Any, **named: Any) -> Any:
        asked = [mutable] if isinstance(mutable, str) else mutable or []
        if not isinstance(asked, list | tuple):
            return self.module.apply(*arguments, mutable=mutable, **named)
        sowing = [name for name in self.sowing if name not in asked]
        try:
            output, changed = self.module.apply(*arguments, mutable=[*asked, *sowing], **named)
        except ModifyScopeVariableError:  # It writes even in evaluation, where that is dropped.
            output, changed = self.module.apply(*arguments, mutable=[*self.kept, *sowing], **named)
        self.sown = {name: changed[name] for name in self.sowing if name in changed}
        updates = {name: changed[name] for name in asked if name in changed}
        return output if mutable is False else (output, updates)
