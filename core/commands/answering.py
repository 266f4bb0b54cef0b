"""`predict` for a language model: each record of a file again, with its completion."""

import json
from pathlib import Path
from typing import Any

from trainer.config.errors import InputError
from trainer.core.commands.outputs import check_output
from trainer.core.data import inputs
from trainer.core.data.prompts import read_prompts
from trainer.core.host import files, notices
from trainer.core.inference.completing import Completer, Drawing, codec_of
from trainer.core.inference.trained import TrainedModel
from trainer.core.storage.stored import Step, StoredRun


def answer_file(
    run: StoredRun, file: str, out: Path, how: Drawing, weights: str | None, step: Step
) -> dict[str, Any]:
    check_output(out, (".jsonl",), tuple(inputs.expand(file)))
    codec = codec_of(run)
    records = []
    prompts = []
    data = run.recipe.as_dict()["data"]
    reading = (data.get(key) for key in ("encoding", "fields", "may_drop"))
    for place, record, prompt in read_prompts(file, *reading):
        try:
            prompts.append(codec.ask(prompt, codec.is_chat))
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        if "completion" in record:
            record["reference"] = record.get("reference", record["completion"])
        records.append(record)
    if any("completion" in record for record in records):
        notices.say('The file\'s own completions are kept under "reference".')
    trained, on_device = TrainedModel.load(run, weights, step)
    answers = Completer(trained, on_device).answers(prompts, how)
    lines = (
        json.dumps(record | {"completion": answer}, ensure_ascii=False, default=str) + "\n"
        for record, answer in zip(records, answers, strict=True)
    )
    files.write_text(out, "".join(lines))
    return {"out": out, "rows": len(records), "step": trained.step, "unseen": {}}
