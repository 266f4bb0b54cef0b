"""Whether text is turned into the ids that some weights know."""

from collections.abc import Mapping

from trainer.core.engine.data.inheriting import Misfit, array_misfits, refusal
from trainer.core.engine.protocols.data import Dataset, Inherited
from trainer.core.engine.protocols.spec import Json
from trainer.core.kits.language.data.tokenizer import identity

_WHY = "it had another data.tokenizer"


def misfits(data: Dataset, inherited: Inherited) -> list[Misfit] | None:
    """None unless the data is text with another tokenizer."""
    has_tokenizer = {"alphabet", "definition"} & data.schema.encoder.keys()
    is_text = data.text_codec or (has_tokenizer and inherited.by == "average")
    if not is_text or _is_same_tokenizer(data.schema.encoder, inherited):
        return None
    return [Misfit(_WHY, "y"), *array_misfits(inherited.spec, data.schema.spec)]


def meaning(encoder: Mapping[str, Json]) -> Json:
    has_tokenizer = isinstance(encoder.get("alphabet") or encoder.get("definition"), str)
    return identity(encoder) if has_tokenizer else None


def check_same_tokenizer(encoder: Mapping[str, Json], inherited: Inherited | None) -> None:
    """The same refusal, for a reader to give before it tokenizes a large file."""
    if inherited and inherited.whole and not _is_same_tokenizer(encoder, inherited):
        raise refusal(inherited, _WHY)


def _is_same_tokenizer(now: Mapping[str, Json], inherited: Inherited) -> bool:
    before = inherited.encoder
    if "alphabet" in before and "alphabet" in now and inherited.by != "teacher":
        return now["alphabet"].startswith(before["alphabet"])
    return bool(before.get("has_no_text")) or identity(now) == identity(before)
