"""The thread that makes a bucket follow a mirror, behind the training."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from trainer.config.errors import RunError, listing
from trainer.core.engine.host import files, notices
from trainer.core.tools.buckets import order
from trainer.core.tools.buckets.client import (
    PART,
    BucketError,
    ChangedError,
    RefusedError,
    Version,
)
from trainer.core.tools.buckets.lease import Lease, LostError
from trainer.core.tools.buckets.mirror import Mirror, Snapshot, Uploaded

_AT_ONCE = 4
_IDLE_SECONDS = 30  # After so long, what has only been appended goes up too.
_QUIET_SECONDS = 5
_REMINDER_SECONDS = 60
_LONGEST_PAUSE = 2.0
_LARGEST_COPY = 5 * 10**9  # S3 copies no more in one request.


class _NotYet(Exception):
    """A pass has been left, for a newer state or for another process's files."""


class Uploader:
    """Without a `lease` it only adds files, as the processes other than the leader do.

    Attributes:
        fault: Why the latest pass failed, if it did.
        lost: The files that the run needs, and that were deleted when only the bucket had them.
    """

    def __init__(self, mirror: Mirror, lease: Lease | None, place: str) -> None:
        self._mirror = mirror
        self._lease = lease
        self._place = place
        self._done = 0
        self._progressed = time.monotonic()
        self._failing_since: float | None = None
        self._failed = 0.0
        self._said = 0.0
        self._is_hurried = False
        self._is_closed = False
        self.fault: RunError | None = None
        self.lost: list[str] = []
        self._audited = time.monotonic()
        self._under_way: set[str] = set()

    def start(self) -> None:
        """Only once the mirror has been loaded, or the bucket would be made as empty as that."""
        threading.Thread(target=self._work, daemon=True).start()

    def check(self) -> None:
        if self._lease and self._lease.loss:
            raise LostError(self._lease.loss)

    def flush(self, patience: float, waits_out_faults: bool = True) -> None:
        """Wait until the bucket has all. Raises after `patience` seconds with no progress."""
        mirror = self._mirror
        with mirror.lock:
            mirror.changed()
            wanted = mirror.changes
            self._is_hurried = True
            self._progressed = time.monotonic()
            while self._done < wanted and (waits_out_faults or not self.fault):
                self.check()
                # An upload may take long, but the lease tells whether the server still answers.
                is_stuck = not self._under_way or (self._lease and self._lease.is_overdue)
                is_late = is_stuck and time.monotonic() - self._progressed > patience
                if is_late or isinstance(self.fault, RefusedError):
                    raise self.fault or BucketError(f"{self._place} has stopped taking uploads.")
                mirror.lock.wait(0.1)
            self._is_hurried = False

    def close(self) -> None:
        with self._mirror.lock:
            self._is_closed = True
            self._mirror.lock.notify_all()

    def at_risk(self) -> str:
        mirror = self._mirror
        snapshot = mirror.snapshot()
        mirror.let_go(snapshot)
        size = sum(e.stamp.size for name, e in snapshot.items() if mirror.is_new(name, e))
        theirs = order.latest_step(
            [n for n, u in list(mirror.uploaded.items()) if u.stamp.size >= 0]
        )
        ours = order.latest_step(snapshot)
        saved = "no checkpoint" if theirs < 0 else f"step {theirs:,}"
        waiting = f", up to step {ours:,}," if ours > theirs else ""
        return f"The bucket has {saved}, and {notices.size_text(size)}{waiting} is only here"

    def _work(self) -> None:
        mirror = self._mirror
        pause = 0.05
        while True:
            with mirror.lock:
                mirror.lock.wait_for(
                    lambda: self._is_closed or mirror.changes > self._done, _IDLE_SECONDS
                )
                if self._is_closed:
                    return
            try:
                self._catch_up()
                pause = 0.05
            except LostError:
                return
            except _NotYet:
                time.sleep(0.05)
            except Exception as error:
                self._note_failure(error)
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _catch_up(self) -> None:
        mirror = self._mirror
        with mirror.lock:
            changes = mirror.changes
            is_audited = self._is_hurried or time.monotonic() - self._audited > _IDLE_SECONDS
            is_milestone = bool(mirror.barriers)
            snapshot = mirror.barriers[0] if is_milestone else mirror.snapshot()
        try:
            self._bring_to(snapshot, None if is_milestone else changes)
        finally:
            if not is_milestone:
                mirror.let_go(snapshot)
        if is_milestone:
            mirror.let_go(mirror.barriers.popleft())
            return
        if self._lease and is_audited:
            self._audit()
        if self._said:
            notices.say(f"{self._place} has caught up.")
        with mirror.lock:
            mirror.free_space()
            self._done = changes
            self._failing_since = self.fault = None
            self._said = 0
            mirror.lock.notify_all()

    def _audit(self) -> None:
        """If objects have been deleted from the bucket, begin a pass that uploads them again."""
        mirror = self._mirror
        listed = mirror.bucket.list(mirror.prefix)
        missing = sorted(name for name in mirror.uploaded if mirror.key(name) not in listed)
        if not missing:
            self._audited = time.monotonic()
            return
        with mirror.lock:
            if not mirror.barriers:  # Those count on what was uploaded when they were made.
                self.lost += mirror.note_deleted(missing)
                notices.say(
                    f"Objects were deleted from {self._place}: {listing(missing, 3)}. Those that "
                    "are still on this disk are being uploaded again."
                )
        raise _NotYet

    def _bring_to(self, snapshot: Snapshot, changes: int | None) -> None:
        """One pass. Whatever part of it is done leaves a whole run in the bucket."""
        mirror = self._mirror
        needed = order.needed_steps(snapshot, lambda name: snapshot[name].path or mirror.root)
        new = [name for name, entry in snapshot.items() if mirror.is_new(name, entry)]
        # A paused writer's manifest may be on its way, so its files stay until they are outdone.
        ahead = {n for n in mirror.orphans if (order.step_of(n) or 0) > max(needed, default=-1)}
        gone = mirror.uploaded.keys() - snapshot.keys() - ahead if self._lease else ()
        stages: list[tuple[Callable[[str], None], list[str]]] = [
            *((partial(self._put, snapshot), each) for each in order.upload_order(new, needed)),
            *((self._delete, each) for each in order.deletion_order(gone)),
        ]
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            for action, names in stages:
                if self._lease and any(map(order.is_manifest, names)):
                    self._lease.renew()  # Only the server can say for sure that it is still ours.
                list(pool.map(partial(self._request, action, changes), names))

    def _request(self, action: Callable[[str], None], changes: int | None, name: str) -> None:
        is_stale = changes is not None and changes < self._mirror.changes
        if self._is_closed or (self._is_hurried and is_stale):
            raise _NotYet  # A stop is near, so the newest checkpoint must go first.
        self._under_way.add(name)
        try:
            action(name)
        finally:
            self._under_way.discard(name)
        self._progressed = time.monotonic()

    def _check_lease(self) -> None:
        if self._lease:
            self._lease.check()

    def _put(self, snapshot: Snapshot, name: str) -> None:
        mirror = self._mirror
        entry = snapshot[name]
        key = mirror.key(name)
        if not mirror.is_new(name, entry):
            return
        version = None
        # It may arrive although the answer does not, and must then be deleted in its turn.
        known = mirror.uploaded.setdefault(name, Uploaded(entry.stamp._replace(size=-1), {}))
        if entry.path is None and entry.source == name:
            if mirror.bucket.head(key) is None:
                raise _NotYet
        elif entry.path is None:
            with suppress(FileNotFoundError):  # It is then missing there too.
                self._copy(mirror.key(str(entry.source)), key, entry.stamp.size)
        elif entry.stamp.size > PART and order.is_bulk(name):
            self._check_lease()
            mirror.bucket.put(key, entry.path)
        else:
            version = self._replace(key, entry.path.read_bytes(), known)
        with mirror.lock:
            mirror.uploaded[name] = Uploaded(entry.stamp, version)
            if entry.path is None and mirror.away.get(name) == entry:
                mirror.away[name] = replace(entry, source=name)

    def _copy(self, source: str, key: str, size: int) -> None:
        bucket = self._mirror.bucket
        if size <= _LARGEST_COPY:
            self._check_lease()
            bucket.copy(source, key)
            return
        scratch = self._mirror.scratch()
        try:
            bucket.download(source, scratch)
            self._check_lease()
            bucket.put(key, scratch)
        finally:
            scratch.unlink(missing_ok=True)

    def _replace(self, key: str, content: bytes, known: Uploaded) -> Version:
        """Only the version that this writer knows, so that it never undoes a later writer's."""
        bucket = self._mirror.bucket
        if known.version is not None:
            self._check_lease()
            with suppress(ChangedError, FileNotFoundError):
                return bucket.put(key, content, known.version)
        found = bucket.head(key)
        if self._lease:
            self._lease.renew()
        return bucket.put(key, content, found.version if found else {})

    def _delete(self, name: str) -> None:
        self._check_lease()
        self._mirror.bucket.delete(self._mirror.key(name))
        with self._mirror.lock:
            del self._mirror.uploaded[name]

    def _note_failure(self, error: Exception) -> None:
        self.fault = error if isinstance(error, RunError) else RunError(files.reason(error))
        now = time.monotonic()
        if self._progressed > self._failed:  # Patience counts from here, however long a try took.
            self._progressed = now
        self._failed = now
        self._failing_since = self._failing_since or now
        seconds = now - self._failing_since
        if seconds > _QUIET_SECONDS and (not self._said or now - self._said > _REMINDER_SECONDS):
            self._said = now
            notices.say(
                f"{self.fault} Uploads have failed for {seconds:.0f} s, and are being tried again. "
                f"{self.at_risk()}."
            )
