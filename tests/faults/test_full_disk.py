"""Commands on a full disk, retried with increasing free space until they succeed."""

import os
import re
import shutil
import tempfile
from functools import partial

import pytest

from otoflow.config.taxonomy import Taxonomy
from otoflow.errors import OtoflowError
from otoflow.features.extraction import create_disk_backed_array
from otoflow.ingestion.ingest import ingest_sources
from otoflow.operations.backup import create_backup
from otoflow.privacy.ledger import Ledger
from otoflow.promotion.overview import list_versions_and_events
from otoflow.promotion.promote import promote_version
from otoflow.registry.export import export_version
from otoflow.registry.lookup import load_version
from otoflow.registry.register import register_version
from otoflow.storage.store import open_store
from tests.faults.crashes import SEED, requires_fault_sweep, run_in_child, run_to_completion

pytest_plugins = ["tests.plugins.mlflow_registry"]


def retry_with_more_space(disk, action):
    """Return the result of `action` once it has enough space. Each failure must name the cause and path."""
    free_bytes = 0
    while True:
        disk.set_free_space(free_bytes)
        result = run_in_child(action)
        message = result.message
        if not message:
            break
        assert re.search("No space left|disk is full", message) and str(disk.path) in message, message
        assert len(message) < 600, message
        assert not list(disk.path.rglob(".unfinished-*"))
        free_bytes = max(4096, free_bytes * (4 if SEED else 32))
    assert free_bytes, "the action succeeded with no free space"
    disk.set_free_space(64 << 20)
    return result.value


@pytest.fixture
def home_on_small_disk(home_registry, home, disk, monkeypatch):
    """The home, on the disk, with a challenger."""
    home_registry.add_version("1")
    monkeypatch.setenv("OTOFLOW_HOME", str(shutil.move(home, disk.path)))
    return home_registry


@requires_fault_sweep
def test_promotion_recovers_from_a_full_disk(home_on_small_disk, disk):
    retry_with_more_space(disk, partial(promote_version, "2"))
    assert [(event.action, event.version) for event in list_versions_and_events()[1]] == [
        ("promoted", "1"),
        ("promoted", "2"),
    ]


@requires_fault_sweep
def test_registration_recovers_from_a_full_disk(home_on_small_disk, disk):
    run_to_completion(list_versions_and_events)
    model = home_on_small_disk.create_model()
    retry_with_more_space(disk, partial(register_version, model))
    assert load_version("challenger")[1].spec == model.spec
    for version_info in list_versions_and_events()[0]:
        load_version(version_info.version)[1].verify_checksums()


@pytest.mark.parametrize(
    "copy_function", [partial(export_version, "champion"), create_backup], ids=["export", "backup"]
)
def test_export_and_backup_recover_from_a_full_disk(home_registry, disk, copy_function):
    retry_with_more_space(disk, partial(copy_function, disk.path / "copy"))
    assert os.listdir(disk.path) == ["copy"]  # noqa: PTH208


def release_reply(directory):
    ledger = Ledger(directory / "ledger.db", open_store(directory / "store"))
    ledger.enrol_units({"ann": ["a1"]})
    ledger.reserve_run("run", "terms", 0.5, 1)
    return ledger.release_step("run", "1", b"ask", lambda: os.urandom(20_000)), ledger.get_spent_cost()


def test_a_site_reply_recovers_from_a_full_disk(disk):
    reply, spent = retry_with_more_space(disk, partial(release_reply, disk.path))
    assert release_reply(disk.path) == (reply, spent) and spent == 0.5


def test_an_array_too_large_for_the_scratch_disk_is_refused(disk, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(disk.path))
    disk.set_free_space(1 << 20)
    with pytest.raises(OtoflowError, match=f"4 MB in {disk.path}.*TMPDIR"):
        create_disk_backed_array((1000, 1000))


def ingest_source(source, uri):
    return ingest_sources(open_store(uri), [str(source)], Taxonomy.load()).dataset


@requires_fault_sweep
def test_ingestion_recovers_from_a_full_disk(disk, small_source):
    dataset = retry_with_more_space(disk, partial(ingest_source, small_source, disk.path))
    assert len(dataset.samples) == len(list(small_source.glob("images/*")))
    assert open_store(disk.path).keys("datasets") == [f"datasets/{dataset.id}.json"]
