"""A backup, whether restored or killed, must not hold an erased patient or a revoked token."""

import shutil
import signal
import subprocess
import sys
import time

import pytest

from otoflow import settings
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.withdrawals import find_erased_use
from otoflow.federation.client.ingestion import ingest_site
from otoflow.ingestion.image_import import WITHDRAWN_REASON
from otoflow.ingestion.ingest import ingest_sources
from otoflow.monitoring.replica_channel import ReplicaChannel
from otoflow.operations import patient_erasure
from otoflow.operations.backup import create_backup
from otoflow.operations.erasure_workflow import complete_erasure
from otoflow.storage import backup_index
from otoflow.storage.store import get_draft_paths, open_store
from otoflow_api.home import maintain_home
from otoflow_cli.commands.forget import reapply_erasures
from otoflow_cli.commands.token import revoke_token
from otoflow_serving.tokens import TokenFile
from tests.operations.test_patient_erasure import (
    NO_AUGMENTATION_RECIPE,
    create_site,
    find_image_traces,
    get_image_hashes,
    write_source,
)


@pytest.fixture
def ingestion(store, tmp_path):
    return ingest_sources(store, [write_source(tmp_path / "north", {1: "p", 2: "q"})], Taxonomy.load())


def test_a_backup_omits_messages_between_replicas(store, tmp_path):
    channel = ReplicaChannel(store, "model")
    channel.send_message(channel.replica_id, b"an embedding")
    store.write("monitoring/baselines/north.json", b"{}")
    create_backup(tmp_path / "backup")
    assert open_store(tmp_path / "backup/store").keys("monitoring") == ["monitoring/baselines/north.json"]


def test_a_restored_home_repeats_later_erasures(ingestion, store, home, tmp_path, monkeypatch):
    policy = create_site(home, "a", str(tmp_path / "north"))
    ingest_site(policy, NO_AUGMENTATION_RECIPE)
    create_backup(tmp_path / "disk/backup")
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    report = complete_erasure(patient_erasure.erase_patient("p", store, [policy]), store)
    assert (report.unreachable_backups, report.problems) == ([tmp_path / "disk/backup"], [])

    restored = shutil.copytree(tmp_path / "unmounted/backup", tmp_path / "restored")
    monkeypatch.setenv("OTOFLOW_HOME", str(restored))
    assert find_image_traces(restored, get_image_hashes(ingestion, 1))
    assert find_erased_use(open_store(), [ingestion.dataset.id])
    maintain_home()
    assert not find_image_traces(restored, get_image_hashes(ingestion, 1))
    assert find_image_traces(restored, get_image_hashes(ingestion, 2))


def test_a_reachable_backup_is_safe_to_restore_on_another_machine(ingestion, store, tmp_path, monkeypatch):
    secret, other_secret = TokenFile().add_token("room", "north"), TokenFile().add_token("desk", "north")
    create_backup(tmp_path / "backup")
    complete_erasure(patient_erasure.erase_patient("p", store), store)
    revoke_token("room")

    shutil.rmtree(settings.get_state_directory())
    monkeypatch.setenv("OTOFLOW_HOME", str(tmp_path / "backup"))
    assert not find_image_traces(tmp_path / "backup", get_image_hashes(ingestion, 1))
    assert TokenFile().find_token(other_secret) and not TokenFile().find_token(secret)
    reingestion = ingest_sources(open_store(), [str(tmp_path / "north")], Taxonomy.load())
    assert [rejected.reason for rejected in reingestion.rejected] == [WITHDRAWN_REASON]


def test_objects_that_were_copied_back_into_a_store_are_erased_again(ingestion, store, home, tmp_path):
    shutil.copytree(home, tmp_path / "copy")
    patient_erasure.erase_patient("p", store)
    shutil.copytree(tmp_path / "copy", home, dirs_exist_ok=True)
    reapply_erasures()
    assert not find_image_traces(home, get_image_hashes(ingestion, 1))


