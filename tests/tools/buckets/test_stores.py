"""A store's promises: on the file system, in the library's in-memory bucket, and on a server.

test_real_server.py starts a server, and names its bucket in TRAINER_TEST_BUCKET.
"""

import itertools
import json
import math
import os
import random
import threading
import time
import uuid
from contextlib import contextmanager, nullcontext
from pathlib import Path

import obstore
import pytest
from numpy.testing import assert_array_equal
from obstore.store import MemoryStore

import trainer
from trainer.config.places import user_path
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.store import LEASE, InUseError
from trainer.core.engine.storage.stores import store_at
from trainer.core.tools.buckets import client, lease, reader, uploader, writer
from trainer.core.tools.buckets.store import BucketStore

SERVER = os.environ.get("TRAINER_TEST_BUCKET")
BUCKETS = ["memory", *["server"] * bool(SERVER)]
REQUESTS = ("put", "get", "head", "delete", "copy", "list", "list_with_delimiter")
SAVING = {"checkpoint": {"every": 5, "keep": 2}, "eval": {"every": 5, "metric": "loss"}}


@pytest.fixture
def held(monkeypatch):
    """The stores that are locked. Nothing may read or write their files behind their backs."""
    stores, locked, side = [], BucketStore.locked, BucketStore._side.fget

    @contextmanager
    def noted(store, *tries, **named):
        with locked(store, *tries, **named):
            stores.append(store)
            try:
                yield
            finally:
                stores.remove(store)

    def checked(store):
        if isinstance(found := side(store), reader.Reader) and store.name != "plugins":
            assert not any(store.path.is_relative_to(each.path) for each in stores), store
        return found

    monkeypatch.setattr(BucketStore, "locked", noted)
    monkeypatch.setattr(BucketStore, "_side", property(checked))
    return stores


@pytest.fixture
def place(request, sh, held, monkeypatch):
    monkeypatch.setenv("TRAINER_LEASE_SECONDS", "1.5")
    monkeypatch.setattr(client, "PAUSES", (0.001, 0.001))
    if request.param == "memory":
        memory = MemoryStore()
        monkeypatch.setattr(client, "connect", lambda url, uploads=False: memory)
    return {"memory": "s3://b/k", "server": f"{SERVER}/{uuid.uuid4()}"}.get(request.param, "here")


everywhere = pytest.mark.parametrize("place", ["disk", *BUCKETS], indirect=True)
in_buckets = pytest.mark.parametrize("place", BUCKETS, indirect=True)


class Wire:
    """Sees each request, and fails those for which `fails` says "before" or "after"."""

    def __init__(self, monkeypatch):
        self.seen = []
        self.fails = lambda kind, key: None
        for kind in REQUESTS:
            monkeypatch.setattr(obstore, kind, self._through(kind, getattr(obstore, kind)))

    def _through(self, kind, request):
        def send(store, key, *more, **named):
            self.seen.append((kind, key))
            if (when := self.fails(kind, key)) != "before":
                answer = request(store, key, *more, **named)
            if when:
                raise obstore.exceptions.GenericError("broken: Credential=SECRET")
            return answer

        return send


@pytest.fixture
def wire(monkeypatch):
    return Wire(monkeypatch)


def bucket_and_key(place):
    found = reader.Reader(user_path(place))
    return found.bucket, found.key


def copy(source, target):
    """As a sync tool would."""
    source, target = (store_at(user_path(each)) for each in (source, target))
    for name in source.files():
        (target / name).put((source / name).get())


@everywhere
def test_what_a_writer_leaves_is_what_a_reader_finds(place):
    root = store_at(user_path(place))
    with root.locked():
        assert root.is_locked()
        (root / "a/b").put("one")
        (root / "a/empty").put(b"")
        (root / "ab").put("other")
        (root / "log").append(b"1")
    assert not root.is_locked()
    with root.locked():
        (root / "log").append(b"2")
        (root / "a").move_to(root / "c/d")
        assert (root / "c").files() == ["d/b", "d/empty"]
        assert not (root / "a").exists()
        (root / "ab").delete()
    assert [name for name in root.files() if name[0] != "."] == ["c/d/b", "c/d/empty", "log"]
    assert root.folders() == ["c"]
    assert ((root / "log").get(), (root / "log").get(start=1)) == (b"12", b"2")
    assert ((root / "c/d").local() / "b").read_text() == "one"
    assert (root / "c/d/b").status().size == 3
    with pytest.raises(FileNotFoundError):
        (root / "ab").get()


