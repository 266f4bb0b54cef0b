"""The GPU check's own workings: its turns, and its status."""

import os
import sys
import time

import check_gpu
import pytest

pytestmark = pytest.mark.slow
TIMED = """
import sys, time
from benchmarks.peers.timing import wait_for_turn
def note(word): print(word, file=open("order", "a"), flush=True)
time.sleep(float(sys.argv[1]))
note("warm")
wait_for_turn()
note("begins")
time.sleep(0.2)
note("ends")
print(1)
"""


def test_jobs_are_timed_alone_once_all_are_warm_or_have_failed(tmp_path):
    part = check_gpu.Part(tmp_path, time.monotonic() + 60, check_gpu.environment_for(True))
    part.in_turn({wait: [sys.executable, "-c", TIMED, wait] for wait in ("0", "0.5", "never")})
    assert (tmp_path / "order").read_text().split() == ["warm"] * 2 + ["begins", "ends"] * 2
    assert part.figures == {"0": 1, "0.5": 1}
    assert "ValueError" in part.failures["never"]


def test_a_job_that_overruns_is_ended_and_fails(tmp_path):
    part = check_gpu.Part(tmp_path, time.monotonic() + 0.5, dict(os.environ))
    part.in_turn({"slow": ["sleep", 600]})
    assert "ran out of time" in part.failures["slow"]


@pytest.mark.parametrize(("ours", "fails"), [(3.0, False), (2.9, True), (float("nan"), True)])
def test_a_ratio_below_what_it_must_be_fails(tmp_path, ours, fails):
    part = check_gpu.Part(tmp_path, 0, {}, {"ours": ours, "peer": 1.0})
    part.judge(3)
    assert bool(part.failures) == fails


def test_a_sweep_that_is_quick_because_it_diverged_fails(sh, tmp_path):
    class Diverging(check_gpu.Part):
        def trainer(self, *words):
            return sh.json("sweep", sh.recipe(), "optimizer.learning_rate=1e35,1e36", *words[4:])

    check_gpu.fused(part := Diverging(tmp_path, 0, {}, is_rehearsal=True))
    assert "no score: learning_rate=1e+35" in part.failures["ours"]


def test_with_no_gpu_the_check_fails(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "argv", ["check_gpu.py", "gpt2"])
    with pytest.raises(SystemExit, match="These parts failed: gpt2"):
        check_gpu.main()
    assert "FAILED start" in capsys.readouterr().out
