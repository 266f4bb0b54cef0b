"""What real services limit, and how logins are found, against a server on loopback."""

import json
import os
import threading
import time
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

import pytest
from bucket_server import Server

import trainer
from trainer.config.places import user_path
from trainer.core.engine.storage.stores import store_at
from trainer.core.tools.buckets import client, uploader, writer

pytestmark = pytest.mark.slow
LARGE = os.urandom(2**19)


@pytest.fixture
def server(sh, monkeypatch):
    """It is the proxy too, so that no mistake in an address can leave this machine."""
    server = Server()
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": server.url,
        "AWS_ACCESS_KEY_ID": "static",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_CONFIG_FILE": "config",
        "AWS_SHARED_CREDENTIALS_FILE": "credentials",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_GCE_CHECK": "true",
        **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), server.url),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1"),
    }.items():
        monkeypatch.setenv(name, value)
    for module in (client, uploader):
        monkeypatch.setattr(module, "PART", 2**15)
    monkeypatch.setattr(writer, "PATIENCE", 3)
    for name in ("connect", "_amazon", "_google"):
        monkeypatch.setattr(client, name, cache(getattr(client, name).__wrapped__))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def root(server):
    return store_at(user_path("s3://b/r"))


def fail_once(server, is_chosen):
    failures = iter([(503, "SlowDown")])
    server.answer = lambda *request: next(failures, None) if is_chosen(*request) else None


def test_a_slow_link_delivers_in_both_directions(server, root, monkeypatch):
    """Each part, and the history, takes longer than a server may be silent or a run is patient."""
    monkeypatch.setattr(client, "SILENCE", timedelta(seconds=0.5))
    monkeypatch.setattr(client, "PART", 2**17)
    monkeypatch.setattr(writer, "PATIENCE", 0.5)
    with root.locked():
        server.bytes_a_second = 2**19
        fail_once(server, lambda method, key, query: key.endswith("jsonl"))
        (root / "snapshots/a").put(LARGE)
        (root / "metrics.jsonl").put(LARGE)
    assert (root / "snapshots/a").local().read_bytes() == (root / "metrics.jsonl").get() == LARGE


def test_a_server_that_falls_silent_in_an_upload_ends_the_wait(server, root, monkeypatch):
    monkeypatch.setattr(client, "SILENCE", timedelta(seconds=0.1))
    monkeypatch.setenv("TRAINER_LEASE_SECONDS", "3")
    answers = threading.Event()
    with pytest.raises(trainer.RunError, match="stopped taking uploads"), root.locked():
        server.answer = lambda *request: answers.wait(60) and None
        (root / "snapshots/a").put(LARGE)
    answers.set()


def test_a_part_that_fails_is_sent_again_alone(server, root):
    fail_once(server, lambda method, key, query: query.get("partNumber") == "9")
    with root.locked():
        (root / "snapshots/a").put(LARGE)
    sent = [int(query["partNumber"]) for _, _, query, _ in server.seen if "partNumber" in query]
    assert sorted(sent) == sorted([*range(1, 17), 9])
    assert server.objects["r/snapshots/a"].content == LARGE


def test_a_file_never_has_too_many_parts(server, root, monkeypatch):
    server.most_parts = 5
    monkeypatch.setattr(client, "MOST_PARTS", 5)
    with root.locked():
        (root / "snapshots/a").put(LARGE)
    assert server.objects["r/snapshots/a"].content == LARGE


def test_a_file_too_large_to_copy_is_moved_all_the_same(server, root, monkeypatch):
    server.largest_copy = 1000
    monkeypatch.setattr(uploader, "_LARGEST_COPY", 1000)
    with root.locked():
        (root / "snapshots/large").put(LARGE)
        (root / "snapshots/small").put(b"small")
    with root.locked():
        (root / "snapshots").move_to(root / "discarded")
    found = {key: each.content for key, each in server.objects.items() if key != "r/.lease"}
    assert found == {"r/discarded/large": LARGE, "r/discarded/small": b"small"}
    assert ("GET", "r/snapshots/small") not in [request[:2] for request in server.seen]


def test_a_run_keeps_to_one_write_a_second_of_an_object(sh, server, monkeypatch):
    server.write_interval = 1
    monkeypatch.setattr(writer, "PATIENCE", 30)
    sh("run", sh.recipe(checkpoint={"every": 10}), "--dir", "local")
    sh("run", "r.toml", "--dir", "s3://b/r", "--stop-at", 10)
    assert "failed" not in sh("resume", "s3://b/r").err
    assert sh.json("inspect", "s3://b/r", "--verify")["digest"] == sh.digest("local")


@pytest.mark.parametrize("keys", ["environment", "profile"])
@pytest.mark.parametrize("region", [None, "AWS_REGION", "AWS_DEFAULT_REGION"])
def test_the_region_and_the_endpoint_are_those_of_the_aws_cli(
    server, root, monkeypatch, keys, region
):
    Path("config").write_text(f"[profile p]\nregion = eu-west-3\nendpoint_url = {server.url}\n")
    Path("credentials").write_text("[p]\naws_access_key_id = own\naws_secret_access_key = s\n")
    monkeypatch.setenv("AWS_PROFILE", "p")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    if keys == "profile":
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    if region:
        monkeypatch.setenv(region, "ap-south-1")
    assert server.url in client.connect("s3://b").config.values()
    assert not root.is_file()
    signer = "own" if keys == "profile" else "static"
    assert f"Credential={signer}/" in server.seen[-1][-1]
    assert f"/{'ap-south-1' if region else 'eu-west-3'}/s3/" in server.seen[-1][-1]


def test_a_login_is_renewed_and_its_end_is_named(server, root, monkeypatch):
    def log_in(name):
        end = datetime.now(UTC) + timedelta(minutes=9)
        keys = {"AccessKeyId": name, "SecretAccessKey": "s", "Expiration": end.isoformat()}
        Path("login").write_text(json.dumps({"Version": 1, **keys}))
        time.sleep(0.2)  # obstore asks for credentials at most ten times a second.

    Path("config").write_text("[default]\ncredential_process = cat login\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setattr(client, "PAUSES", ())
    for name in ("first", "second"):
        log_in(name)
        assert not root.is_file()
        assert f"Credential={name}/" in server.seen[-1][-1]
    Path("login").unlink()
    time.sleep(0.2)
    with pytest.raises(trainer.RunError, match="Log in again"):
        root.is_file()
    log_in("third")
    assert not root.is_file()
    server.answer = lambda *request: (400, "ExpiredToken")
    with pytest.raises(trainer.RunError, match="Log in again"):
        root.get()


def test_a_federated_login_to_google_trains_a_run(sh, server, monkeypatch):
    login = {
        "type": "external_account",
        "audience": "pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{server.url}/v1/token",
        "credential_source": {"file": "token"},
    }
    Path("token").write_text("me")
    Path("login.json").write_text(json.dumps(login))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "login.json")
    monkeypatch.setenv("GOOGLE_BASE_URL", server.url)
    sh("run", sh.recipe(), "--dir", "local")
    sh("run", "r.toml", "--dir", "gs://b/r", "--stop-at", 10)
    sh("resume", "gs://b/r")
    assert sh.digest("gs://b/r") == sh.digest("local")
    assert {request[-1] for request in server.seen if request[1] != "token"} == {"Bearer for-me"}
    Path("token").unlink()
    time.sleep(0.2)
    assert "Log in again" in sh("inspect", "gs://b/r", status=1).err
