"""`predict` for a language model: each record of a file again, with its completion."""

import itertools
import json
from pathlib import Path
from typing import Any

from trainer.config.errors import InputError
from trainer.core.engine.host import files, notices
from trainer.core.engine.inference.trained import TrainedModel
from trainer.core.engine.protocols.text import SamplingParams
from trainer.core.engine.storage.stored import Step, StoredRun
from trainer.core.kits.language.completing import Completer, codec_of
from trainer.core.kits.language.data.prompts import read_prompts


def answer_file(
    run: StoredRun, file: str, out: Path, how: SamplingParams, weights: str | None, step: Step
) -> dict[str, Any]:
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
        records.append(record)
    if completed := [record for record in records if "completion" in record]:
        taken = {key for record in records for key in record}
        names = (f"reference_{number}" for number in itertools.count(2))
        name = next(each for each in itertools.chain(["reference"], names) if each not in taken)
        notices.say(f'The file\'s own completions are kept under "{name}".')
        for record in completed:
            record[name] = record["completion"]
    trained, on_device = TrainedModel.load(run, weights, step)
    answers = Completer(trained, on_device).answers(prompts, how, codec.is_chat)
    lines = (
        json.dumps(record | {"completion": answer}, ensure_ascii=False, default=str) + "\n"
        for record, answer in zip(records, answers, strict=True)
    )
    files.write_text(out, "".join(lines))
    return {"out": out, "rows": len(records), "step": trained.step, "unseen": {}}
