"""Where records go beside metrics.jsonl: TensorBoard, and a user's own logger."""

import textwrap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from trainer.core.host import files, notices
from trainer.core.storage.media import media_at

Logger = Callable[[dict[str, Any]], Any]


@contextmanager
def open_loggers(
    own: Callable[..., Any] | None,
    tensorboard: Path | None,
    history: Callable[[], list[dict[str, Any]]],
) -> Iterator[list[Logger]]:
    """The loggers to call with each new record. `own` makes one, to be closed if it can be."""
    with ExitStack() as stack:
        loggers = [stack.enter_context(_tensorboard(tensorboard, history()))] if tensorboard else []
        if own:
            made: Any = own()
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

    summary = tensorboard.proto.summary_pb2.Summary

    def log(record: dict[str, Any]) -> None:
        for name, value in record.items():
            if name != "step" and value is not None:
                writer.add_scalar(name, value, record["step"])
        for name, path in media_at(folder.parent, record["step"]).items():
            if path.suffix == ".txt":  # Indented, so that Markdown shows it as it is.
                writer.add_text(
                    name, textwrap.indent(path.read_text("utf-8"), "    "), record["step"]
                )
            else:
                picture = summary.Image(encoded_image_string=path.read_bytes())
                event = summary(value=[summary.Value(tag=name, image=picture)])
                writer.file_writer.add_summary(event, record["step"])

    try:
        for record in history:
            log(record)
        yield log
    finally:
        writer.close()
