"""Which of the library's Auto classes a model is given: by `model.head`, or by its data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config.errors import RecipeError
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.kits.pytorch import record_files
from trainer.core.kits.pytorch.transformers_library import has_head

IMAGES = "AutoModelForImageClassification"
TEXTS = "AutoModelForSequenceClassification"
TOKENS = "AutoModelForTokenClassification"
CAUSAL = "AutoModelForCausalLM"
SEQ2SEQ = "AutoModelForSeq2SeqLM"
EMBEDDINGS = ("AutoModel", "AutoModelForTextEncoding")
# The task's name in a `pipeline` or on the Hub, and in PEFT.
TASKS = {
    IMAGES: ("image-classification", None),
    TEXTS: ("text-classification", "SEQ_CLS"),
    TOKENS: ("token-classification", "TOKEN_CLS"),
    CAUSAL: ("text-generation", "CAUSAL_LM"),
    SEQ2SEQ: (None, "SEQ_2_SEQ_LM"),
    "AutoModelForMaskedLM": ("fill-mask", None),
    **dict.fromkeys(EMBEDDINGS, ("sentence-similarity", "FEATURE_EXTRACTION")),
}


def usual_head(settings: Any) -> str:
    """A model that was trained to fill in masked words is an encoder, whatever else it can do."""
    if has_head(settings, IMAGES):
        return IMAGES
    is_encoder = has_head(settings, "AutoModelForMaskedLM") or is_seq2seq(settings)
    if has_head(settings, CAUSAL) and (not is_encoder or getattr(settings, "is_decoder", False)):
        return CAUSAL
    if has_head(settings, TEXTS):
        return TEXTS
    raise RecipeError(
        f"model.head: {settings.model_type} neither classifies images or text nor writes text. "
        'Name one of the Auto classes of transformers, such as "AutoModel".'
    )


def first_output(output: Mapping[str, Any]) -> Any:
    """The logits, for most heads."""
    return next(output[name] for name in output if name != "loss")


def is_seq2seq(settings: Any) -> bool:
    return getattr(settings, "is_encoder_decoder", False)


def head_for_table(data: Mapping[str, Any], job: str | None, settings: Any) -> str:
    """By the [data] table and the `job` of its records, before any of it is read."""
    if job == record_files.TAGGING:
        return TOKENS
    if job == record_files.EMBEDDINGS:
        return EMBEDDINGS[1] if is_seq2seq(settings) else EMBEDDINGS[0]
    is_table = any("label" in each for each in (data, *data.get("sources", ())))
    if is_seq2seq(settings) and not is_table and has_head(settings, SEQ2SEQ):
        return SEQ2SEQ
    usual = usual_head(settings)
    return TEXTS if is_table and usual == CAUSAL else usual


def head_of(arguments: Mapping[str, Any], spec: DataSpec) -> str:
    """For `gpt`, `llama` and a run that has stored no head, the data's form shows it."""
    if head := arguments.get("head"):
        return head
    if "words" in spec.example:
        return TEXTS
    x = spec.example.get("x")
    y = spec.example.get("y")
    is_images = x is not None and y is not None and x.ndim > 1 and y.shape != x.shape
    return IMAGES if is_images else CAUSAL


def reads_records(data: Mapping[str, Any], head: str) -> bool:
    """A causal model takes prompts and completions as conversations."""
    return head in (TOKENS, SEQ2SEQ, *EMBEDDINGS) and not is_arrays(data)


def is_arrays(data: Mapping[str, Any]) -> bool:
    path = Path(str(data.get("path", "")))
    return not path.name or path.is_dir() or path.suffix in (".npz", ".npy")
