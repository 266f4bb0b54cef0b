"""Requests to one bucket, through obstore. No error from here repeats what a server has said."""

import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from trainer.config.errors import InputError, RunError, install_line
from trainer.core.engine.host import files, notices

Result = TypeVar("Result")
Version = dict[str, str]

PART = 8 * 2**20
MOST_PARTS = 10_000
SILENCE = timedelta(seconds=30)  # After so long with no answer, a request has failed.
_SMALL = 2**16  # Any link sends so many bytes well within that time.
_WRITE_INTERVAL = 1.0  # GCS and R2 take one write a second to an object.
PAUSES = (0.1, 0.5, 2.0)  # Between the tries of a request that may be repeated.


class BucketError(RunError):
    """A request failed, and the server may or may not have acted on it."""

    may_pass = True


class RefusedError(BucketError):
    """The bucket is missing, or these credentials may not do that."""

    may_pass = False


class ChangedError(BucketError):
    """A conditional write found the object changed, or already there."""


class _TooSoonError(BucketError):
    """The server did nothing, as the object was written a moment ago."""


class Meta(NamedTuple):
    size: int
    modified: float
    version: Version


class Bucket:
    """A missing object raises FileNotFoundError. No other failure is an OSError, so that an outage
    is never taken for a damaged file.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self._library = notices.import_extra("obstore", "A run in a bucket", "trainer[buckets]")
        try:
            self._store = connect(url)
            self._uploads = connect(url, uploads=True)
        except ModuleNotFoundError as error:
            raise InputError(f"{url}: {error}. Run: {install_line('trainer[buckets]')}") from None
        except Exception as error:
            reason = type(error).__name__
            raise InputError(
                f"{url}: its credentials cannot be found or read ({reason})."
            ) from None

    def list(self, prefix: str) -> dict[str, Meta]:
        """All the objects below a folder."""
        found = self._read(
            lambda: self._library.list(self._store, prefix, chunk_size=1000).collect()
        )
        # Some tools mark each folder with an empty object.
        folders = {
            prefix,
            *(str(up) for each in found for up in PurePosixPath(each["path"]).parents),
        }
        return {e["path"]: _meta(e) for e in found if e["size"] or e["path"] not in folders}

    def children(self, prefix: str) -> tuple[set[str], set[str]]:
        """The keys of the files, and of the folders, directly in a folder."""
        found = self._read(lambda: self._library.list_with_delimiter(self._store, prefix))
        return {each["path"] for each in found["objects"]}, set(found["common_prefixes"])

    def head(self, key: str) -> Meta | None:
        try:
            return _meta(self._read(lambda: self._library.head(self._store, key))) if key else None
        except FileNotFoundError:
            return None

    def get(self, key: str, start: int = 0) -> tuple[bytes, Meta]:
        def whole() -> tuple[bytes, Meta]:
            options = {"range": {"offset": start}} if start else {}
            answer = self._library.get(self._store, key, options=options)
            meta = _meta(answer.meta)
            return bytes(answer.bytes()), meta

        return self._read(whole)

    def download(self, key: str, path: Path) -> Meta:
        def whole() -> Meta:
            answer = self._library.get(self._store, key)
            meta = _meta(answer.meta)
            with files.writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                draft = path.with_name(f".partial-{os.urandom(4).hex()}")
                with draft.open("wb") as file:
                    file.writelines(answer.stream())
                draft.replace(path)
            return meta

        return self._read(whole)

    def put(self, key: str, content: bytes | Path, only: Version | None = None) -> Version:
        """`only` is the version that it must replace, and empty if there must be none."""
        mode = "overwrite" if only is None else only or "create"
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        store = self._store if size <= _SMALL else self._uploads
        part = max(PART, math.ceil(size / MOST_PARTS))
        settings = {"mode": mode, "chunk_size": part, "max_concurrency": 4}
        return _version(self._write(lambda: self._library.put(store, key, content, **settings)))

    def copy(self, source: str, key: str) -> None:
        self._write(lambda: self._library.copy(self._uploads, source, key))

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._write(lambda: self._library.delete(self._store, key))

    def _write(self, request: Callable[[], Result]) -> Result:
        with suppress(_TooSoonError):
            return self._once(request)
        time.sleep(_WRITE_INTERVAL)
        return self._once(request)

    def _read(self, request: Callable[[], Result]) -> Result:
        return repeated(lambda: self._once(request))

    def _once(self, request: Callable[[], Result]) -> Result:
        errors = self._library.exceptions
        try:
            return request()
        except (errors.AlreadyExistsError, errors.PreconditionError):
            raise ChangedError(f"An object in {self.url} has changed meanwhile.") from None
        except (errors.BaseError, OSError, ValueError, NotImplementedError) as error:
            raise self._explained(error) from None

    def _explained(self, error: Exception) -> Exception:
        """A server's own words may hold the key's id or a signature."""
        code = re.search(r"<Code>(\w+)</Code>", str(error))
        status = re.search(r"status code: (\d+)", str(error))
        reason = code[1] if code else f"status {status[1]}" if status else "no answer"
        number = int(status[1]) if status else 0
        if reason == "NoSuchBucket":
            return RefusedError(f"There is no bucket {self.url}. Make it first, or check its name.")
        if reason == "ExpiredToken" or "credential provider" in str(error):
            return BucketError(
                f"The login for {self.url} has expired, or could not be renewed. Log in again."
            )
        if isinstance(error, FileNotFoundError | self._library.exceptions.NotFoundError):
            return FileNotFoundError(2, os.strerror(2))
        if number in (401, 403) or "Permission" in type(error).__name__:
            return RefusedError(
                f"{self.url} refused a request ({reason}). Check the credentials, and that they "
                "may read, write and delete there."
            )
        if number == 501 or isinstance(error, NotImplementedError):
            return RefusedError(f"{self.url} cannot do conditional writes, which a run needs.")
        if "redirect" in str(error).lower():
            return RefusedError(f"{self.url} is in another region. Name that in AWS_REGION.")
        kind = _TooSoonError if number == 429 else BucketError
        return kind(f"A request to {self.url} failed ({reason}).")


def repeated(request: Callable[[], Result]) -> Result:
    for pause in PAUSES:
        try:
            return request()
        except (RefusedError, ChangedError):
            raise
        except BucketError:
            time.sleep(pause)
    return request()


@cache
def connect(url: str, uploads: bool = False) -> Any:
    """obstore's store for a bucket. That for `uploads` has patience with a slow link."""
    from obstore import store

    scheme, _, name = url.partition("://")
    kind, login = (store.GCSStore, _google()) if scheme == "gs" else (store.S3Store, _amazon())
    options: Any = {"connect_timeout": "5s", "allow_http": True}  # If the user's endpoint says so.
    retries: Any
    if uploads:
        # No read_timeout, which also counts the sending. A part that fails is sent again alone.
        options["timeout"] = "1h"
        retries = {"max_retries": 4, "retry_timeout": timedelta(minutes=5)}
    else:
        # A download may take any time. No retries, as the lease may have run out meanwhile.
        options |= {"timeout": "30days", "read_timeout": SILENCE}
        retries = {"max_retries": 0}
    return kind(name, client_options=options, retry_config=retries, **login)


@cache
def _amazon() -> dict[str, Any]:
    """The credentials, region and endpoint that AWS's own command line would use."""
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
    # botocore renews credentials only in their last minutes, so obstore must not keep them.
    provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=1))
    endpoint = session.client("s3").meta.endpoint_url
    if re.fullmatch(r"https://s3(\.[\w-]+)?\.amazonaws\.com", endpoint):
        return {"credential_provider": provider}  # obstore makes this one from the region.
    return {"credential_provider": provider, "endpoint": endpoint}


@cache
def _google() -> dict[str, Any]:
    """obstore alone knows no federated or impersonated login."""
    import google.auth
    from obstore.auth.google import GoogleCredentialProvider

    credentials, _ = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
    return {"credential_provider": GoogleCredentialProvider(credentials)}


def _meta(found: Any) -> Meta:
    return Meta(found["size"], found["last_modified"].timestamp(), _version(found))


def _version(found: Any) -> Version:
    """S3 goes by the first, and GCS by the second."""
    return {key: found[key] for key in ("e_tag", "version") if found[key]}
