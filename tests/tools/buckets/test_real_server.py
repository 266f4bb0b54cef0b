"""Runs in a real S3 server, which this starts on loopback: `weed`, of SeaweedFS 4.18 or later."""

import json
import random
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

import pytest
from forked import RECIPE, Command

pytestmark = [
    pytest.mark.faults,
    pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS's `weed` is not on the PATH"),
]
RUN = "s3://runs/r"
RIGHTS = {"writer": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}
READER = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "reader-secret"}
MAKE_BUCKET = """
s3 = __import__('boto3').client('s3')
s3.list_buckets()['Buckets'] or s3.create_bucket(Bucket='runs')
s3.put_object(Bucket='runs', Key='ready', Body=b'.' * 2**20)
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self):
        identities = [
            {"name": n, "credentials": [{"accessKey": n, "secretKey": f"{n}-secret"}], "actions": a}
            for n, a in RIGHTS.items()
        ]
        Path("s3.json").write_text(json.dumps({"identities": identities}))
        Path("weed").mkdir()
        ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
        self.url = f"http://127.0.0.1:{ports['s3']}"
        self.command = [
            *("weed", "server", "-dir=weed", "-s3", "-s3.config=s3.json"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-s3.port.iceberg=0", "-volume.max=99", "-master.volumeSizeLimitMB=1024"),
            *(f"-{name}.port={port}" for name, port in ports.items()),
            *(f"-{name}.port.grpc={free_port()}" for name in ports),
        ]

    def start(self):
        with open("weed.log", "a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)
        make = [sys.executable, "-c", MAKE_BUCKET]
        tries = (subprocess.run(make, capture_output=True) for _ in range(30))
        assert any(each.returncode == 0 for each in tries), Path("weed.log").read_text()[-2000:]

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(autouse=True)
def server(sh, monkeypatch, request):
    server = Server()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "writer")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "writer-secret")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("TRAINER_LEASE_SECONDS", "1.5")
    Path("r.toml").write_text(RECIPE)
    request.addfinalizer(server.stop)
    server.start()
    return server


def on_empty_disk(name, *words, **environment):
    disk = Path(f"disk-{name}").absolute()
    shutil.rmtree(disk, ignore_errors=True)
    return Command(*words, log=f"{name}.log", TRAINER_CACHE=str(disk), **environment)


def training(run, *more, name="a", **environment):
    return on_empty_disk(name, "run", "r.toml", "--dir", run, "--resume", *more, **environment)


def outcome(run):
    command = on_empty_disk("look", "inspect", run, "--verify", "--json")
    command.ended(0)
    found = json.loads(command.said)
    return {key: found[key] for key in ("step", "digest", "best_step", "damaged")}


def on_disk(*more):
    training("local", *more).ended(0)
    return outcome("local")


def test_the_promises_of_a_store_hold_and_each_request_may_fail(monkeypatch):
    monkeypatch.setenv("TRAINER_TEST_BUCKET", "s3://runs")
    tests = Path(__file__).with_name("test_stores.py")
    subprocess.run([sys.executable, "-m", "pytest", tests, "-m", "", "-k", "server"], check=True)


def test_wrong_credentials_and_buckets_are_refused_before_training():
    wrong = {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}
    for run, login in (RUN, wrong), (RUN, READER), ("s3://absent/r", READER):
        command = training(run, **login)
        command.ended(1)
        assert "Training" not in command.said and "-secret" not in command.said


@pytest.mark.parametrize("seed", range(5))
def test_a_run_that_is_killed_again_and_again_goes_on_from_an_empty_disk(seed):
    chance, status, kills = random.Random(seed), None, 0
    while status != 0:
        command = training(RUN, TRAINER_LEASE_SECONDS="0.5")
        if kills % 4:
            command.wait_for(lambda command=command: "Training" in command.said)
        if kills < 20:
            command.wait(chance.uniform(0, 2))
            command.send(SIGKILL)
        status = command.ended(0, -SIGKILL)
        kills += status != 0
        assert "damaged" not in command.said
    assert kills > 0
    assert outcome(RUN) == on_disk()


def test_of_two_writers_one_is_refused():
    both = [training(RUN, name=name) for name in "ab"]
    for each in both:
        each.ended(0, 2)
    assert sum("Training" in each.said for each in both) == 1
    assert outcome(RUN) == on_disk()


@pytest.mark.parametrize("wakes_at", ["Training", "Finished"])
def test_a_paused_writer_that_was_taken_over_stops(wakes_at):
    first = training(RUN)
    first.wait_for(lambda: "examples/s" in first.said)
    first.send(SIGSTOP)
    try:
        second = training(RUN, name="b")
        second.wait_for(lambda: wakes_at in second.said)
    finally:
        first.send(SIGCONT)
    first.ended(1)
    second.ended(0)
    assert "taken over" in first.said
    assert outcome(RUN) == on_disk()


def test_training_goes_on_through_an_outage(server):
    keys = "run.steps=100000000", "log.every=500", "eval.every=2000", "checkpoint.every=2000"
    endless = [f"--set={key}" for key in keys]
    command = training(RUN, *endless)
    command.wait_for(lambda: "examples/s" in command.said)
    server.stop()
    command.wait_for(lambda: "Uploads have failed" in command.said)
    server.start()
    command.wait_for(lambda: "caught up" in command.said)
    command.send(SIGTERM)
    command.ended(128 + SIGTERM)
    found = outcome(RUN)
    assert found["digest"] == on_disk(*endless, "--stop-at", found["step"])["digest"]


def test_two_processes_with_no_shared_disk_stop_and_resume():
    keys = "run.steps=400", "devices.sharding=fsdp", "model.hidden=[2048]", "params.freeze=[bias]"
    for run, stop in ("local", 400), (RUN, 150), (RUN, 400):
        words = [*(f"--set={key}" for key in keys), "--stop-at", stop, "--processes", 2]
        words += ["--coordinator", f"127.0.0.1:{free_port()}", "--process-id"]
        for each in [training(run, *words, n, name=f"p{n}") for n in (0, 1)]:
            each.ended(0)
    assert outcome(RUN) == outcome("local")
