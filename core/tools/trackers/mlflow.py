"""`log.mlflow`."""

import json
import os
import re
import time
from collections.abc import Mapping
from typing import Any

from trainer.config.overrides import flatten
from trainer.core.engine.assembly.arguments import bind
from trainer.core.engine.host import notices
from trainer.core.engine.loop.progress import Record
from trainer.core.tools.trackers.following import Tracked

_STATUS = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_LONGEST_VALUE = 6000


def _settings(
    tracking_uri: str | None = None,
    experiment_name: str | None = None,
    run_name: str | None = None,
    tags: dict[str, str] | None = None,
) -> None:
    """The keys of the table."""


class MLflow:
    """The tracked run is found by its tag `trainer.id`, and asked which steps it has."""

    @staticmethod
    def check(settings: Mapping[str, Any]) -> None:
        bind(_settings, settings, "log.mlflow")
        notices.import_extra("mlflow", "log.mlflow", "trainer[mlflow]")

    def __init__(
        self, settings: Mapping[str, Any], tracked: Tracked, name: str, recipe: dict[str, Any]
    ) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag, ViewType

        self._client = client = MlflowClient(settings.get("tracking_uri"))
        title = settings.get("experiment_name", os.environ.get("MLFLOW_EXPERIMENT_NAME"))
        if title or not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID", "")):
            title = title or "Default"
            known = client.get_experiment_by_name(title)
            experiment = known.experiment_id if known else client.create_experiment(title)

        def find(id: str) -> Any:
            query = f"tags.`trainer.id` = '{id}'"
            return next(iter(client.search_runs([experiment], query, ViewType.ACTIVE_ONLY)), None)

        if not (run := find(tracked.id)):
            tags = {**settings.get("tags", {}), "trainer.id": tracked.id}
            if tracked.parent:
                tags["trainer.parent"] = tracked.parent
                if parent := find(tracked.parent):
                    tags["mlflow.parentRunId"] = parent.info.run_id
            run = client.create_run(experiment, tags=tags, run_name=settings.get("run_name", name))
        self._id = run.info.run_id
        self._last = {
            key: max(point.step for point in client.get_metric_history(self._id, key))
            for key in run.data.metrics
        }
        # A parameter can never change there, so the value that a resume has given it is a tag.
        old = run.data.params
        values = {_key(key): _text(value) for key, value in flatten(recipe).items()}
        params = [Param(key, value) for key, value in values.items() if key not in old]
        changed = [
            RunTag(f"now.{key}", value)
            for key, value in values.items()
            if old.get(key, value) != value or f"now.{key}" in run.data.tags
        ]
        client.log_batch(self._id, params=params, tags=changed, synchronous=True)
        client.update_run(self._id, "RUNNING")

    def send(self, records: list[Record]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        points = [
            Metric(_key(key), value, now, record["step"])
            for record in records
            for key, value in record.items()
            if key != "step"
            and value is not None
            and record["step"] > self._last.get(_key(key), -1)
        ]
        self._client.log_batch(self._id, points, synchronous=True)

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, _STATUS[status])


def _key(name: str) -> str:
    return re.sub(r"[^/\w.\- ]", "_", name)


def _text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value, default=str))[:_LONGEST_VALUE]
