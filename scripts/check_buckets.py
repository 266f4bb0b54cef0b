"""Runs in a bucket of a real S3 server, which this starts on loopback: SeaweedFS 4.18 or later.

python scripts/check_buckets.py [--weed PATH] [--kills 200] [CHECK ...]
"""

import argparse
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import kill_test
from kill_test import Command

ROOT = Path(__file__).resolve().parents[1]
BUCKET = "s3://runs"
KEYS = {"writer": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}
LEASE = 1.5
SPEED = """
import sys, time, os, jax, jax.numpy as jnp, obstore
from contextlib import ExitStack
from pathlib import Path
from trainer.config.places import user_path
from trainer.core.engine.storage import arrays
from trainer.core.tools.buckets import client
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.staging import staging_for
arrays.import_orbax()
state = {f"model/{n}": jax.random.normal(jax.random.key(n), (10**7,)) for n in range(10)}
change = jax.jit(lambda state: jax.tree.map(jnp.negative, state), donate_argnums=0)
state = jax.block_until_ready(change(state))
for turn in range(3):
    for place in (f"local-{turn}", f"s3://runs/speed-{turn}"):
        folder = RunFolder(user_path(place))
        with folder.store.locked():
            began = time.monotonic()
            staged = folder.staging / 1
            written = staging_for(folder, ExitStack()).start(staged, staged, state, 600)
            state = jax.block_until_ready(change(state))
            stall = time.monotonic() - began
            written()
            staged.commit_to(folder.frozen / 1)
            folder.store.flush()
        print(f"{place}: stalled {stall:.2f} s, saved in {time.monotonic() - began:.2f} s")
    Path("plain").write_bytes(os.urandom(4 * 10**8))
    began = time.monotonic()
    obstore.put(client.connect("s3://runs"), f"plain-{turn}", Path("plain"))
    print(f"a plain upload: {time.monotonic() - began:.2f} s")
"""


class Server:
    def __init__(self, weed: str, folder: Path) -> None:
        identities = [
            {"name": n, "credentials": [{"accessKey": n, "secretKey": f"{n}-secret"}], "actions": a}
            for n, a in KEYS.items()
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        (folder / "weed").mkdir()
        ports = {name: _free_port() for name in ("master", "volume", "filer", "s3")}
        self._command = [
            *(weed, "server", f"-dir={folder}/weed", "-s3", f"-s3.config={folder}/s3.json"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-s3.port.iceberg=0", "-volume.max=99", "-master.volumeSizeLimitMB=1024"),
            *(f"-{name}.port={port}" for name, port in ports.items()),
            *(f"-{name}.port.grpc={_free_port()}" for name in ports),
        ]
        self._log = (folder / "weed.log").open("w")
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{ports['s3']}",
            AWS_ACCESS_KEY_ID="writer",
            AWS_SECRET_ACCESS_KEY="writer-secret",
            AWS_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
        )
        self.start()

    def start(self) -> None:
        self._process = subprocess.Popen(self._command, stdout=self._log, stderr=self._log)
        make = "s3 = __import__('boto3').client('s3')\n"
        make += "s3.list_buckets()['Buckets'] or s3.create_bucket(Bucket='runs')\n"
        make += "s3.put_object(Bucket='runs', Key='ready', Body=b'.' * 2**20)"
        for _ in range(30):
            if not subprocess.run([sys.executable, "-c", make], capture_output=True).returncode:
                return
        self.stop()
        sys.exit(f"The server did not start:\n{Path(self._log.name).read_text()[-2000:]}")

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def started(name: str, *words: object, **environment: str) -> Command:
    """With an empty disk of its own. Only the compiled programs are shared, to save time."""
    shutil.rmtree(f"disk-{name}", ignore_errors=True)
    before = dict(os.environ)
    os.environ.update(environment, TRAINER_CACHE=f"{Path.cwd()}/disk-{name}")
    command = Command(Path(f"{name}.log"), *words)
    os.environ.clear()
    os.environ.update(before)
    return command


def ended(command: Command, *statuses: int) -> str:
    command.wait(600)
    said = command.log.read_text()
    assert command.status in statuses and "-secret" not in said, (command.status, said)
    return said


def training(name: str, run: str, *more: object, **environment: str) -> Command:
    return started(name, "run", "r.toml", "--dir", run, "--resume", *more, **environment)


def wait_for(words: str, command: Command) -> None:
    command.wait(120, lambda: words in command.log.read_text())


def result(run: str) -> tuple[str, int]:
    found = json.loads(ended(started("look", "inspect", run, "--verify", "--json"), 0))
    return found["digest"], found["best_step"]


def suite(server: Server, options: argparse.Namespace) -> None:
    tests = [sys.executable, "-m", "pytest", "tests/storage/test_stores.py", "-k", "server"]
    settings = os.environ | {"TRAINER_TEST_BUCKET": BUCKET}
    subprocess.run([*tests, "-n", "2", "-rP", "--tb=short"], cwd=ROOT, env=settings, check=True)


def refusals(server: Server, options: argparse.Namespace) -> None:
    reader = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "reader-secret"}
    for run, environment in (
        (f"{BUCKET}/no", {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}),
        (f"{BUCKET}/no", reader),
        ("s3://absent/no", reader),
    ):
        said = ended(training("a", run, **environment), 1)
        assert "Training" not in said
        print(said.strip())


