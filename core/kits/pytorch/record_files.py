"""Reading records of words and tags, prompts and completions, or anchors and positives."""

import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from trainer.config.errors import InputError, listing
from trainer.core.engine.data import inputs, records

TAGGING = "tagging"
SEQ2SEQ = "seq2seq"
EMBEDDINGS = "embeddings"
Field = Literal["words", "prompt", "completion", "anchor", "positive", "negative"]
# The field that the model reads, and the one that it learns.
FIELDS = {
    TAGGING: ("words", "tags"),
    SEQ2SEQ: ("prompt", "completion"),
    EMBEDDINGS: ("anchor", "positive"),
}
NEGATIVE = re.compile(r"(hard[_ -])?neg(ative)?s?([_ -]?(\d+|passages?|texts?))?", re.I)
_SYNONYMS = {"words": ("tokens",), "tags": ("ner_tags", "labels")}
_CONLL = (".conll", ".iob", ".iob2", ".bio")
_TAGGED_LINE = re.compile(r"\S.*\s(O|[BIESLU]-\S+)\s*")
_SAMPLED_LINES = 200
Placed = tuple[str, dict[str, Any]]


def job_of(data: Mapping[str, Any]) -> str | None:
    """What the first record of this [data] table is for, if it is for any of the three jobs."""
    path = data.get("path")
    if data.get("kind") not in (None, "records") or "text" in data or not isinstance(path, str):
        return None
    try:
        given = (data.get(key) for key in ("encoding", "fields", "label"))
        _, first = next(read(path, *given))
    except (InputError, StopIteration):  # The kind of data that reads it will say what is wrong.
        return None
    first = with_our_names(first, data.get("fields"), data.get("label"))
    if isinstance(first.get("words"), list) and isinstance(first.get("tags"), list):
        return TAGGING
    jobs = () if "label" in data else (EMBEDDINGS, SEQ2SEQ)
    return next((job for job in jobs if first.keys() >= set(FIELDS[job])), None)


def read(pattern: str, encoding: Any, fields: Any, label: Any) -> Iterator[Placed]:
    """Each record after its place. A line of plain text is a record with a `text`."""
    names = [*itertools.chain(*FIELDS.values()), "text", *(fields or {}).values()]
    for path in inputs.expand(pattern):
        if _is_conll(path, encoding):
            yield from _sentences(path, encoding, label)
        elif container := records.container_of(path, encoding, names):
            for place, record in records.read_records(path, container, encoding, "Reading"):
                yield place, record if isinstance(record, dict) else {"text": record}
        else:
            lines = ((n, line) for n, line in _lines(path, encoding) if line)
            yield from ((f"{path}, line {number}", {"text": line}) for number, line in lines)


def with_our_names(record: Mapping[str, Any], fields: Any, label: Any) -> dict[str, Any]:
    found = {ours: record[n] for ours, names in _SYNONYMS.items() for n in names if n in record}
    named = {**(fields or {}), "tags": label}
    return found | dict(record) | {ours: record[n] for ours, n in named.items() if n in record}


def field_of(placed: Placed, name: str) -> Any:
    """Text or, for words and tags, a list."""
    place, record = placed
    value = record.get(name)
    if NEGATIVE.fullmatch(name) and (isinstance(value, list) or value in (None, "")):
        raise InputError(
            f"{place}: its {name!r} must be one text. Give every record the same number of "
            "negatives, in fields such as negative_1 and negative_2."
        )
    if value is None or (name != "tags" and not str(value).strip()) or value == []:
        key = "data.label" if name == "tags" else f"data.fields.{name}"
        raise InputError(
            f"{place}: it has no {name!r}. Its fields are {listing(map(repr, record))}. If one of "
            f"them is meant, name it in {key}."
        )
    is_list = name in FIELDS[TAGGING]
    items = value if isinstance(value, list) else [value]
    if is_list != isinstance(value, list) or any(type(x) not in (str, int, float) for x in items):
        raise InputError(
            f"{place}: its {name!r} must be {'a list of words' if is_list else 'text'}."
        )
    if name == "tags":
        return value
    return list(map(str, value)) if is_list else str(value)


def _lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    with inputs.open_text(path, encoding) as (text, _):
        yield from enumerate((line.strip(" \t\r\n") for line in text), 1)


def _is_token(line: str) -> bool:
    return bool(line) and not line.startswith("-DOCSTART-") and not re.match(r"# [^\t]*=", line)


def _is_conll(path: Path, encoding: str | None) -> bool:
    if any(ending.lower() in _CONLL for ending in path.suffixes):
        return True
    if records.is_parquet(path):
        return False
    sample = _sample(path, encoding)
    return bool(sample) and all(map(_TAGGED_LINE.fullmatch, sample))


def _sample(path: Path, encoding: str | None) -> list[str]:
    lines = (line for _, line in _lines(path, encoding) if _is_token(line))
    return list(itertools.islice(lines, _SAMPLED_LINES))


def _is_numbered(path: Path, encoding: str | None) -> bool:
    """Whether the first column counts each sentence's words. A few may be as in 3-4 or 8.1."""
    cells = [line.split()[:1] for line in _sample(path, encoding)]
    numbers = [int(cell[0]) for cell in cells if cell and cell[0].isdecimal()]
    is_counting = all(b in (0, 1, a + 1) for a, b in itertools.pairwise([0, *numbers]))
    return is_counting and len(numbers) > len(cells) / 2


def _sentences(path: Path, encoding: str | None, label: Any) -> Iterator[Placed]:
    """A tag is in the last column or the `label`th, and its word in the first other of text."""
    column = int(label) - 1 if str(label).isdigit() else -1
    first = int(_is_numbered(path, encoding))
    word = first + (column == first)
    for is_sentence, lines in itertools.groupby(_lines(path, encoding), lambda each: bool(each[1])):
        rows = {
            n: line.split("\t") if "\t" in line else line.split()
            for n, line in lines
            if _is_token(line)
        }
        if not (is_sentence and rows):
            continue
        width = max(map(len, rows.values()))
        for number, cells in rows.items():
            if len(cells) < max(width, column + 1, word + 1):
                raise InputError(f"{path}, line {number}: it lacks a column.")
        sentence = {"words": [cells[word].strip() for cells in rows.values()]}
        if width > first + 1:
            sentence["tags"] = [cells[column].strip() for cells in rows.values()]
        yield f"{path}, line {min(rows)}", sentence
