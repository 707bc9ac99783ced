"""What the bundled store exposes."""

from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection

import httpx
import psutil
import pytest
from minio.commonconfig import CopySource
from minio.deleteobjects import DeleteObject
from minio.error import S3Error
from minio.versioningconfig import VersioningConfig


def test_seaweedfs_listens_only_on_loopback_and_sends_no_telemetry(bundled_store):
    processes = {process.name(): process for process in map(psutil.Process, bundled_store.pids)}
    listeners = {
        name: [connection.laddr for connection in process.connections() if connection.status == "LISTEN"]
        for name, process in processes.items()
    }
    assert [address.port for address in listeners["haproxy"]] == [bundled_store.port]
    assert [address.ip for address in listeners["weed"]] == ["127.0.0.2"] * 8  # Not localhost.
    assert "-master.telemetry=false" in processes["weed"].cmdline()


@pytest.mark.parametrize("path", ["/", "/images", "/images/ear.jpg", "/status"])
def test_an_unsigned_request_is_refused(bundled_store, path):
    assert httpx.get(bundled_store.url + path, trust_env=False).status_code == 403


@pytest.mark.parametrize("key", ["a/../b", "a/./b", "a\\..\\b", "a/%2e%2e/b"])
def test_a_prefix_with_a_dot_segment_is_refused(bundled_store, key):
    with pytest.raises(S3Error, match="path segment"):
        list(bundled_store.create_client("upload").list_objects("images", key))


def test_a_path_with_a_dot_segment_is_refused(bundled_store):
    url = bundled_store.create_client("upload").presigned_get_object("images", "a/SEGMENT/b")
    response = httpx.get(url.replace("SEGMENT", "%2E%2E"), trust_env=False)
    assert response.status_code == 400 and "path segment" in response.text


def test_a_bulk_deletion_works_unless_a_key_has_a_dot_segment(bundled_store):
    client, store = bundled_store.create_client("upload"), bundled_store.open_store("upload", "images/bulk")
    names = ["o'neil & co..jpg", "..a/.b"]
    for name in names:
        store.write(name, b"")
    with pytest.raises(S3Error, match="path segment"):
        list(client.remove_objects("images", [DeleteObject(f"bulk/x/../{names[0]}")]))
    assert all(map(store.exists, names))
    assert list(client.remove_objects("images", [DeleteObject(f"bulk/{name}") for name in names])) == []
    assert not any(map(store.exists, names))


@pytest.mark.parametrize("query", ["delete=&prefix=feedback%2F", "delete=&name=%zz", "name=%00&delete="])
def test_a_bulk_deletion_with_a_prefix_or_an_invalid_escape_is_refused(bundled_store, query):
    headers = {"Authorization": "AWS4-HMAC-SHA256 Credential=id/20270101/us-east-1/s3/aws4_request,"}
    with closing(HTTPConnection("127.0.0.1", bundled_store.port)) as connection:  # It sends `query` as is.
        connection.request("POST", f"/store?{query}", b"", headers)
        assert b"invalid escape, or a prefix outside a listing" in connection.getresponse().read()


def test_an_account_cannot_delete_outside_its_prefixes_or_configure_a_bucket(bundled_store):
    store = bundled_store.open_store("pipeline", "store")
    store.write("keys/pseudonym", b"key")
    with suppress(S3Error):
        list(
            bundled_store.create_client("predictor").remove_objects("store", [DeleteObject("keys/pseudonym")])
        )
    assert store.read("keys/pseudonym") == b"key"
    client = bundled_store.create_client("upload")
    for configure_bucket in (
        partial(client.set_bucket_versioning, "images", VersioningConfig("Enabled")),
        partial(client.set_bucket_policy, "images", "{}"),
        partial(client.remove_bucket, "images"),
    ):
        with pytest.raises(S3Error, match="AccessDenied"):
            configure_bucket()


def test_a_server_side_copy_is_refused(bundled_store):
    bundled_store.open_store("upload", "images").write("original", b"")
    with pytest.raises(S3Error, match="copies and form uploads are disabled"):
        bundled_store.create_client("upload").copy_object("images", "copy", CopySource("images", "original"))
