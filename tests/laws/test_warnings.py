"""A warning is never the fix. Each one in the source is listed here, with why going on is right."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
ONLY_SPEED = "The result is the same, to rounding. It only takes longer."
ASKED_FOR = "The recipe names the limit that leaves them out."
ONLY_LOOKS = "The command only counts or compares, and its result is that of what did match."
REASONS = {
    "stored.report_changes": [
        "An edited plug-in has been trusted, and the best step is chosen anew.",
        "The recipe that the run trained with is used, not the edit.",
        "The run's own copy of a plug-in is used, not the edited original.",
    ],
    "starting_point.find_point": [
        "A resume from the checkpoint before a damaged one is exact.",
        "No weight depends on the history, and the damaged one is kept aside.",
    ],
    "frozen.entry": ["The frozen weights are written again from memory."],
    "writer.check_disk_space": ["A save that fails loses nothing."],
    "names.narrow": [ONLY_LOOKS, ONLY_LOOKS],
    "counting.count": [ONLY_LOOKS],
    "chat.encode": ["Such a conversation has nothing to learn from.", ASKED_FOR],
    "prompts._encode": [ASKED_FOR],
    "text._texts": ["The records have no other field that could hold text, or the recipe says so."],
    "images._listed": ["An image in no class's folder has no label, like a row without one."],
    "drift.check": [
        "Training had such gaps too, or there are too few rows to tell; they are imputed.",
        "The numbers are read as written, and the prediction is the model's own for them.",
    ],
    "plugin.check_fingerprint": ["Any draw of a random transform is a right one to train on."],
    "optimizers._group": ["The optimizer that was asked for does what Optax defines."],
    "nnx.describe": ["Flax does not train a bare array either."],
    "lora.merged": ["The merged weights are kept in float32, so nothing is lost."],
    "progress.add_evaluation": ["An undefined score chooses nothing and costs no patience."],
    "watch._warn": ["run.on_spike says what is done about a spike."],
    "scores.find_runs": ["A damaged run's score is left out."],
    "ranking.compare_runs": ["No best run and no p-value is given."],
    "diagnosis.diagnose": ["The score is true of the data that was given."],
    "ema.choose_width": ["No best width is claimed, and --out is refused."],
    "targets.build_targets": [ONLY_SPEED],
    "rules.find_splits": [ONLY_SPEED, ONLY_SPEED],
    "library._library": [ONLY_SPEED],
    "machine.find_devices": [ONLY_SPEED],
    "machine.find_layout": [ONLY_SPEED],
    "machine.configure": ["Only the last bits differ, and devices.deterministic refuses that."],
}


def warnings_in(file):
    for function in ast.walk(ast.parse(file.read_text())):
        if isinstance(function, ast.FunctionDef):
            inner = [n for n in ast.walk(function) if isinstance(n, ast.FunctionDef)][1:]
            nested = {id(node) for each in inner for node in ast.walk(each)}
            for node in ast.walk(function):
                if getattr(node, "attr", None) == "warn" and id(node) not in nested:
                    yield f"{file.stem}.{function.name}"


def test_every_warning_has_a_reason():
    files = [file for folder in ("cli", "config", "core") for file in (ROOT / folder).rglob("*.py")]
    found = Counter(place for file in files for place in warnings_in(file))
    del found["notices.warn"]
    assert found == {place: len(reasons) for place, reasons in REASONS.items()}
