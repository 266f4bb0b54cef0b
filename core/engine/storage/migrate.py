"""From the run folders of earlier formats to this one. Nothing else knows how those differ.

All of it happens in memory, when a folder is opened. An old run keeps its held-out examples and all
that its weights depend on, as data that any run could have. It does not keep old mistakes.
"""

import re
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from trainer.config.overrides import flatten
from trainer.config.schema import TARGET_KEYS, Recipe
from trainer.core.engine.host import files

if TYPE_CHECKING:  # It imports JAX, which `ls` does without.
    from trainer.core.engine.protocols.spec import DataSpec

Stored = dict[str, Any]

# The keys that a run most likely filled in itself, and could not fill in the same way again.
_FILLED_IN = re.compile(
    r"task\.kind|eval\.mode|devices\.kernels|model\.(revision|tied|mean|std)"
    r"|data\.(tokenizer|context|longest|encoding|pack|size|crop|stretch|resample)"
    r"|targets\.[\w-]+\.(outputs|warmup)"
)
_PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
_PARTS_OF_A_CHAT = [
    "system",
    "user",
    "assistant",
    "reasoning",
    "tools",
    "tool_calls",
    "tool",
    "media",
    "context",
]


def is_sealed(stored: Stored) -> bool:
    """Whether this run.json was written with a hash of itself."""
    return stored["format"] > 1


def metadata(stored: Any) -> Any:
    if not isinstance(stored, dict) or stored.get("format") not in (1, 2, 3):
        return stored
    began = stored.get("began", 1)
    since = stored.get("since", 0)
    fixed = [stored.get(name) for name in ("versions", "parameters", "recipe", "launches")]
    stored = {"id": files.sha256_text(ascii(fixed))[:16]} | stored
    return stored | {"began": began, "has_lazy_targets": began > 1, "recorded_after": since}


def progress(manifest: Stored) -> Stored:
    if "progress" in manifest:
        return manifest["progress"]
    journal = dict(manifest["journal"])  # Format 1 had one count for all metrics.
    journal["counts"] = dict.fromkeys(journal["sums"], journal.pop("summed"))
    return journal


def recipe(stored: Recipe, began: int) -> Recipe:
    defaults = {}
    if began < 3:
        defaults["devices.kernels"] = "jax"
    if began < 2:  # Muon has state for the embeddings too.
        groups = enumerate(stored.optimizer.groups)
        rules = {"optimizer": stored.optimizer} | {f"optimizer.groups.{i}": g for i, g in groups}
        for key, rule in rules.items():
            if (rule.kind or "").endswith("muon"):
                defaults[f"{key}.muon_weight_dimension_numbers"] = "matrices"
    return stored.with_defaults(defaults)


def tokens_per_step(spec: "DataSpec", batch_size: int) -> int:
    """Before format 3, no run recorded it."""
    y = spec.example.get("y")
    return y.size * batch_size if y is not None and y.ndim else 0


def data_schema(stored: Stored, recipe: Recipe) -> Stored:
    version = stored.setdefault("version", 2)
    if version > 3:
        return stored
    encoder = stored["encoder"]
    table = recipe.as_dict().get("data", {})
    # Format 1 kept the label's scale only in a table's encoder.
    label = encoder.get("encoder", {}).get("label", {})
    stored["spec"].setdefault("label_scale", label.get("scale", 1.0))
    if version < 3 and table.get("kind") == "text":
        encoder["has_opening"] = False
    if version < 3 and table.get("kind") == "images":
        encoder |= {"levels": [0, 65536, 256], "follows_loops": True}
    if version < 3 and table.get("kind") == "chat":
        encoder["keeps_idle"] = True  # Its split counts conversations that teach nothing too.
    if version < 3 and encoder.get("turns"):
        encoder.setdefault("template", _PLAIN_TEMPLATE)
    tables = {"data": table}
    tables |= {f"data.sources.{i}": each for i, each in enumerate(table.get("sources", ()))}
    usual: Stored = {}
    for key, each in tables.items():
        usual |= {f"{key}.{name}": value for name, value in _reading(each, version).items()}
    readings = [usual, usual | {"data.encoding": "cp1252"}]
    if table.get("kind") == "text" and _suffix(table) not in (".jsonl", ".ndjson"):
        readings.append(usual | {"data.plain": True})  # It may only look like records.
    return stored | {"readings": readings}


def _reading(table: Stored, version: int) -> Stored:
    """The keys with which a file is read as it was before those existed."""
    keys: Stored = {}
    as_text = (".csv", ".tsv") if version > 2 else (".csv", ".tsv", ".json")
    if table.get("kind") in ("text", "prompts") and _suffix(table) in as_text:
        keys["plain"] = True
    if table.get("kind") in ("chat", "prompts"):
        keys["may_drop"] = _PARTS_OF_A_CHAT
    if table.get("kind") == "text":
        keys["skip_missing"] = True
    return keys


def _suffix(table: Stored) -> str:
    name = str(table.get("path", "")).lower()
    return PurePath(name.removesuffix(".gz").removesuffix(".zst")).suffix


def given_recipe(stored: Recipe, steps: int) -> Recipe:
    """Before format 4, a run did not record which of its keys the user had given."""
    filled = [key for key in flatten(stored.as_dict()) if _FILLED_IN.fullmatch(key)]
    filled += [f"{key}.steps" for key, each in stored.rate_schedules.items() if each.steps == steps]
    if "architecture" in stored.model.arguments:
        filled.append("model.architecture")
    for name, target in stored.targets.items():
        if target.path and target.model:
            filled.append(f"targets.{name}.model")
        elif (
            "path" in TARGET_KEYS[target.kind]
            and stored.lora
            and stored.warm_start
            and not target.model
        ):
            filled.append(f"targets.{name}")
    return stored.without(filled)
