"""Each guide's commands, as they are written, on small files under the names that it uses."""

import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

ROOT = Path(__file__).parents[1]
GUIDES = ROOT / "docs/guides"
DATA = ROOT / "recipes/data"
# A drafted recipe is cut short, as the tests of each kit show that the drafts learn.
BRIEFLY = ["--set", "run.steps=2", "--set", "run.batch_size=2"]


def follow(guide, environment, briefly=(), until=None):
    """Save the guide's files and run its commands. Returns what each command printed."""
    page = (GUIDES / guide).read_text()
    page = page.partition(until)[0] if until else page
    for name, content in re.findall(r"Save this as `(.+?)`:\n\n```\w+\n(.*?)```", page, re.S):
        Path(name).write_text(content)
    shown = []
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).splitlines():
        program, *words = shlex.split(line, comments=True)
        command = [sys.executable, *(["-m", program] if program == "trainer" else []), *words]
        command += BRIEFLY if set(briefly) & set(words[1:2]) and words[0] == "run" else []
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, **pipes) as process:
            if interrupts := "Ctrl-C" in line:
                next(said for said in process.stderr if "eval/loss" in said)
                process.send_signal(signal.SIGINT)
            out, err = process.communicate()
        assert process.returncode == (130 if interrupts else 0), f"{line}\n{err}"
        print(f"$ {line}\n{out}")
        shown.append(out)
    return shown


def lines_of(name):
    return Path(name).read_text().splitlines()


def test_every_guide_is_followed_here():
    source = Path(__file__).read_text()
    assert [page.name for page in GUIDES.iterdir() if f'"{page.name}"' not in source] == []


@pytest.mark.slow
def test_a_table(sh, users_environment):
    header, *rows = lines_of(DATA / "penguins.csv")
    rows = [f"id,{header.replace('species', 'y')}", *(f"{n},{row}" for n, row in enumerate(rows))]
    Path("data.csv").write_text("\n".join(rows))
    Path("new.csv").write_text("\n".join(rows[:3]))
    follow("table.md", users_environment)
    assert [line.split(",")[:2] for line in lines_of("p.csv")[1:]] == [
        ["0", "Adelie"],
        ["1", "Adelie"],
    ]
    assert "onfusion" in Path("report.html").read_text()


@pytest.mark.slow
def test_pretraining(sh, users_environment):
    Path("input.txt").write_text("".join(page.read_text() for page in ROOT.glob("docs/*.md")))
    *_, compared, _ = follow("pretraining.md", users_environment)
    assert "runs/750" in compared
    assert sh.history("runs/750")[-1]["eval/loss"] < sh.history("runs/lm")[-1]["eval/loss"]
    assert Path("model/config.json").exists()


@pytest.mark.slow
def test_your_own_model(sh, users_environment):
    shown = follow("own-model.md", users_environment)
    _, counted, without_biases, stopped, finished, model, ema, _, used = shown
    assert "Total: 193 " in counted and "Total: 128 " in without_biases
    assert "trainer resume runs/curve" in stopped and "Finished at step 200,000" in finished
    model, ema = (float(re.search(r"loss +(\S+)", out)[1]) for out in (model, ema))
    assert ema < model
    assert load_file("curve.safetensors")["hidden/kernel"].shape == (1, 64)
    assert float(used) == pytest.approx(1, abs=0.1)


@pytest.mark.parity
def test_images(sh, online, users_environment):
    transformers = pytest.importorskip("transformers")
    random = np.random.default_rng(0)
    for number in range(20):
        folder = Path("pets", ["cat", "dog"][number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(16, 16, 3), dtype="u1")).save(
            folder / f"{number}.png"
        )
    shutil.copytree("pets/cat", "new")
    follow("images.md", users_environment, briefly=["pets.toml", "images"])
    assert len(lines_of("p.csv")) == 11
    found = transformers.pipeline("image-classification", "pets-model")("new/0.png")
    assert {each["label"] for each in found} == {"cat", "dog"}


@pytest.mark.parity
def test_coming_from_transformers(sh, online, users_environment, real_data):
    transformers = pytest.importorskip("transformers")
    names = {"train.conll": "wnut17-train.conll", "e2e.csv": "e2e-dev.csv"}
    for name, real in (names | {"pairs.jsonl": "gsm8k-test.jsonl"}).items():
        Path(name).write_text("\n".join(lines_of(real_data(real))[:400]))
    rows = [f"I saw this film {n} times in all,{n % 5 + 1}\n" for n in range(40)]
    Path("reviews.csv").write_text("review,stars\n" + "".join(rows))
    follow("from-transformers.md", users_environment, briefly=["reviews.toml"])
    assert all("model_loss" in Path(f"{n}.toml").read_text() for n in ("train", "e2e", "pairs"))
    assert transformers.pipeline("text-classification", "reviews-model")("A fine film")


@pytest.mark.parity
def test_fine_tuning(sh, online, users_environment):
    for name in ("chats.jsonl", "sorting.jsonl"):
        shutil.copy(DATA / "sorting.jsonl", name)
    capitals = lines_of(ROOT / "tests/capitals.jsonl")
    Path("questions.jsonl").write_text(capitals[0])
    Path("choosing.jsonl").write_text("\n".join(capitals[:16]))
    Path("judging.jsonl").write_text("\n".join(capitals[16:]))
    Path("chats.jsonl").write_text("\n".join(lines_of("chats.jsonl")[:20]))
    shown = follow("fine-tuning.md", users_environment, ["chats.toml"], until="## llama.cpp")
    assert "Lima" in shown[2]
    assert re.search(r"judging/exact_match.*worse", shown[5])
    before, *_, after = (record["eval/judging/exact_match"] for record in sh.history("runs/sorter"))
    blended = sh.json("eval", "runs/sorter", "--blend", 0.5)["judging/exact_match"]
    assert blended - after > (before - after) / 2
