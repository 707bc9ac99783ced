"""A store in an S3 service, configured by the standard AWS variables."""

import io
import os
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import certifi
from minio import Minio
from minio.error import MinioException, S3Error
from urllib3 import PoolManager, Retry
from urllib3.exceptions import HTTPError

from otoflow.errors import OtoflowError
from otoflow.storage.system_files import is_system_file

LEASE_SECONDS = 30.0
REQUEST_TIMEOUT_SECONDS = 30.0
"""Seconds without a response before a request is retried once. The client's default adds up to 30 min."""


class BucketStore:
    def __init__(self, uri: str, environment: Mapping[str, str] = os.environ) -> None:
        self.uri = uri.rstrip("/")
        self._bucket, _, prefix = self.uri.split("://", 1)[1].partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._endpoint = environment.get("AWS_ENDPOINT_URL", "")
        address = urlsplit(self._endpoint)
        if address.scheme not in ("http", "https") or not address.netloc:
            raise OtoflowError(
                f"{uri}: set AWS_ENDPOINT_URL to the server's address, and "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY to your keys"
            )
        # The credentials are explicit, so the client never queries a cloud's metadata service.
        self._client = Minio(
            address.netloc,
            access_key=environment.get("AWS_ACCESS_KEY_ID"),
            secret_key=environment.get("AWS_SECRET_ACCESS_KEY"),
            session_token=environment.get("AWS_SESSION_TOKEN"),
            region=environment.get("AWS_DEFAULT_REGION"),
            secure=address.scheme == "https",
            http_client=PoolManager(
                timeout=REQUEST_TIMEOUT_SECONDS,
                maxsize=10,
                ca_certs=os.getenv("SSL_CERT_FILE") or certifi.where(),
                retries=Retry(5, read=1, backoff_factor=0.2, status_forcelist=[500, 502, 503, 504]),
            ),
        )
        self._lease_renewal_times: dict[str, float] = {}
        """The time at which the claim object of each held lock was last written."""
        self._client.disable_virtual_style_endpoint()

    def read(self, key: str, limit: int = -1) -> bytes:
        with self._convert_errors(key), self._client.get_object(self._bucket, self._prefix + key) as response:
            return response.read(None if limit < 0 else limit)

    def write(self, key: str, data: bytes, *, durable: bool = True) -> None:
        self._check_leases()
        self._put_object(key, data)

    def exists(self, key: str) -> bool:
        with suppress(FileNotFoundError), self._convert_errors(key):
            self._client.stat_object(self._bucket, self._prefix + key)
            return True
        return False

    def keys(self, directory: str = "") -> list[str]:
        return sorted(
            key
            for key in self._list_modification_times(directory)
            if not is_system_file(key.removeprefix(f"{directory}/"))
        )

    def delete(self, key: str) -> None:
        self._check_leases()
        for object_key in (*self._list_modification_times(key), key):
            self._remove_object(object_key)

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Hold a lease: write a claim object, and keep it only if a listing shows no other unexpired claim.

        Ages are measured by the server's clock, so a killed holder's claim expires despite clock skew. The
        next holder deletes expired claims, which stops a holder that was only disconnected from writing.
        """
        directory = f"locks/{name}"
        claim = f"{directory}/{uuid.uuid4().hex}"
        while True:
            request_time = time.time()
            self._put_object(claim, b"")
            claim_times = self._list_modification_times(directory)
            server_time = claim_times.pop(claim, None)
            if server_time and all(server_time - written > LEASE_SECONDS for written in claim_times.values()):
                break
            self._remove_object(claim)
            time.sleep(0.1 + os.urandom(1)[0] / 256)
        for expired_claim in claim_times:
            self._remove_object(expired_claim)

        released = threading.Event()

        def renew_until_released() -> None:
            while not released.wait(LEASE_SECONDS / 6):
                with suppress(OtoflowError):
                    self._renew_lease(claim)

        self._lease_renewal_times[claim] = request_time
        renewal_thread = threading.Thread(target=renew_until_released, daemon=True)
        renewal_thread.start()
        try:
            yield
        finally:
            released.set()
            renewal_thread.join()
            del self._lease_renewal_times[claim]
            with suppress(OtoflowError):  # The claim expires anyway.
                self._remove_object(claim)

    def _renew_lease(self, claim: str) -> None:
        request_time = time.time()
        if not self.exists(claim):
            raise OtoflowError(
                f"{self.uri} was unreachable for over {LEASE_SECONDS:g} s, and another process has taken "
                f"over {claim.rpartition('/')[0]}; run this again"
            )
        self._put_object(claim, b"")
        self._lease_renewal_times[claim] = request_time

    def _check_leases(self) -> None:
        for claim, renewal_time in list(self._lease_renewal_times.items()):
            if time.time() - renewal_time > LEASE_SECONDS / 2:
                self._renew_lease(claim)

    def _put_object(self, key: str, data: bytes) -> None:
        with self._convert_errors(key):
            self._client.put_object(self._bucket, self._prefix + key, io.BytesIO(data), len(data))

    def _remove_object(self, key: str) -> None:
        with self._convert_errors(key):
            self._client.remove_object(self._bucket, self._prefix + key)

    def _list_modification_times(self, directory: str) -> dict[str, float]:
        object_prefix = self._prefix + (f"{directory}/" if directory else "")
        with self._convert_errors(directory):
            return {
                item.object_name.removeprefix(self._prefix): item.last_modified.timestamp()
                for item in self._client.list_objects(self._bucket, object_prefix, recursive=True)
                if item.object_name and item.last_modified and not item.is_dir
            }

    @contextmanager
    def _convert_errors(self, key: str) -> Iterator[None]:
        """Convert the client's errors to FileNotFoundError, or to an OtoflowError with a remedy."""
        try:
            yield
        except S3Error as error:
            if error.code == "NoSuchKey":
                raise FileNotFoundError(2, "No such object", f"{self.uri}/{key}") from None
            if error.code == "XMinioStorageFull":
                remedy = "free space on its volume"
            else:
                remedy = "check the bucket's name and your access keys"
            raise OtoflowError(f"{self.uri}: {error.message} ({error.code}); {remedy}") from None
        except (HTTPError, MinioException, ValueError) as error:
            cause = getattr(error, "reason", None) or error
            raise OtoflowError(
                f"{self.uri}: the request to {self._endpoint} failed ({cause}); check that the server runs "
                "and has free space, and try again"
            ) from None
