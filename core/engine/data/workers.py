"""Reading numbered batches in order, in this process or ahead of time in Grain's workers."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from trainer.config.errors import InputError, TrainerError
from trainer.core.engine.host import notices
from trainer.core.engine.host.background import in_background
from trainer.core.engine.protocols.data import Arrays, Batches

_AHEAD = 8  # The batches that each worker holds ready.


def in_workers(read: Callable[[int], Arrays], step: int, workers: int) -> Batches:
    """`read(step)`, `read(step + 1)` and so on, which the number of workers cannot change."""
    numbers = range(step, sys.maxsize)
    if not workers:
        return _Numbered(map(read, numbers))
    grain = notices.import_extra("grain", "data.workers")
    import cloudpickle

    # A plug-in file is no module that a worker could import, so its code travels with it.
    for name, module in list(sys.modules.items()):
        if name.startswith("trainer_plugin_"):
            cloudpickle.register_pickle_by_value(module)
    batches = grain.MapDataset.range(step, 2**31).map(partial(_or_problem, read))
    in_order = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=_AHEAD)
    return _Numbered(iter(in_order.mp_prefetch(options, worker_init_fn=_ignore_signals)))


class _Numbered:
    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __next__(self) -> Arrays:
        if isinstance(batch := next(self._batches), str):
            raise InputError(batch)
        return batch

    def position(self) -> None:
        return None

    def close(self) -> None:
        getattr(self._batches, "close", lambda: None)()


def _or_problem(read: Callable[[int], Arrays], number: int) -> Arrays | str:
    """A worker's error must wait its turn, behind the sound batches before it."""
    try:
        return read(number)
    except TrainerError as error:
        return str(error)


def _ignore_signals(worker: int, workers: int) -> None:
    """A terminal or a scheduler signals every process, and the run still needs its last batches."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None
    in_background(parent.join).add_done_callback(lambda _: os._exit(0))
