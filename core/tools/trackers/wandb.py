"""`log.wandb`."""

import inspect
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainer.config.errors import RecipeError, RunError, suggestion
from trainer.config.secrets import check_given
from trainer.core.engine.host import notices
from trainer.core.engine.loop.progress import Record
from trainer.core.tools.trackers.following import Tracked

_OURS = ("id", "resume", "resume_from", "fork_from", "reinit", "config")
# W&B would otherwise send the command line, the terminal's text and git's remote, any of which may
# hold a secret. And its prompt for a key would come in the middle of training.
_SETTINGS = {
    "console": "off",
    "x_disable_meta": True,
    "disable_git": True,
    "save_code": False,
    "login_timeout": 0.001,
    "quiet": True,
}


class WandB:
    """Online, the tracked run is resumed. Offline, its folder is written anew, from step 0."""

    @staticmethod
    def check(settings: Mapping[str, Any]) -> None:
        check_given(settings, "log.wandb")
        library = notices.import_extra("wandb", "log.wandb", "trainer[wandb]")
        known = [name for name in inspect.signature(library.init).parameters if name not in _OURS]
        for key in settings.keys() - known:
            why = "trainer sets this." if key in _OURS else "wandb.init has no such argument."
            raise RecipeError(f"log.wandb.{key}: {why} {suggestion(key, known)}".strip())
        try:
            library.Settings(**settings.get("settings", {}), **_only(settings, "mode", "project"))
        except (TypeError, ValueError, library.Error) as error:
            # Without their inputs, which may be secret.
            errors = error.errors() if isinstance(error, ValidationError) else []
            reasons = "; ".join(f"{each['loc'][0]}: {each['msg']}" for each in errors)
            raise RecipeError(f"log.wandb: {reasons or error}") from None

    def __init__(
        self, settings: Mapping[str, Any], tracked: Tracked, name: str, recipe: dict[str, Any]
    ) -> None:
        import wandb

        arguments = {"name": name, **settings, "settings": _SETTINGS | settings.get("settings", {})}
        config = recipe | {"trainer": {"id": tracked.id, "parent": tracked.parent}}
        self._run = run = wandb.init(
            id=tracked.id, resume="allow", reinit="create_new", config=config, **arguments
        )
        if run.disabled and "disabled" not in (settings.get("mode"), os.environ.get("WANDB_MODE")):
            raise RunError("Nobody is logged in. Run `wandb login`, or set WANDB_API_KEY.")
        self._next = run.step
        own = Path(run.settings.sync_dir)
        for earlier in own.parent.glob(f"offline-run-*/run-{tracked.id}.wandb"):
            if run.offline and earlier.parent != own:
                shutil.rmtree(earlier.parent)

    def send(self, records: list[Record]) -> None:
        for record in records:
            if record["step"] >= self._next:
                values = {k: v for k, v in record.items() if k != "step" and v is not None}
                self._run.log(values, step=record["step"], commit=True)

    def close(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))


def _only(settings: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: settings[key] for key in keys if key in settings}
