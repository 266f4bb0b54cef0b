"""The first examples in the user's files: as the run reads them, and as transformers does."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from trainer.core.engine.assembly.data import read_data, serving_kind
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.host import hub, notices
from trainer.core.engine.protocols.data import Arrays
from trainer.core.kits.pytorch import heads, record_files, subwords
from trainer.core.kits.pytorch import transformers_library as library
from trainer.core.kits.vision.decoding import opened

_ROWS = 2


def raw_examples(run: Run, head: str) -> Iterator[tuple[str, Arrays, dict[str, Any]]]:
    """For each, the key that is at fault if they differ, our arrays, and the library's."""
    data = run.recipe.as_dict()["data"]
    schema = run.data.schema
    is_table = "encoder" in schema.encoder
    if "path" not in data or not (is_table or {"job", "classes"} & schema.encoder.keys()):
        return
    kind: Any = serving_kind(read_data(run.recipe.data, {}, {}))  # type: ignore[arg-type]
    if "job" in schema.encoder:
        source = kind.read(data["path"], schema)
        tokenizer = subwords.auto_tokenizer(data["tokenizer"], schema.encoder["job"])
        read, learnt = record_files.FIELDS[schema.encoder["job"]]
        for number, placed in enumerate(islice(kind.records(data["path"]), _ROWS)):
            named = {"is_split_into_words": head == heads.TOKENS}
            named |= (
                {"text_target": record_files.field_of(placed, learnt)}
                if head == heads.SEQ2SEQ
                else {}
            )
            text = record_files.field_of(placed, read)
            if prompt := schema.encoder.get("prompt"):
                text = prompt + text
            theirs = _tokenized(tokenizer, data["context"], text, **named)
            yield "data.tokenizer", source[np.array([number])], theirs
        return
    with notices.hushed():
        columns, arrays = next(iter(kind.inputs(data["path"], schema).parts))
    rows = [{name: a[n : n + 1] for name, a in arrays.items()} for n in range(len(arrays["x"]))]
    if is_table:
        tokenizer = subwords.auto_tokenizer(data["tokenizer"])
        cells = (columns[name].cast("string").fill_null("").to_pylist() for name in data["text"])
        for row, *texts in islice(zip(rows, *cells, strict=True), _ROWS):
            context = row["words"].shape[-1]
            yield "data.tokenizer", row, _tokenized(tokenizer, context, *texts)
    elif _is_processors_own(run):
        yield from _processed(run, zip(rows[:_ROWS], columns["file"], strict=False))


def _tokenized(tokenizer: Any, context: int, *texts: Any, **named: Any) -> dict[str, Any]:
    return dict(
        tokenizer(*texts, truncation=True, max_length=context, return_tensors="pt", **named)
    )


def _is_processors_own(run: Run) -> bool:
    """Whether the recipe leaves the images to the model's processor."""
    from trainer.core.kits.vision.processor import Processor

    data = run.recipe.as_dict()["data"]
    chosen = [run.model.arguments.get(name) for name in ("mean", "std")]
    is_used = "processor" in data and data["channels"] == len(chosen[0] or ())
    return is_used and chosen == list(Processor(data["processor"]).effect[:2])


def _processed(run: Run, examples: Any) -> Iterator[tuple[str, Arrays, dict[str, Any]]]:
    """Transparency and 16 bits are ours to read, and so is cutting to one size if it has none."""
    from PIL import ImageOps

    arguments = run.recipe.model.arguments
    processor = library.image_processor(str(hub.source_of(arguments)), arguments)
    for row, file in examples:
        with opened(file) as image:
            is_plain = image.mode in ("RGB", "L") and not image.has_transparency_data
            image = ImageOps.exif_transpose(image).convert(
                "RGB" if row["x"].shape[-1] == 3 else "L"
            )
        pixels = processor(image, return_tensors="pt")["pixel_values"]
        if is_plain and pixels.shape[2:] == row["x"].shape[1:3]:
            yield "data.processor", row, {"pixel_values": pixels}
