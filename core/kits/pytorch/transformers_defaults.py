"""What a transformers model's published files settle in a recipe."""

import json

from trainer.core.engine.host import hub
from trainer.core.engine.protocols.model import Arguments
from trainer.core.engine.protocols.spec import Json
from trainer.core.kits.pytorch import heads, record_files, sentences
from trainer.core.kits.pytorch import transformers_library as library
from trainer.core.kits.pytorch.heads import CAUSAL, EMBEDDINGS, IMAGES, TEXTS
from trainer.core.kits.pytorch.transformers_weights import unallocated
from trainer.core.kits.vision.processor import Processor

_USUAL_CONTEXT = {TEXTS: 128, CAUSAL: 1024}
_OTHER_CONTEXT = 512
_LABELS = {"id2label", "label2id", "problem_type"}
_GEOMETRY = {"size", "crop", "stretch", "resample"}


def pinned_arguments(arguments: Arguments) -> Arguments:
    source = None if "architecture" in arguments else hub.source_of(arguments)
    commit = source and hub.commit_of(source, "model.pretrained")
    return {"revision": commit} if commit else {}


def recipe_defaults(arguments: Arguments, data: Arguments | None = None) -> Arguments:
    from trainer.core.kits.pytorch import decoding

    source = hub.source_of(arguments)
    if "architecture" in arguments or source is None:
        return {}
    data = data or {}
    fields = library.read_architecture(source, bool(arguments.get("trust_remote_code")))
    settings = library.configuration({**arguments, "architecture": json.dumps(fields)})
    head = arguments.get("head") or heads.head_for_table(data, record_files.job_of(data), settings)
    if not (arguments.get("head") and heads.is_arrays(data)):  # The data names its classes.
        fields = {name: value for name, value in fields.items() if name not in _LABELS}
    if head in EMBEDDINGS:
        fields[library.SENTENCES] = sentences.read_files(source, settings.hidden_size)
    suggested: dict[str, Json] = {"model.architecture": json.dumps(fields), "model.head": head}
    arguments = {**arguments, "architecture": json.dumps(fields)}
    module = unallocated(head, settings, arguments)
    if "Classification" in head or "QuestionAnswering" in head:
        suggested["lora.train"] = [f"^(?!{module.base_model_prefix}/)"]
    if head == IMAGES:
        return suggested | _image_defaults(source, arguments, data)
    if module.main_input_name != "input_ids":
        return suggested
    usual = sentences.longest(fields.get(library.SENTENCES, {}))
    usual = usual or _USUAL_CONTEXT.get(head, _OTHER_CONTEXT)
    context = min(library.most_positions(module) or usual, usual)
    suggested |= {"data.tokenizer": source, "data.context": context}
    if head == CAUSAL:
        suggested["data.kind"] = "text"
        suggested |= {} if decoding.has_plain_attention(module) else {"data.pack": False}
    return suggested | ({"data.kind": "records"} if heads.reads_records(data, head) else {})


def class_names(arguments: Arguments) -> list[str]:
    path = hub.fetch(str(hub.source_of(arguments)), "config.json", "model.pretrained")
    names = hub.read_settings(path, "model.pretrained").get("id2label") or {}
    return [str(names[number]) for number in sorted(names, key=int)]


def _image_defaults(source: str, arguments: Arguments, data: Arguments) -> dict[str, Json]:
    if not (processor := library.image_processor(source, arguments)):
        return {}
    settings = library.portable(processor)
    mean, std, bgr, _ = Processor(settings).effect
    suggested = {"model.mean": mean, "model.std": std, "model.bgr": bgr or None}
    if not _GEOMETRY & data.keys():
        return suggested | {"data.processor": settings}
    resizing = Processor(settings).resizing
    if "crop" in data or "stretch" in data:
        resizing = {name: resizing[name] for name in ("size", "resample")}
    return suggested | {f"data.{name}": value for name, value in resizing.items()}
