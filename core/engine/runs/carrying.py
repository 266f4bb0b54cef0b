"""A fork's first state, from all of a checkpoint's arrays that still have a meaning."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial

import jax

from trainer.config.errors import InputError
from trainer.core.engine.assembly import forks
from trainer.core.engine.assembly.carrying import Sorted, say_groups, sort_arrays
from trainer.core.engine.assembly.experiment import Experiment, assemble
from trainer.core.engine.assembly.first_weights import teachers_weights, training_too
from trainer.core.engine.assembly.resolve import resolve
from trainer.core.engine.host import notices
from trainer.core.engine.learner.state import to_leaves
from trainer.core.engine.parameters import lora
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.runs.plan import Plan
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.engine.storage.weights import section


class Carrying:
    """What becomes of each array. It is decided, or refused, before anything is written."""

    def __init__(self, run: StoredRun, checkpoint: Checkpoint, plan: Plan) -> None:
        self._run = run
        self._plan = plan
        self._wanted = to_leaves(plan.shapes)
        stored = {name: tuple(form["shape"]) for name, form in checkpoint.arrays.items()}
        stored = {name: shape for name, shape in stored.items() if not name.startswith("averaged/")}
        wanted = {n: tuple(form["shape"]) for n, form in arrays.describe(self._wanted).items()}
        lost = [name for name in stored if name.startswith("model/") and name not in wanted]
        self._merges = forks.must_merge_adapters(run.recipe, plan.experiment.recipe, lost)
        sources = forks.meaningful(stored, wanted, run.recipe, plan.experiment)
        self._sources = {
            n: s for n, s in sources.items() if not (self._merges and lora.is_adapter(n))
        }
        self.sorted = self._consistent(stored, wanted)
        if not any(name.startswith("model/") for name in (*self.sorted.kept, *self.sorted.grown)):
            raise InputError(
                "Nothing can be carried: no array of the new model has the name of an old one and "
                "room for it. Start a new run, and rename the weights with [warm_start]."
            )

    def _consistent(
        self, stored: dict[str, tuple[int, ...]], wanted: dict[str, tuple[int, ...]]
    ) -> Sorted:
        """A new weight's other arrays are new too, and so is all of a changed carry."""
        found = sort_arrays(stored, wanted, self._sources)
        fresh = tuple(
            name.removeprefix("model") for name in found.made if name.startswith("model/")
        )
        followers = [name for name in wanted if name.startswith(("optimizer/", "targets/"))]
        void = [n for n in followers if re.sub(r"#\d+$|/gaps$|/clock$", "", n).endswith(fresh)]
        if any(name.startswith("carry") for name in (*found.made, *found.grown)):
            void += [name for name in wanted if name.startswith("carry")]
        for name in found.grown:  # These have several values side by side in each row.
            is_packed = "/rows/" in name or name.endswith("/gaps")
            void += [name] * (is_packed and stored[self._sources[name]][1:] != wanted[name][1:])
            void += [name] * ("/float32/" in name)
        teachers = tuple(
            f"targets/{name}/" for name in self._plan.experiment.learner.model_and_task.teachers
        )
        self._sources = {
            n: s for n, s in self._sources.items() if n not in void or n.startswith(teachers)
        }
        return sort_arrays(stored, wanted, self._sources)

    def amended(self, step: int) -> Experiment:
        """The experiment, with all that is new trained, and counting its updates from here."""
        experiment = self._plan.experiment
        random = [*self.sorted.made, *self.sorted.grown]
        trained = training_too(experiment, [name.removeprefix("model/") for name in random])
        carried = [re.sub(r"#\d+$", "", n) for n in self._sources if n.startswith("optimizer/")]
        before = self._run.metadata.trained_since
        since = {}
        for name in trained.learner.optimizer.names:
            has_state = any(each.endswith(f"/{name}") for each in carried)
            since[name] = before.get(name, 0) if has_state else step
        since = {name: began for name, began in since.items() if began}
        if since == trained.past.trained_since:
            return trained
        with notices.hushed():
            past = replace(trained.past, trained_since=since)
            return assemble(resolve(trained.recipe), past, trained.layout)

    def say(self, step: int) -> None:
        kept, grown, made, dropped = self.sorted
        title = (
            f"The state of step {step}"
            + ", with its adapters merged into their layers" * self._merges
        )
        say_groups(
            f"{title}:", {"kept": kept, "grown": grown, "made afresh": made, "dropped": dropped}
        )

    def read_weights(self, checkpoint: Checkpoint) -> None:
        """Have the plan start from these, and from the rest of the checkpoint when it does."""
        experiment = self._plan.experiment
        taken = [*self.sorted.kept, *self.sorted.grown]
        model = lora.merged(
            section(checkpoint, "model"), self._run.lora_scale if self._merges else None
        )
        model = {name: array for name, array in model.items() if f"model/{name}" in taken}
        known = {name.split("/")[1] for name in taken if name.startswith("targets/")}
        self._weights = {"model": model, **teachers_weights(experiment, known)}

    def hand_over(self, checkpoint: Checkpoint) -> None:
        self._plan.carry(self._weights, partial(self._rest, checkpoint))
        self._weights = {}

    def _rest(self, checkpoint: Checkpoint) -> Weights:
        replicated = self._plan.experiment.layout.replicated
        names = [n for n in (*self.sorted.kept, *self.sorted.grown) if not n.startswith("model/")]
        like = {}
        for name in names:
            form = checkpoint.arrays[self._sources[name]]
            is_kept = name in self.sorted.kept
            grown = jax.ShapeDtypeStruct(form["shape"], form["dtype"], sharding=replicated)
            like[self._sources[name]] = self._wanted[name] if is_kept else grown
        restored = arrays.restore(checkpoint, like)
        # Two groups may take their counts from one, and an array can be donated only once.
        uses = Counter(map(self._sources.get, names))
        taken = {name: restored[self._sources[name]] for name in names}
        return {n: a.copy() if uses[self._sources[n]] > 1 else a for n, a in taken.items()}