@everywhere
def test_a_second_writer_is_refused(place):
    root = store_at(user_path(place))
    with root.locked():
        for tries in (0, 10):
            with pytest.raises(InUseError), root.locked(tries):
                pass


@in_buckets
@pytest.mark.slow
def test_a_run_in_a_bucket_is_the_local_run(sh, place, wire):
    tables = {"model": sh.model("Normed"), "targets": {"ema": {"kind": "ema"}}}
    sh("run", sh.recipe(**SAVING, **tables, params={"freeze": ["norm"]}), "--dir", "local")
    sh("run", "r.toml", "--dir", f"{place}/r", "--stop-at", 7)
    sh("resume", f"{place}/r/checkpoints/5", "--dir", f"{place}/fork")
    assert sh.json("run", "r.toml", "--dir", f"{place}/r", "--resume")["dir"] == f"{place}/r"
    sh("run", "r.toml", "--dir", "half", "--stop-at", 7)
    copy("half", f"{place}/up")
    sh("resume", f"{place}/up")
    copy(f"{place}/r", "down")
    for run in (f"{place}/r", f"{place}/fork", f"{place}/up", "down"):
        found = sh.json("inspect", run, "--verify")
        assert (found["digest"], found["damaged"]) == (sh.digest("local"), {})
    assert sh.history("down") == sh.history("local")
    assert not list(Path("cache/buckets").glob("*/writer-*"))

    wire.seen.clear()
    assert [run["status"] for run in sh.json("ls", place)["runs"]] == ["finished"] * 3
    assert not [key for _, key in wire.seen if "safetensors" in key]
    store_at(user_path(place)).forget()
    ema = sh.weights(f"{place}/r", "--weights", "ema")
    assert not [key for kind, key in wire.seen if kind == "get" and "optimizer" in key]
    for name, array in sh.weights("local", "--weights", "ema").items():
        assert_array_equal(ema[name], array)
    taught = [f"warm_start.path={place}/r", "targets.t.kind=frozen", f"targets.t.path={place}/r"]
    sh("run", "r.toml", "--dir", "warm", "--stop-at", 0, *(f"--set={each}" for each in taught))
    assert sh.json("diff", f"{place}/r", "warm")["max"] == 0
    assert not Path("s3:").exists()


