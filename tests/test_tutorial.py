"""docs/tutorial.md, followed to the letter. It trains with users' compiler settings."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()


@pytest.mark.slow
def test_the_tutorials_commands_do_what_it_says(sh, users_environment):
    for name, content in re.findall(r"Save this as `(.+?)`:\n\n```\w+\n(.*?)```", PAGE, re.S):
        Path(name).write_text(content)
    shown = []
    for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S)).splitlines():
        program, *words = line.partition("#")[0].split()
        if program == "trainer" and words[0] not in ("run", "resume"):
            shown.append(sh(*words).out)
            continue
        command = [sys.executable, *(["-m", program] if program == "trainer" else []), *words]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=users_environment, **pipes) as process:
            if interrupts := "Ctrl-C" in line:
                next(said for said in process.stderr if "eval/loss" in said)
                process.send_signal(signal.SIGINT)
            out, err = process.communicate()
        assert process.returncode == (130 if interrupts else 0), err
        shown.append(out)

    _, counted, without_biases, stopped, finished, model, ema, _, used = shown
    assert "Total: 193 " in counted and "Total: 128 " in without_biases
    assert "trainer resume runs/curve" in stopped and "Finished at step 200,000" in finished
    model, ema = (float(re.search(r"loss +(\S+)", out)[1]) for out in (model, ema))
    assert ema < model
    assert load_file("curve.safetensors")["hidden/kernel"].shape == (1, 64)
    assert float(used) == pytest.approx(1, abs=0.1)
