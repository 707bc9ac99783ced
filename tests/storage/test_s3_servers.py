"""The S3 behaviour that otoflow and MLflow rely on, in the bundled store and in MinIO."""

import os
from concurrent.futures import ThreadPoolExecutor

import boto3
import httpx
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

from otoflow.storage.store import open_store


@pytest.fixture
def client(any_bucket):
    options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"], "region_name": "us-east-1"}
    return boto3.Session().client("s3", **options, config=Config(signature_version="s3v4"))


@pytest.fixture
def bucket_name(any_bucket):
    return any_bucket.removeprefix("s3://")


@pytest.mark.parametrize("condition_name", ["IfNoneMatch", "IfMatch"])
def test_exactly_one_of_several_concurrent_conditional_writes_succeeds(client, bucket_name, condition_name):
    location = {"Bucket": bucket_name, "Key": "contended"}
    condition = client.put_object(**location, Body=b"old")["ETag"] if condition_name == "IfMatch" else "*"

    def write_conditionally(body):
        try:
            client.put_object(**location, Body=body, **{condition_name: condition})
        except ClientError as error:
            assert error.response["Error"]["Code"] == "PreconditionFailed"
            return None
        return body

    with ThreadPoolExecutor(4) as pool:
        written_bodies = list(filter(None, pool.map(write_conditionally, [b"a", b"b", b"c", b"d"])))
    assert written_bodies == [client.get_object(**location)["Body"].read()]


def test_a_multipart_upload_is_read_back_by_range_and_by_presigned_url(any_bucket, client, bucket_name):
    store, data = open_store(any_bucket), os.urandom(6 << 20)
    store.write("model.onnx", data)
    assert store.read("model.onnx", 10) == data[:10]
    url = client.generate_presigned_url("get_object", {"Bucket": bucket_name, "Key": "model.onnx"})
    assert httpx.get(url, trust_env=False).content == data


def test_a_paginated_listing_has_every_key_once(any_bucket, client, bucket_name):
    keys = ["a-b/1", "a.b", "a/1", "a/2/1", "a/2/2", "a/3", "ab/1"]
    for key in keys:
        open_store(any_bucket).write(key, b"")
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket_name, MaxKeys=2)
    assert sorted(pages.search("Contents[].Key")) == keys