def test_a_restored_store_outside_the_home_repeats_erasures_at_its_next_ingestion(ingestion, store, tmp_path):
    restored = shutil.copytree(store.root, tmp_path / "restored")
    patient_erasure.erase_patient("p", store)
    ingest_sources(open_store(restored), [write_source(tmp_path / "south", {3: "r"})], Taxonomy.load())
    assert not find_image_traces(restored, get_image_hashes(ingestion, 1))


def test_an_erasure_by_an_earlier_release_is_recorded_by_the_next_command(ingestion, store, home, tmp_path):
    shutil.copytree(home, tmp_path / "copy")
    patient_erasure.erase_patient("p", store)
    shutil.rmtree(settings.get_state_directory())
    maintain_home()
    shutil.rmtree(home)
    shutil.copytree(tmp_path / "copy", home)
    maintain_home()
    assert not find_image_traces(home, get_image_hashes(ingestion, 1))


def test_a_backup_keeps_hidden_files_but_not_drafts(home, tmp_path):
    (home / "cluster").mkdir(parents=True)
    for name in (".gitignore", ".unfinished-0"):
        (home / "cluster" / name).touch()
    create_backup(tmp_path / "backup")
    assert [path.name for path in (tmp_path / "backup/cluster").iterdir()] == [".gitignore"]


def test_a_restored_token_file_does_not_bring_back_a_revoked_token(home):
    secret = TokenFile().add_token("room", "north")
    backed_up = (home / "tokens.json").read_bytes()
    TokenFile().revoke_token("room")
    (home / "tokens.json").write_bytes(backed_up)
    assert not TokenFile().find_token(secret)
    maintain_home()  # A cluster reads the file itself, so it is rewritten too.
    assert b"room" not in (home / "tokens.json").read_bytes()
    assert TokenFile().find_token(TokenFile().add_token("room", "north"))


def test_a_killed_backup_leaves_no_copy(store, tmp_path):
    store.write("images/ab/abcd", b"image")
    script = """
import os, pathlib, signal, sys
from otoflow.operations.backup import create_backup
os.sync = lambda: os.kill(os.getpid(), signal.SIGKILL)
create_backup(pathlib.Path(sys.argv[1]))
"""
    killed = subprocess.run([sys.executable, "-c", script, tmp_path / "disk/backup"])
    assert killed.returncode == -signal.SIGKILL
    deadline = time.monotonic() + 60
    while list((tmp_path / "disk").iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_next_command_removes_the_draft_that_a_power_failure_left(tmp_path):
    with backup_index.record_backup(tmp_path / "backup"):
        shutil.copytree(settings.get_state_directory(), tmp_path / "state-at-failure")
    shutil.rmtree(settings.get_state_directory())
    shutil.move(tmp_path / "state-at-failure", settings.get_state_directory())
    draft, _ = get_draft_paths(tmp_path / "backup")
    (draft / "store").mkdir(parents=True)
    maintain_home()
    assert not draft.exists()
    assert not list(settings.get_state_directory().glob("backups/*"))


def test_another_home_at_a_backups_path_is_not_changed(ingestion, store, tmp_path):
    create_backup(tmp_path / "backup")
    shutil.rmtree(tmp_path / "backup")
    other_ingestion = ingest_sources(
        open_store(tmp_path / "backup/store"), [str(tmp_path / "north")], Taxonomy.load()
    )
    (tmp_path / "backup/tokens.json").write_text("another program's file")
    assert not complete_erasure(patient_erasure.erase_patient("p", store), store).problems
    TokenFile().add_token("room", "north")
    revoke_token("room")
    assert find_image_traces(tmp_path / "backup/store/images", get_image_hashes(other_ingestion, 1))


def test_maintenance_of_an_up_to_date_home_imports_neither_pydantic_nor_numpy(ingestion, store, tmp_path):
    create_backup(tmp_path / "backup")
    patient_erasure.erase_patient("p", store)
    script = """
import sys
from otoflow_api.home import maintain_home
maintain_home()
print(*{"pydantic", "numpy", "filelock"} & sys.modules.keys())
"""
    assert not subprocess.check_output([sys.executable, "-c", script]).strip()
