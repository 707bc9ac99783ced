"""The bundled store, and a bucket in each kind of S3 server."""

import uuid

import pytest


@pytest.fixture(scope="session")
def bundled_store(find_free_port, tmp_path_factory):
    """The bundled store, with the platform's accounts."""
    from otoflow.cluster.kustomize import get_or_create_access_keys
    from tests.faults.servers import BundledStore

    key_directory, volume = tmp_path_factory.mktemp("keys"), tmp_path_factory.mktemp("volume")
    get_or_create_access_keys(key_directory, ["root", "upload", "pipeline", "mlflow", "predictor"])
    with BundledStore(volume, find_free_port(), "platform", key_directory) as server:
        yield server


@pytest.fixture
def seaweedfs_bucket(bundled_store, monkeypatch):
    """The `s3://` URI of a new, empty bucket in the bundled store."""
    for name, value in bundled_store.get_credentials("root").items():
        monkeypatch.setenv(name, value)
    bucket_name = uuid.uuid4().hex
    bundled_store.create_client("root").make_bucket(bucket_name)
    return f"s3://{bucket_name}"


@pytest.fixture(params=["bucket", "seaweedfs_bucket"], ids=["minio", "seaweedfs"])
def any_bucket(request):
    return request.getfixturevalue(request.param)
