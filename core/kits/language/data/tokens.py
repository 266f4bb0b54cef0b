"""`tokens` data: files of token ids, which are read a window at a time and never held open."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from trainer.config.errors import InputError, RecipeError
from trainer.config.schema import Count
from trainer.core.engine.data import inputs
from trainer.core.engine.data.cache import cached_json
from trainer.core.engine.protocols.data import DataRequest, DataSchema, Dataset
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.kits.language.data.codec import StoredCodec
from trainer.core.kits.language.data.declared import read_tokenizer
from trainer.core.kits.language.data.misfits import check_same_tokenizer
from trainer.core.kits.language.data.passages import cached_passages
from trainer.core.kits.language.data.text import TextData
from trainer.core.kits.language.data.tokenizer import load_tokenizer
from trainer.core.kits.language.data.windows import Windows, split_tokens

# llm.c's files, such as its FineWeb, begin with one of these in a header of 256 words.
_HEADERS = {20240520: "<u2", 20240801: "<u4"}
_PIECE = 2**22
_MOST_IDS = 2**21
_SAMPLE = 2**16
# Other formats, by their first bytes.
_CONTAINERS = {
    b"PK\x03\x04": "a zip archive, as .npz and .pt files are",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PAR1": "Parquet",
    b"\x89HDF": "HDF5",
}
_NOT_IN_TEXT = re.compile(rb"[\x00-\x07\x0e-\x19\x1c-\x1f]")


class Shard(NamedTuple):
    path: Path
    dtype: np.dtype
    offset: int
    length: int

    def read(self, start: int, count: int) -> np.ndarray:
        count = min(count, self.length - start)
        with inputs.reading(self.path):
            tokens = np.fromfile(
                self.path, self.dtype, count, offset=self.offset + start * self.dtype.itemsize
            )
        if len(tokens) < count:
            raise InputError(
                f"{self.path} was cut short while it was in use. Put it back as it was."
            )
        return tokens


@dataclass(frozen=True)
class Shards:
    """The tokens from `start` to `stop` of the shards end to end, with what Windows needs."""

    shards: list[Shard]
    ends: np.ndarray
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, part: slice) -> "Shards":
        start, stop, _ = part.indices(len(self))
        return replace(self, start=self.start + start, stop=self.start + stop)

    def take(self, places: np.ndarray, mode: str) -> np.ndarray:
        """Along their last axis, `places` follow one another. Those past the end are 0."""
        tokens = np.zeros(places.shape, np.int32)
        for at in np.ndindex(places.shape[:-1]):
            first = self.start + int(places[at][0])
            end = min(first + places.shape[-1], self.stop)
            place = first
            while place < end:
                shard, start = self.find(place)
                some = shard.read(start, end - place)
                tokens[at][place - first : place - first + len(some)] = some
                place += len(some)
        return tokens

    def find(self, place: int) -> tuple[Shard, int]:
        number = int(np.searchsorted(self.ends, place, side="right"))
        shard = self.shards[number]
        return shard, place - int(self.ends[number]) + shard.length


class TokenData:
    """`.npy` files, or `.bin` files of one `dtype`. A `tokenizer` allows sampling."""

    def __init__(
        self,
        path: str,
        dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None,
        context: Count = 256,
        tokenizer: str | None = None,
        vocabulary: Count | None = None,
        end_token: str | None = None,
    ) -> None:
        self._path = path
        self._dtype = dtype
        self._context = context
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._end_token = end_token

    recipe_defaults = staticmethod(TextData.recipe_defaults)

    def text_codec(self, schema: DataSchema) -> StoredCodec | None:
        return None if schema.encoder.get("has_no_text") else StoredCodec(schema)

    def open(self, request: DataRequest) -> Dataset:
        fingerprint = inputs.fingerprints(request, self._path)
        if request.schema is None:
            for pattern in filter(None, (self._path, request.eval_path)):
                self._check_form(pattern)
        schema = request.schema or self._fit(request, fingerprint)
        windows = self._windows(self._path, schema)
        tokens = windows.tokens
        codec = self.text_codec(schema)

        def describe(place: int) -> dict[str, str]:
            shard, start = tokens.find(place)
            ids = shard.read(start, self._context + 1).tolist()
            text = codec.tokenizer.decode(ids) if codec else " ".join(map(str, ids))
            return {"source": f"{shard.path}, token {start:,}", "text": text}

        kept = int(len(tokens) * (1 - request.holdout))
        data = split_tokens(self._path, replace(windows, describe=describe), kept, request, schema)
        heldout = self.read(request.eval_path, schema) if request.eval_path else data.heldout
        return replace(data, heldout=heldout, text_codec=codec)

    def read(self, path: str, schema: DataSchema) -> Windows:
        if inputs.Fingerprint.of(path) not in schema.fingerprint.values():
            self._check_form(path)
        return self._windows(path, schema)

    def _windows(self, path: str, schema: DataSchema) -> Windows:
        tokens = self._checked(path, schema)
        codec = self.text_codec(schema)
        key = [inputs.Fingerprint.of(path), self._dtype]
        passages = cached_passages(
            key, tokens, np.zeros(0, int), codec.end_token if codec else None
        )
        return Windows(tokens, self._context, self._context, passages, whole=True)

    def _fit(self, request: DataRequest, fingerprint: Mapping[str, str]) -> DataSchema:
        inherited = request.inherited
        encoder: dict[str, Any] = {}
        if self._tokenizer in (None, "characters") and inherited:
            encoder = dict(inherited.encoder)
        elif self._tokenizer == "characters":
            raise RecipeError("data.tokenizer: token files have no characters to make one from.")
        elif self._tokenizer is None:
            encoder = {"has_no_text": True}
        elif self._tokenizer != "bytes":
            encoder = read_tokenizer(self._tokenizer, self._end_token, inherited)
        check_same_tokenizer(encoder, inherited)
        if encoder.get("has_no_text"):
            paths = [path for path in (self._path, request.eval_path) if path]
            size = max(encoder.get("size", 0), *(self._range(path)[1] + 1 for path in paths))
            encoder["size"] = size
        else:
            size = load_tokenizer(encoder).size
        window = jax.ShapeDtypeStruct((self._context,), np.int32)
        spec = DataSpec({"x": window, "y": window}, self._vocabulary or size)
        return DataSchema(spec, fingerprint, encoder)

    def _checked(self, pattern: str, schema: DataSchema) -> Shards:
        lowest, highest = self._range(pattern)
        most = min(schema.spec.outputs or 0, _MOST_IDS) - 1
        if lowest < 0 or highest > most:
            raise InputError(
                f"{pattern} holds the id {lowest if lowest < 0 else highest:,}, but ids run from "
                f"0 to {most:,}. Check data.dtype, data.tokenizer and data.vocabulary."
            )
        shards = [self._shard(path) for path in inputs.expand(pattern)]
        ends = np.cumsum([shard.length for shard in shards])
        if ends[-1] < 2:
            raise InputError(
                f"{pattern} holds fewer than two tokens, so there is nothing to predict."
            )
        return Shards(shards, ends, 0, int(ends[-1]))

    def _check_form(self, pattern: str) -> None:
        """Any bytes can be read as ids, so refuse those that are plainly something else."""
        for path in inputs.expand(pattern):
            with inputs.reading(path), path.open("rb") as file:
                start = file.read(_SAMPLE)
            if start.startswith(np.lib.format.MAGIC_PREFIX):
                continue
            for magic, what in _CONTAINERS.items():
                if start.startswith(magic):
                    raise InputError(f"data.path: {path} is {what}. Save its ids as a .npy file.")
            are_bytes_ids = self._dtype == "uint8" and self._tokenizer == "bytes"
            if start and not (_NOT_IN_TEXT.search(start) or are_bytes_ids):
                raise InputError(f'{path} holds text, not token ids. Set data.kind = "text".')
            shard = self._shard(path)
            if shard.offset:
                declared = int.from_bytes(start[8:12], "little")
                if declared != shard.length:
                    raise InputError(
                        f"data.path: the header of {path} declares {declared:,} tokens, but it "
                        f"holds {shard.length:,}. Copy or make it again."
                    )
            elif width := _other_width(shard.read(0, _SAMPLE)):
                raise InputError(
                    f"data.dtype: the ids in {path} are {width} than {shard.dtype}. Name the type "
                    "that they were written in. If this is that type, save them as a .npy file."
                )

    def _range(self, pattern: str) -> list[int]:
        def scan() -> list[int]:
            lowest = highest = 0
            for shard in map(self._shard, inputs.expand(pattern)):
                for start in range(0, shard.length, _PIECE):
                    ids = shard.read(start, _PIECE)
                    lowest = min(lowest, int(ids.min()))
                    highest = max(highest, int(ids.max()))
            return [lowest, highest]

        content = inputs.Fingerprint.of(pattern)
        return cached_json("ids", [content, self._dtype], scan, content.check)

    def _shard(self, path: Path) -> Shard:
        with inputs.reading(path), path.open("rb") as file:
            start = file.read(6)
        if start == np.lib.format.MAGIC_PREFIX:
            return _array_shard(path)
        declared = _HEADERS.get(int.from_bytes(start[:4], "little"))
        if not (name := declared or self._dtype):
            raise RecipeError(f'data.dtype: is required for {path.name}, such as "uint16".')
        dtype = np.dtype(name)
        offset = 1024 if declared else 0
        length, rest = divmod(path.stat().st_size - offset, dtype.itemsize)
        if rest or length < 0:
            raise InputError(
                f"{path} does not hold a whole number of {dtype} values. Check data.dtype."
            )
        return Shard(path, dtype, offset, length)


def _other_width(ids: np.ndarray) -> str | None:
    """Whether the ids were written "wider" or "narrower" than they have been read."""
    if len(ids) < 256:
        return None
    # The halves of wider ids alternate, and the high ones stay far below the low ones' range.
    low = ids[::2]
    high = ids[1::2].max()
    is_spilling = low.max() > np.iinfo(ids.dtype).max // 2
    if (low > high).mean() > 0.1 and (high == 0 or is_spilling):
        return "wider"
    # Pairs of bytes make many values, whose low bytes are as few as the real ids.
    distinct = np.unique(ids)
    if len(distinct) >= 256 and len(np.unique(distinct % 256)) <= 128:
        return "narrower"
    return None


def _array_shard(path: Path) -> Shard:
    try:
        array = np.load(path, mmap_mode="r")
    except ValueError as error:
        raise InputError(f"{path}: cannot be read as an array: {error}.") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise InputError(f"{path} must hold whole numbers in C order, and it holds {array.dtype}.")
    return Shard(path, array.dtype, array.offset, array.size)
