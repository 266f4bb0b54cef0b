"""A transformers model's weights, from its published files and back into them."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from trainer.core.engine.host import hub
from trainer.core.engine.host.tensors import read_safetensors
from trainer.core.engine.protocols.model import Arguments, HostWeights
from trainer.core.engine.protocols.spec import Json
from trainer.core.kits.pytorch import heads, sentences
from trainer.core.kits.pytorch import transformers_library as library
from trainer.core.kits.pytorch.heads import TEXTS


def pretrained_weights(arguments: Arguments) -> HostWeights:
    settings = library.configuration(arguments)
    head = arguments.get("head") or heads.usual_head(settings)
    weights = library.pretrained_weights(head, settings, arguments)
    if files := library.sentence_files(arguments):
        weights |= sentences.pretrained_weights(str(hub.source_of(arguments)), files)
    return weights


def transformers_layers(arguments: Arguments) -> tuple[dict[str, str], bool]:
    module = unallocated(arguments["head"], library.configuration(arguments), arguments)
    return {name.replace(".", "/"): name for name, _ in module.named_modules()}, False


def to_transformers(
    arguments: Arguments, weights: HostWeights, end_token: int | None
) -> tuple[dict[str, Json], HostWeights]:
    """`arguments` also has the `labels`' names, and for a quantity its `center` and `scale`."""
    module = library.holding(weights, arguments["head"], labelled(arguments), arguments)
    if "scale" in arguments:
        library.rescale_output(module, arguments["center"], arguments["scale"])
    with tempfile.TemporaryDirectory() as folder, library.quiet():
        module.save_pretrained(folder, max_shard_size="100TB")  # It knows the files' names.
        config = json.loads(Path(folder, "config.json").read_bytes())
        arrays = read_safetensors(Path(folder, "model.safetensors"))
    # The code that the run computed with goes into the export's folder, and no other is named.
    config.pop("custom_pipelines", None)
    classes = config.pop("auto_map", {})
    if classes and arguments.get("trust_remote_code"):
        config["auto_map"] = {
            auto: name.rpartition("--")[2] for auto, name in classes.items() if type(name) is str
        }
    return config, arrays


def labelled(arguments: Arguments) -> Any:
    """The configuration for an export."""
    settings = library.configuration(arguments)
    if arguments["head"] == TEXTS:
        set_pad_token(settings)
    if labels := arguments.get("labels"):
        settings.id2label = dict(enumerate(labels))
        settings.label2id = {name: number for number, name in enumerate(labels)}
        settings.problem_type = arguments.get("problem_type")
    elif arguments.get("has_float_labels") and not settings.problem_type:  # As its loss infers.
        is_one = settings.num_labels == 1
        settings.problem_type = "regression" if is_one else "multi_label_classification"
    return settings


def unallocated(head: str, settings: Any, arguments: Arguments) -> Any:
    module = library.unallocated(head, settings, arguments)
    if files := library.sentence_files(arguments):
        sentences.attach(module, files)
    return module


def set_pad_token(settings: Any) -> None:
    if getattr(settings, "pad_token_id", None) is None:  # A decoder finds a text's end by it.
        settings.pad_token_id = np.ravel(getattr(settings, "eos_token_id", 0) or 0)[0].item()