@in_buckets
@pytest.mark.slow
def test_the_bucket_is_a_whole_run_after_every_write(sh, place, wire, monkeypatch):
    """Through a start, saves, a rewind and a fork, with uploads that lag behind."""
    monkeypatch.setattr(uploader, "_AT_ONCE", 1)
    Path("own.py").write_text(
        "def loss(model, batch, step):\n    return (model(batch['x']) ** 2).mean() / (step != 17)\n"
    )
    task = {"kind": "own.py:loss"}
    sh.recipe(
        task=task, run={"on_spike": "rewind", "steps": 40}, checkpoint={"every": 4, "keep": 1}
    )
    states = []

    def note(kind, key):
        if kind in ("put", "delete", "copy") and not key.endswith(LEASE):
            bucket = client.connect("/".join(place.split("/")[:3]))
            keys = [each["path"] for each in bucket.list(key.split("/r/")[0]).collect()]
            states.append({k.split("/r/")[1]: bytes(bucket.get(k).bytes()) for k in keys})

    wire.fails = note
    sh("run", "r.toml", "--dir", f"{place}/r")
    wire.fails = lambda kind, key: None
    expected = sh.digest(f"{place}/r")
    has_saved = False
    for number, state in enumerate(states):
        for name, content in state.items():
            store_at(Path(str(number), name)).put(content)
        folder = RunFolder(Path(str(number)))
        whole = [s for s in folder.steps() if (folder.checkpoints / s / "checkpoint.json").exists()]
        assert whole or not has_saved
        has_saved = bool(whole)
        if whole and (target := folder.read_metadata().last_step_to_keep) < math.inf:
            assert target in whole
            rewinding = number
        for step in (s for s in whole if s <= folder.read_metadata().last_step_to_keep):
            assert not folder.history_fault(folder.open(step).verify())
    RunFolder(Path(str(rewinding))).store.copy_to(store_at(Path("lost")))
    lost = RunFolder(Path("lost"))
    (lost.checkpoints / lost.read_metadata().last_step_to_keep / "checkpoint.json").delete()
    some = {rewinding, *range(0, len(states), 1 if SERVER else len(states) // 3)}
    for number in ["lost", *sorted(some)]:
        sh("run", "r.toml", "--dir", number, "--resume")
        assert sh.digest(number) == expected


@in_buckets
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.sampled(1)
def test_failing_each_request_in_turn_loses_nothing(sh, place, wire, when):
    """Without a server, one pass fails requests some seven apart."""
    sh("run", sh.recipe(run={"steps": 4}, checkpoint={"every": 2, "keep": 1}), "--dir", "local")
    expected = sh.digest("local")
    due = set(itertools.accumulate(random.Random(0).choices(range(5, 10), k=9999)))
    for failed in itertools.count():
        numbers = itertools.count()

        def fails(kind, key, numbers=numbers, failed=failed):
            is_due = next(numbers) == failed if SERVER else next(numbers) in due
            return when if is_due else None

        wire.fails = fails
        trainer.run("r.toml", f"{place}/{failed}", stop_at=2)
        trainer.resume(f"{place}/{failed}", stop_at=3)
        trainer.resume(f"{place}/{failed}", dir=f"{place}/fork-{failed}")
        wire.fails = lambda kind, key: None
        found = sh.json("inspect", f"{place}/fork-{failed}", "--verify")
        assert (found["digest"], found["damaged"]) == (expected, {})
        if not SERVER or next(numbers) <= failed:
            print(f"{failed} requests were failed in turn.")
            return


@in_buckets
def test_a_writer_that_has_lost_its_lease_changes_nothing(place, wire):
    root = store_at(user_path(place))
    with pytest.raises(trainer.RunError, match="taken over"), root.locked():
        (root / "file").put("old")
        root.flush()
        main = threading.current_thread()
        wire.fails = lambda kind, key: None if threading.current_thread() is main else "before"
        (root / "file").delete()
        (root / "late").put("late")
        second = lease.Lease(*bucket_and_key(f"{place}/{LEASE}"), "second")
        second.take(waits=True)
        wire.fails = lambda kind, key: None
        root.flush()
    second.release()
    assert root.names() == ["file"]


@in_buckets
def test_a_dead_writers_last_renewal_may_arrive_late(place, monkeypatch):
    monkeypatch.setenv("TRAINER_LEASE_SECONDS", "0.3")
    dead, second = (lease.Lease(*bucket_and_key(f"{place}/{LEASE}"), place) for _ in range(2))
    dead.renew()
    monkeypatch.setattr(lease.notices, "say", lambda waiting: dead.renew())
    second.take(waits=True)
    with pytest.raises(lease.LostError, match="taken over"):
        dead.renew()
    second.release()


def delete_objects(place, below):
    """As a user or a lifecycle rule would, behind the writer's back."""
    bucket, prefix = bucket_and_key(place)
    for key in bucket.list(prefix):
        if key.startswith(f"{prefix}/{below}"):
            bucket.delete(key)


@in_buckets
def test_objects_that_are_deleted_during_a_run_are_uploaded_again(sh, place, held, monkeypatch):
    monkeypatch.setenv("TRAINER_LEASE_SECONDS", "30")
    sh("run", sh.recipe(**SAVING), "--dir", "local")

    def wipe(record):
        if record["step"] == 15:
            held[0].flush()
            delete_objects(place, "")

    trainer.run({"extends": "r.toml", "log": {"logger": wipe}}, place, progress=False)
    found = sh.json("inspect", place, "--verify")
    assert (found["digest"], found["checkpoints"]) == (sh.digest("local"), [15, 20])


@in_buckets
@pytest.mark.parametrize(("step", "is_needed"), [(1, True), (2, False)])
def test_a_deleted_checkpoint_that_only_the_bucket_had_is_missed_if_needed(place, step, is_needed):
    root = store_at(user_path(place))
    with root.locked():
        for each in (1, 2, 3):
            (root / f"checkpoints/{each}/shards/a").put("a")
            (root / f"checkpoints/{each}/checkpoint.json").put_json({"progress": {"best_step": 1}})
    failure = pytest.raises(trainer.RunError, match="during the run: checkpoints/1/shards/a")
    with failure if is_needed else nullcontext(), root.locked():
        delete_objects(place, f"checkpoints/{step}/shards")
        (root / "new").put("new")
    assert RunFolder(root.path).steps() == sorted({1, 2, 3} - {step})


@in_buckets
def test_a_lease_that_was_deleted_out_of_sight_is_not_taken_again(place, monkeypatch):
    root = store_at(user_path(place))
    with pytest.raises(trainer.RunError, match="was deleted"), root.locked():
        times = itertools.count(lease._now() + 99, 99)
        monkeypatch.setattr(lease, "_now", lambda: next(times))
        delete_objects(place, LEASE)
        (root / "late").put("late")
    assert not root.names()


@in_buckets
def test_threads_that_read_at_once_share_one_folder(place, monkeypatch):
    root = store_at(user_path(place))
    for name in "abcd":
        (root / name).put(name)
    monkeypatch.setattr(reader, "abandoned", lambda *given: time.sleep(0.05) or [])
    assert sorted(path.name for path in root.local().iterdir()) == [*"abcd"]


@in_buckets
def test_an_outage_is_ridden_out_or_else_the_work_is_kept(sh, place, wire, monkeypatch):
    monkeypatch.setattr(uploader, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(writer, "PATIENCE", 1)
    sh("run", sh.recipe(**SAVING), "--dir", "local")
    for name, last in (("brief", 15), ("long", 99)):

        def cut(record, last=last):
            wire.fails = lambda kind, key: "before" if record["step"] < last else None
            time.sleep(0.1)

        recipe = {"extends": "r.toml", "log": {"logger": cut}}
        if name == "brief":
            trainer.run(recipe, f"{place}/{name}", progress=False)
            assert sh.digest(f"{place}/{name}") == sh.digest("local")
            continue
        with pytest.raises(trainer.RunError, match=r"no checkpoint.*up to step 20") as failure:
            trainer.run(recipe, f"{place}/{name}", progress=False)
    (kept,) = Path("cache/buckets").glob("*/unsent-*")
    assert str(kept) in str(failure.value)
    assert "SECRET" not in str(failure.value)
    assert sh.digest(kept) == sh.digest("local")


@in_buckets
def test_damage_in_a_bucket_is_found_and_set_aside(sh, place):
    sh("run", sh.recipe(checkpoint={"every": 5}), "--dir", place)
    expected = sh.digest(place)
    shards = store_at(user_path(place)) / "checkpoints/20/shards"
    file = shards / min(shards.names())
    file.put(file.get()[:-1] + b"?")
    assert "--step N" in sh("eval", place, status=2).err
    assert sh.json("eval", place, "--step", 15)["step"] == 15
    assert "damaged" in sh("resume", place).err
    assert sh.digest(place) == expected
    assert (store_at(user_path(place)) / "damaged/20/checkpoint.json").exists()


@in_buckets
def test_the_requests_of_a_save_do_not_grow(sh, place, wire):
    counts = []
    for steps in (20, 400):
        sh("run", sh.recipe(run={"steps": 500}), "--dir", f"{place}/{steps}", "--stop-at", steps)
        wire.seen.clear()
        sh("resume", f"{place}/{steps}", "--stop-at", steps + 1)
        counts.append(len([key for _, key in wire.seen if "checkpoints/" in key]))
    assert counts[0] == counts[1]


@in_buckets
def test_a_server_that_ignores_conditions_is_refused(sh, place, monkeypatch):
    put = obstore.put
    monkeypatch.setattr(obstore, "put", lambda *given, mode, **named: put(*given, **named))
    assert "conditional" in sh("run", sh.recipe(), "--dir", place, status=1).err


@in_buckets
@pytest.mark.slow
def test_a_sweep_is_watched_and_reported(sh, place):
    sh("sweep", sh.recipe(**SAVING), "--dir", place, "--grid", "optimizer.learning_rate=0.1,0.01")
    sh("sweep", "r.toml", "--dir", place, "--grid", "optimizer.learning_rate=0.2,0.3", "--fuse")
    best = sh.json("compare", place)["rows"][0]["runs"][0]
    watched = sh.json("eval", best, "--watch")["scores"]
    assert [each["step"] for each in watched] == sh.json("inspect", best)["checkpoints"]
    stored = json.loads((store_at(user_path(best)) / "scores/watched/20.json").get())
    assert stored["metrics"]["loss"] == sh.json("eval", best, "--step", 20)["loss"]
    sh("report", best, "--out", "r.html")
    assert "scores/watched/loss" in Path("r.html").read_text()


@in_buckets
def test_what_a_killed_writer_had_not_uploaded_is_kept(sh, place):
    sh("run", sh.recipe(), "--dir", place, "--stop-at", 5)
    (home,) = (each for each in Path("cache/buckets").iterdir() if "reader" not in each.name)
    sh("run", "r.toml", "--dir", home / "writer-dead", "--stop-at", 9)
    assert "had not uploaded its step 9" in sh("resume", place).err
    assert sh.json("inspect", home / "killed")["step"] == 9


def test_an_address_may_hold_no_secret(sh):
    assert "SECRET" not in sh("run", sh.recipe(), "--dir", "s3://id:SECRET@b/k", status=2).err
