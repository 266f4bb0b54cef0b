"""One writer at a time, by conditional writes to one object. No two clocks are compared.

The holder rewrites the object several times in each term. Whoever has watched it stay the same for
a whole term may take it. The holder itself counts on it for only two thirds of a term.
"""

import json
import os
import threading
import time
from contextlib import suppress

from trainer.config.errors import InputError, RunError
from trainer.core.engine.host import notices
from trainer.core.engine.storage.store import InUseError
from trainer.core.tools.buckets.client import (
    Bucket,
    BucketError,
    ChangedError,
    RefusedError,
    Version,
    repeated,
)

_TERM = 30.0
# For each lease of another's, its content and since when this process has seen that.
_watched: dict[str, tuple[bytes, float]] = {}


class LostError(RunError):
    """This writer may no longer write."""


class Lease:
    """Once it is lost, `loss` says how."""

    def __init__(self, bucket: Bucket, key: str, place: str) -> None:
        self._bucket = bucket
        self._key = key
        self._place = place
        self._holder = os.urandom(8).hex()
        self._term = _term()
        self._version: Version = {}
        self._good_until = 0.0
        self._renewing = threading.RLock()
        self._ended = threading.Event()
        self.loss: str | None = None

    def take(self, waits: bool) -> None:
        """Raises InUseError if its holder lives, or may live and this is not to wait."""
        beats: set[bytes] = set()
        while not repeated(self._try_to_take):
            seen = _watched.get(self._place, (b"",))[0]
            # One change proves no life, as a dead writer's last renewal may arrive late.
            if not waits or len(beats | {seen}) > 2:
                raise InUseError(
                    f"{self._place} is in use: another process is writing to it. Wait for that one "
                    "to end, or stop it."
                )
            if not beats:
                notices.say(
                    f"Waiting up to {json.loads(seen or '{}').get('seconds', self._term):g} s to "
                    f"see whether the last writer of {self._place} is alive."
                )
            beats.add(seen)
            time.sleep(self._term / 30)
        repeated(self._check_conditions)
        threading.Thread(target=self._keep, daemon=True).start()

    def check(self) -> None:
        """Call just before each write. After a pause or an outage, the server is asked."""
        while self.loss or self.is_overdue:
            self.renew()

    @property
    def is_overdue(self) -> bool:
        return _now() > self._good_until

    def renew(self) -> None:
        with self._renewing:
            if not self.loss:
                self._write(self._holder)
            if self.loss:
                raise LostError(self.loss)

    def release(self) -> None:
        self._ended.set()
        with self._renewing, suppress(BucketError):  # It then runs out by itself.
            if not self.loss:
                repeated(lambda: self._write(None))
            self.loss = f"This process has let go of {self._place}."

    def _keep(self) -> None:
        while not (self._ended.wait(self._term / 6) or self.loss):
            with suppress(RunError):
                self.renew()

    def _try_to_take(self) -> bool:
        content, self._version = self._read()
        held = json.loads(content or "{}")
        if held.get("holder") not in (None, self._holder):
            if _watched.get(self._place, (b"",))[0] != content:
                _watched[self._place] = content, _now()
            if _now() - _watched[self._place][1] < held["seconds"]:
                return False
        self.loss = None
        self._write(self._holder)
        return not self.loss

    def _write(self, holder: str | None) -> None:
        began = _now()
        try:
            self._version = self._bucket.put(self._key, self._content(holder), self._version)
        except (ChangedError, FileNotFoundError):
            content, self._version = self._read()
            if not content and self.is_overdue:
                self.loss = (
                    f"The lease of {self._place} was deleted while this process was out of touch. "
                    "Another may have written there since, so this one stops."
                )
            elif content and json.loads(content).get("holder") != self._holder:
                self.loss = f"Another process has taken over {self._place}, so this one stops."
            else:  # It was deleted just now, or a write of ours arrived but its answer did not.
                self._write(holder)
        else:
            self._good_until = began + self._term * 2 / 3

    def _content(self, holder: str | None) -> bytes:
        beat = os.urandom(8).hex()  # Equal content would have an equal tag.
        return json.dumps({"holder": holder, "seconds": self._term, "beat": beat}).encode()

    def _read(self) -> tuple[bytes, Version]:
        try:
            content, meta = self._bucket.get(self._key)
        except FileNotFoundError:
            return b"", {}
        return content, meta.version

    def _check_conditions(self) -> None:
        """Some servers take the conditions and ignore them."""
        stale = self._version
        self.renew()
        for condition in ({}, stale):
            with suppress(ChangedError):
                self._bucket.put(self._key, self._content(None), condition)
                raise RefusedError(
                    f"{self._bucket.url} ignores conditional writes, so a second writer could not "
                    "be kept out. Use a server that has them."
                )


def is_held(bucket: Bucket, key: str) -> bool:
    """For display alone, as this does compare the server's clock with ours."""
    try:
        content, meta = bucket.get(key)
    except FileNotFoundError:
        return False
    held = json.loads(content)
    return held["holder"] is not None and time.time() - meta.modified < held["seconds"] + 1


def _term() -> float:
    text = os.environ.get("TRAINER_LEASE_SECONDS") or str(_TERM)
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise InputError(f"TRAINER_LEASE_SECONDS={text}: must be a number of seconds, such as 30.")


def _now() -> float:
    """A clock that goes on while the machine sleeps."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