def kills(server: Server, options: argparse.Namespace) -> None:
    chance = random.Random(0)
    count = runs = 0
    while count < options.kills:
        runs += 1
        while True:
            command = training("a", f"{BUCKET}/kills-{runs}", TRAINER_LEASE_SECONDS="0.5")
            if count % 4:
                wait_for("Training", command)
            command.wait(chance.uniform(0, 2) if count < options.kills else 600)
            if command.status is None:
                os.kill(command.pid, signal.SIGKILL)
            assert "damaged" not in ended(command, 0, -9)
            if command.status == 0:
                break
            count += 1
        assert result(f"{BUCKET}/kills-{runs}") == result("local")
    print(f"{count} kills over {runs} runs, each resumed on an empty disk: all identical.")


def writers(server: Server, options: argparse.Namespace) -> None:
    for turn in range(3):
        both = [training(name, f"{BUCKET}/two-{turn}") for name in "ab"]
        said = [ended(each, 0, 2) for each in both]
        assert sum("Training" in each for each in said) == 1, said
        assert result(f"{BUCKET}/two-{turn}") == result("local")
    chance = random.Random(0)
    for turn in range(5):
        run = f"{BUCKET}/paused-{turn}"
        first = training("a", run)
        wait_for("examples/s", first)
        first.wait(chance.uniform(0, 0.5))
        os.kill(first.pid, signal.SIGSTOP)
        second = training("b", run)
        wait_for("Training" if turn % 2 else "Finished", second)
        os.kill(first.pid, signal.SIGCONT)
        assert "taken over" in ended(first, 1)
        ended(second, 0)
        assert result(run) == result("local")
    print("Of two writers one was refused, and a paused one stopped. The runs are whole.")


def outage(server: Server, options: argparse.Namespace) -> None:
    longer = "--set=run.steps=100000000", "--set=log.every=500", "--set=eval.every=2000"
    longer += ("--set=checkpoint.every=2000",)
    command = training("a", f"{BUCKET}/outage", *longer)
    wait_for("examples/s", command)
    command.wait(3)
    server.stop()
    command.wait(60)
    server.start()
    wait_for("caught up", command)
    os.kill(command.pid, signal.SIGTERM)
    said = ended(command, 143)
    print(*(line for line in said.splitlines() if not line.startswith("step ")), sep="\n")
    found = json.loads(
        ended(started("look", "inspect", f"{BUCKET}/outage", "--verify", "--json"), 0)
    )
    ended(training("a", "long", *longer, "--stop-at", found["step"]), 0)
    assert result("long")[0] == found["digest"]


def processes(server: Server, options: argparse.Namespace) -> None:
    """Two, with a disk each, through a stop and a resume."""
    keys = "--set=run.steps=400", "--set=devices.sharding=fsdp", "--set=model.hidden=[2048]"
    keys += ("--set=params.freeze=[bias]",)
    for run, stops in (("both", [400]), (f"{BUCKET}/both", [150, 400])):
        for stop in stops:
            joined = "--coordinator", f"127.0.0.1:{_free_port()}", "--processes", 2, "--process-id"
            both = [training(f"p{n}", run, *keys, "--stop-at", stop, *joined, n) for n in (0, 1)]
            for each in both:
                ended(each, 0)
    assert result("both") == result(f"{BUCKET}/both")
    print("Two processes with no shared disk end as two with one do.")


def speed(server: Server, options: argparse.Namespace) -> None:
    settings = os.environ | {"TRAINER_CACHE": "disk", "TRAINER_LEASE_SECONDS": "30"}
    subprocess.run([sys.executable, "-c", SPEED], env=settings, check=True)


def main() -> None:
    checks = {f.__name__: f for f in (refusals, processes, writers, outage, speed, suite, kills)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"of: {', '.join(checks)}")
    parser.add_argument("--weed", default="weed")
    parser.add_argument("--kills", type=int, default=200)
    options = parser.parse_args()
    kill_test.prepare()
    os.environ["TRAINER_LEASE_SECONDS"] = str(LEASE)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        digits = ROOT / "recipes/data/digits.npz"
        Path("r.toml").write_text(kill_test.RECIPE.format(steps=3000, digits=digits))
        server = Server(options.weed, Path(scratch))
        try:
            ended(training("a", "local"), 0)
            for name in options.checks or checks:
                checks[name](server, options)
                sys.stdout.flush()
        finally:
            server.stop()


if __name__ == "__main__":
    main()
