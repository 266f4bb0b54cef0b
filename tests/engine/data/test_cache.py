"""The cache and users' files, which may be damaged or replaced at any moment."""

import gc
import gzip
import os
import stat
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from trainer import InputError, RunError
from trainer.config.places import cache_folder
from trainer.config.recipe import read_recipe
from trainer.core.engine.data import npy
from trainer.core.engine.data.arrays import ArrayData
from trainer.core.engine.protocols.data import DataRequest
from trainer.core.kits.language.data import text
from trainer.core.kits.tables.data.data import TableData


def write(name, start):
    Path(name).write_text("x,y\n" + "".join(f"{(start + n) ** 2},{n % 2}\n" for n in range(300)))


def opened(name):
    return TableData(path=name, label="y").open(DataRequest()).train


def test_a_flipped_bit_anywhere_in_the_cache_is_never_used(sh):
    write("t.csv", 0)
    expected = opened("t.csv")[np.arange(300)]
    paths = [path for path in Path("cache/data").glob("*/*") if path.stat().st_size]
    assert len(paths) == 6
    for path in paths:
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
        for name, array in opened("t.csv")[np.arange(300)].items():
            assert_array_equal(array, expected[name])
        assert path.read_bytes() != content


def test_a_table_that_is_replaced_while_it_is_read_leaves_nothing_in_the_cache(sh, monkeypatch):
    write("t.csv", 0)
    encode = TableData._encode
    with monkeypatch.context() as patch, pytest.raises(InputError, match="changed while"):
        patch.setattr(TableData, "_encode", lambda *given: (write("t.csv", 9), encode(*given))[1])
        opened("t.csv")
    write("t.csv", 0)
    squares = np.arange(300.0) ** 2
    expected = (squares - squares.mean()) / squares.std()
    assert np.abs(opened("t.csv")[np.arange(300)]["x"][:, 0] - expected).max() < 1e-5


def test_the_cache_keeps_to_its_limit_but_spares_what_is_in_use(sh, monkeypatch):
    def tables():
        return len(list(Path("cache/data").glob("table-*/")))

    monkeypatch.setenv("TRAINER_CACHE_GIB", "1e-6")
    for start, name in enumerate(("a.csv", "b.csv", "c.csv")):
        write(name, start)
    live = opened("a.csv")
    opened("b.csv")
    gc.collect(0)
    assert tables() == 2
    opened("c.csv")
    assert tables() == 2 and Path(live.arrays["x"].base.filename).exists()


def test_a_resume_evicts_other_data_and_none_of_its_own(sh, monkeypatch):
    write("t.csv", 0)
    write("other.csv", 1)
    monkeypatch.setenv("TRAINER_CACHE_GIB", "1e-6")
    sh("run", sh.recipe(data={"kind": "table", "path": "t.csv", "label": "y"}), "--stop-at", 0)
    (own,) = Path("cache/data").glob("table-*/index.json")
    written = own.stat().st_mtime_ns
    with monkeypatch.context() as patch:
        patch.delenv("TRAINER_CACHE_GIB")
        opened("other.csv")
    Path("cache/data/not-ours").mkdir()
    gc.collect()
    sh("resume", "runs/r", "--stop-at", 0)
    assert list(Path("cache/data").glob("*/index.json")) == [own]
    assert own.stat().st_mtime_ns == written
    assert Path("cache/data/not-ours").exists()


def test_the_cache_is_private_and_a_shared_folder_keeps_its_mode(sh, monkeypatch):
    def mode(path):
        return stat.S_IMODE(Path(path).stat().st_mode)

    for name, bits, inside in (("old", 0o777, "data"), ("team", 0o775, "x"), ("tmp", 0o1777, "")):
        Path(name, inside).mkdir(parents=True)
        Path(name).chmod(bits)
    own = f"trainer-{os.geteuid()}"
    places = {"new": "new", "old": "old", "team": f"team/{own}", "tmp": f"tmp/{own}"}
    umask = os.umask(0)
    try:
        for named, used in places.items():
            monkeypatch.setenv("TRAINER_CACHE", named)
            assert (cache_folder(), mode(used)) == (Path(used), 0o700)
    finally:
        os.umask(umask)
    assert (mode("team"), mode("tmp")) == (0o775, 0o1777)
    write("t.csv", 0)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)  # Every folder is then another's.
    with pytest.raises(RunError, match=r"cannot be made private.*TRAINER_CACHE"):
        opened("t.csv")


@pytest.mark.parametrize("small", [2**20, 0])
def test_an_array_that_is_rewritten_while_in_use_is_unaffected_or_reported(sh, monkeypatch, small):
    monkeypatch.setattr(npy, "_SMALL", small)
    Path("d").mkdir()
    np.save("d/x.npy", x := np.arange(60_000, dtype="f").reshape(-1, 2, 3))
    source, rows = ArrayData("d").open(DataRequest()).train, np.array([[9999, 0], [5, 5]])
    assert_array_equal(source[rows]["x"], x[rows])
    np.save("d/x.npy", x[:1])
    if small:
        assert_array_equal(source[rows]["x"], x[rows])
    else:
        with pytest.raises(InputError, match="rewritten"):
            source[rows]


def test_two_dots_after_a_link_name_the_file_that_the_shell_would(sh):
    Path("far/inner").mkdir(parents=True)
    Path("link").symlink_to("far/inner")
    sh.recipe("link/r.toml", data={"path": "../a.npz"})
    for overrides in ({}, {"data.path": "link/../a.npz"}):
        path = read_recipe(Path("link/r.toml"), overrides).data.arguments["path"]
        assert path == os.path.realpath("far/a.npz")


def test_a_line_past_the_limit_is_refused_without_being_read_whole(sh, monkeypatch):
    monkeypatch.setattr("trainer.core.engine.data.records.LONGEST_LINE", 1000)
    # The end is cut off, so reading that far would be another error.
    content = b'{"text": "a"}\n{"text": "' + np.random.default_rng(0).bytes(10**6).hex().encode()
    Path("t.jsonl.gz").write_bytes(gzip.compress(content)[:-99])
    with pytest.raises(InputError, match="line 2: over the limit"):
        text.TextData("t.jsonl.gz").open(DataRequest(split="order"))
