"""What follows a run's events beside its history: TensorBoard, a user's logger, the profiler."""

import itertools
import textwrap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Protocol, runtime_checkable

import jax

from trainer.core.engine.host import files, notices
from trainer.core.engine.loop.progress import Record
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.history import read_history
from trainer.core.engine.storage.media import media_at

_PROFILED_EVENTS = 3


class ChunkEnded(NamedTuple):
    """A chunk or an evaluation has ended, and these records were added to the history."""

    step: int
    losses: dict[str, float]
    records: list[Record]


Listener = Callable[[ChunkEnded], object]
Logger = Callable[[Record], object]


@runtime_checkable
class _Closes(Protocol):
    def close(self) -> object: ...


@contextmanager
def logging_to(logger: Logger) -> Iterator[Listener]:
    def listen(event: ChunkEnded) -> None:
        for record in event.records:
            logger(dict(record))

    try:
        yield listen
    finally:
        if isinstance(logger, _Closes):
            logger.close()


@contextmanager
def profiling(run: RunFolder) -> Iterator[Listener]:
    """Takes a trace of the first few chunks."""
    folder = run.store / "profile"
    events = itertools.count(1)

    def say_where() -> None:
        traces = [name for name in folder.files() if name.endswith("perfetto_trace.json.gz")]
        trace = folder / max(traces, default="")
        notices.say(f"Wrote a profile to {trace}. Open it at ui.perfetto.dev.")

    with ExitStack() as tracing:
        tracing.callback(say_where)
        tracing.enter_context(jax.profiler.trace(folder.local(), create_perfetto_trace=True))
        yield lambda event: tracing.close() if next(events) == _PROFILED_EVENTS else None


@contextmanager
def tensorboard(run: RunFolder) -> Iterator[Listener]:
    """Event files are made anew from the history, so steps that a crash undid do not show twice."""
    library = notices.import_extra("tensorboardX", "log.tensorboard")
    folder = run.store / "tensorboard"
    for name in folder.names():
        if name.startswith("events.out.tfevents."):
            (folder / name).delete()
    with files.writing(folder.path):
        writer = library.SummaryWriter(str(folder.local()), flush_secs=10)

    summary = library.proto.summary_pb2.Summary

    events = library.proto.event_pb2
    latest = -1

    def log(record: Record) -> None:
        nonlocal latest
        if record["step"] <= latest:  # After a rewind, this makes TensorBoard drop what follows.
            restart = events.SessionLog(status=events.SessionLog.START)
            writer.file_writer.add_event(events.Event(session_log=restart), record["step"])
        latest = record["step"]
        for name, value in record.items():
            if name != "step" and value is not None:
                writer.add_scalar(name, value, record["step"])
        for name, file in media_at(run.media, record["step"]).items():
            if file.name.endswith(".txt"):  # Indented, so that Markdown shows it as it is.
                writer.add_text(name, textwrap.indent(file.get().decode(), "    "), record["step"])
            else:
                image = summary.Image(encoded_image_string=file.get())
                event = summary(value=[summary.Value(tag=name, image=image)])
                writer.file_writer.add_summary(event, record["step"])

    try:
        for record in read_history(run.history):
            log(record)
        with logging_to(log) as listener:
            yield listener
    finally:
        writer.close()
