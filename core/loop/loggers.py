"""Where records go beside metrics.jsonl: TensorBoard, and a user's own logger."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from trainer.core.host import files, notices

Logger = Callable[[dict[str, Any]], Any]


@contextmanager
def open_loggers(
    own: Callable[..., Any] | None,
    tensorboard: Path | None,
    history: Callable[[], list[dict[str, Any]]],
) -> Iterator[list[Logger]]:
    """The loggers to call with each new record. A class is made first, and closed if it can be."""
    with ExitStack() as stack:
        loggers = [stack.enter_context(_tensorboard(tensorboard, history()))] if tensorboard else []
        if own:
            made: Any = own() if inspect.isclass(own) else own
            loggers.append(made)
            stack.callback(getattr(made, "close", lambda: None))
        yield loggers


@contextmanager
def _tensorboard(folder: Path, history: list[dict[str, Any]]) -> Iterator[Logger]:
    """Event files are made anew from the history, so steps that a crash undid do not show twice."""
    tensorboard = notices.import_extra("tensorboardX", "log.tensorboard")
    with files.writing(folder):
        for stale in folder.glob("events.out.tfevents.*"):
            stale.unlink()
        writer = tensorboard.SummaryWriter(str(folder), flush_secs=10)

    def log(record: dict[str, Any]) -> None:
        for name, value in record.items():
            if name != "step" and value is not None:
                writer.add_scalar(name, value, record["step"])

    try:
        for record in history:
            log(record)
        yield log
    finally:
        writer.close()
