"""What a run's compiled programs need of a device's memory, and the micro-batches that fit it."""

import bisect
from functools import cache, cached_property

import jax

from trainer.config.errors import RunError
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.compile.strides import compile_all
from trainer.core.engine.devices import cluster, memory
from trainer.core.engine.host import notices
from trainer.core.engine.host.memory import memory_of
from trainer.core.engine.learner.state import to_leaves
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.writer import check_disk_space


class Footprint:
    """A run's bytes on each device. A program is compiled when its figure is first asked for."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.state = memory.device_bytes(run.programs.shapes)

    @cached_property
    def steps(self) -> list[jax.stages.Compiled]:
        with memory.memory_may_run_out():
            return compile_all(self.run.programs.compile, self.run.programs.steps.programs)

    @cached_property
    def evaluations(self) -> list[jax.stages.Compiled]:
        return [
            self.run.programs.compile_other(traced)
            for traced in self.run.programs.trace_evaluations()
        ]

    @property
    def step(self) -> int:
        """What a step takes beside the state: its gradients and activations."""
        return max(map(_temporary_bytes, self.steps))

    @property
    def evaluation(self) -> int:
        return max(map(_temporary_bytes, self.evaluations), default=0)

    @property
    def peak(self) -> int:
        return self.state + max(self.step, self.evaluation)

    def fits(self, available: int) -> bool:
        room = available - self.state
        return room >= 0 and self.step <= room and self.evaluation <= room


def _temporary_bytes(program: jax.stages.Compiled) -> int:
    return getattr(program.memory_analysis(), "temp_size_in_bytes", 0)


def fewest_microbatches(run: Run, available: int, least: int = 1) -> Footprint | None:
    """The run with the fewest micro-batches that fit in so many bytes, if any do."""
    rows = run.settings.batch_size // run.layout.shards
    counts = [count for count in range(least, rows + 1) if rows % count == 0]

    @cache
    def footprint(count: int) -> Footprint:
        return Footprint(run.with_microbatches(count))

    def fits(count: int) -> bool:
        return footprint(count).fits(available)

    # One micro-batch needs no sum of gradients. From two on, more always take less memory.
    if counts[:1] == [1] and fits(1):
        return footprint(1)
    if not (counts and fits(counts[-1])):
        return None
    return footprint(counts[bisect.bisect_left(counts, True, key=fits)])


def sized(run: Run) -> Run:
    """The run, with a number in place of `microbatches = "auto"` for this machine's devices."""
    if not run.settings.finds_microbatches:
        return run
    devices = run.layout.devices
    own = next(device for device in devices if device.process_index == jax.process_index())
    limits = cluster.gather(memory_of(own), cluster.PATIENCE)
    if None in limits:
        raise RunError("run.microbatches: this device does not report its memory. Give a number.")
    found = fewest_microbatches(run, min(limits))
    if found is None:
        raise RunError(
            f"Out of memory: no number of micro-batches fits in {notices.size_text(min(limits))}. "
            "Try a lower eval.batch_size, model.remat = true for a transformer, run.precision = "
            '"bfloat16", devices.sharding = "fsdp" on more devices, or a smaller model.'
        )
    count = found.run.learner.microbatches
    notices.say(f"run.microbatches = {count} is the fewest that fit.")
    return found.run


def check_space(run: Run, folder: RunFolder) -> None:
    """Refuse a state that cannot fit in memory or on the disk."""
    needed = memory.device_bytes(run.programs.shapes)
    available = memory_of(run.layout.devices[0])
    if available and needed > available:
        raise RunError(
            f"Out of memory: the weights, optimizer state and targets need "
            f"{notices.size_text(needed)} on each device, which has "
            f"{notices.size_text(available)}. "
            'Use devices.sharding = "fsdp" on more devices, fewer targets, a leaner optimizer '
            "such as adafactor, or a smaller model."
        )
    settings = run.settings
    sizes = {name: a.size * a.dtype.itemsize for name, a in to_leaves(run.programs.shapes).items()}
    once = sum(sizes[name] for name in run.frozen_arrays)
    for_good = run.steps // (settings.retention.every or 2**31)
    copies = settings.retention.last + 1 + bool(settings.metric) + for_good
    copies += bool(run.recipe.is_pretrained or run.recipe.warm_start)
    check_disk_space(folder, sum(sizes.values()) - once, copies, once)
