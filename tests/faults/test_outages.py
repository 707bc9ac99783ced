"""The S3 store, MLflow and PostgreSQL killed in the middle of a command, and then started again."""

import os
import signal
import time
from functools import partial

import pytest

from otoflow.config.taxonomy import Taxonomy
from otoflow.errors import OtoflowError
from otoflow.ingestion.ingest import ingest_sources
from otoflow.promotion.overview import list_versions_and_events
from otoflow.promotion.promote import promote_version
from otoflow.registry.client import open_registry
from otoflow.registry.lookup import load_version
from otoflow.registry.register import register_version
from otoflow.storage import s3
from otoflow.storage.store import open_store
from tests.faults.crashes import requires_fault_sweep, run_in_child, run_to_completion, sample_crash_points
from tests.faults.servers import BundledStore, MinioServer, run_platform

pytest_plugins = ["tests.plugins.mlflow_registry"]


@pytest.fixture
def s3_server(request, installation, find_free_port, tmp_path, monkeypatch):
    server_class = getattr(request, "param", MinioServer)
    passwords = installation.directory / "passwords/minio"
    with server_class(tmp_path / "s3", find_free_port(), "platform", passwords) as server:
        for name, value in server.get_credentials("pipeline").items():
            monkeypatch.setenv(name, value)
        yield server


def ingest_source(source, uri):
    s3.LEASE_SECONDS = 3
    return ingest_sources(open_store(uri), [str(source)], Taxonomy.load()).dataset


@requires_fault_sweep
@pytest.mark.parametrize("s3_server", [BundledStore], indirect=True)
def test_ingestion_recovers_from_a_store_crash(s3_server, small_source):
    reference_run = run_to_completion(ingest_source, small_source, "s3://store/whole")
    for crash_point in sample_crash_points(reference_run.effect_count * 9 // 10, 1, 3):
        store = open_store(f"s3://store/{crash_point}")
        assert (
            s3_server.url
            in run_in_child(
                ingest_source, small_source, store.uri, crash_point=crash_point, target_pids=s3_server.pids
            ).message
        )
        s3_server.kill()
        s3_server.start()
        retry_result = run_to_completion(ingest_source, small_source, store.uri).value
        assert [sample.image for sample in retry_result.samples] == [
            sample.image for sample in reference_run.value.samples
        ]
        assert len(store.keys("images")) == len(retry_result.samples)


def test_an_unresponsive_server_times_out_and_is_reported(s3_server, monkeypatch):
    monkeypatch.setattr(s3, "REQUEST_TIMEOUT_SECONDS", 0.2)
    os.kill(s3_server.pids[0], signal.SIGSTOP)
    with pytest.raises(OtoflowError, match=f"{s3_server.url} failed.*timed out.*check that the server runs"):
        open_store("s3://store").write("key", b"")


def die_holding_lock(name):
    with open_store("s3://store").lock(name):
        os.kill(os.getpid(), signal.SIGKILL)


def test_the_lease_of_a_killed_process_expires_and_is_deleted(s3_server, monkeypatch):
    assert run_in_child(die_holding_lock, "ingest").killed
    store = open_store("s3://store")
    assert store.keys("locks")
    monkeypatch.setattr(s3, "LEASE_SECONDS", 0.5)
    with store.lock("ingest"):
        pass
    assert store.keys("locks") == []


def test_a_process_that_lost_its_lease_cannot_write(s3_server, monkeypatch):
    first, second = open_store("s3://store"), open_store("s3://store")
    monkeypatch.setattr(s3, "LEASE_SECONDS", 3600)  # So that it renews nothing.
    with first.lock("ingest"):
        time.sleep(0.1)
        monkeypatch.setattr(s3, "LEASE_SECONDS", 0.5)
        with second.lock("ingest"), pytest.raises(OtoflowError, match="taken over locks/ingest"):
            first.write("key", b"")
    assert not first.exists("key")


@requires_fault_sweep
@pytest.mark.parametrize("server_name", ["s3", "mlflow", "postgres"])
def test_registration_and_promotion_recover_from_a_server_crash(
    installation, sqlite_registry, find_free_port, tmp_path, server_name
):
    def run_through_outage(action, crash_point):
        result = run_in_child(action, crash_point=crash_point, target_pids=server.pids)
        print(server_name, crash_point, result.message)
        server.kill()
        server.start()
        return run_to_completion(action).value if result.message else result.value

    with (
        run_platform(tmp_path, installation, find_free_port) as servers,
        servers.mlflow,
        open_registry() as sqlite_registry.client,
    ):
        server = getattr(servers, server_name)
        promote_version(sqlite_registry.add_version())
        register_effect_count = run_to_completion(
            register_version, sqlite_registry.create_model()
        ).effect_count
        promote_effect_count = run_to_completion(
            promote_version, sqlite_registry.add_version("1")
        ).effect_count
        for register_crash_point, promote_crash_point in zip(
            sample_crash_points(register_effect_count, 1, 2),
            sample_crash_points(promote_effect_count, 1, 2),
            strict=True,
        ):
            model = sqlite_registry.create_model(load_version("champion")[1])
            number = run_through_outage(partial(register_version, model), register_crash_point)
            run_through_outage(partial(promote_version, number), promote_crash_point)
            assert load_version("champion")[1].spec == model.spec
        version_infos, events = list_versions_and_events()
        assert [event.action for event in events] == ["promoted"] * 4, "an outage is no fault of a version"
        for version_info in version_infos:
            load_version(version_info.version)[1].verify_checksums()
