"""Commands killed by SIGKILL at seeded crash points, and then run again."""

import math
import shutil
import time
from functools import partial

import pytest

from otoflow.cluster.bundles import SiteBundleOptions, add_site, renew_site
from otoflow.cluster.installation import Installation
from otoflow.flare.certificates import Kit
from otoflow.model.directory import ModelDirectory
from otoflow.operations.backup import create_backup
from otoflow.privacy import recovery
from otoflow.privacy.ledger import Ledger, LedgerRefusalError
from otoflow.promotion.overview import list_versions_and_events
from otoflow.promotion.promote import promote_version, roll_back_champion
from otoflow.registry.export import export_version
from otoflow.registry.lookup import load_version
from otoflow.registry.register import register_version
from otoflow.storage.store import open_store
from otoflow_cli.commands.cluster import create_operator_token
from otoflow_serving.tokens import TokenFile
from tests.faults.crashes import (
    CrashableChild,
    requires_fault_sweep,
    run_in_child,
    run_to_completion,
    sample_crash_points,
)

pytest_plugins = ["tests.plugins.mlflow_registry"]


def read_history():
    return [(event.action, event.version) for event in list_versions_and_events()[1]]


def iterate_crashes(directory, action, quick_count, thorough_count):
    """Kill `action` at each crash point and yield, restoring `directory` before each run."""
    directory.mkdir(exist_ok=True)
    snapshot = shutil.copytree(directory, directory.with_name(f"{directory.name}-before"))
    for crash_point in sample_crash_points(
        run_to_completion(action).effect_count, quick_count, thorough_count
    ):
        shutil.rmtree(directory)
        shutil.copytree(snapshot, directory)
        assert run_in_child(action, crash_point=crash_point).killed, crash_point
        yield crash_point


def test_registry_creation_survives_sigkill(home):
    for _ in iterate_crashes(home, list_versions_and_events, 1, 3):
        assert run_to_completion(list_versions_and_events).value == ([], ())


@requires_fault_sweep
def test_registration_survives_sigkill(home_registry, home):
    model = home_registry.create_model()
    for _ in iterate_crashes(home, partial(register_version, model), 1, 6):
        run_to_completion(register_version, model)
        for version_info in run_to_completion(list_versions_and_events).value[0]:
            load_version(version_info.version)[1].verify_checksums()
        assert load_version("challenger")[1].spec == model.spec


def test_promotion_survives_sigkill(home_registry, home):
    home_registry.add_version("1")
    for _ in iterate_crashes(home, partial(promote_version, "2"), 3, 20):
        load_version("champion")[1].verify_checksums()
        run_to_completion(promote_version, "2")
        assert (load_version("champion")[0], run_to_completion(read_history).value) == (
            "2",
            [("promoted", "1"), ("promoted", "2")],
        )


@requires_fault_sweep
def test_rollback_is_atomic_under_sigkill(home_registry, home):
    promote_version(home_registry.add_version("1"))
    for _ in iterate_crashes(home, roll_back_champion, 2, 10):
        is_rolled_back = run_to_completion(read_history).value[-1] == ("rolled back", "2")
        assert load_version("champion")[0] == ("1" if is_rolled_back else "2")


def test_concurrent_promotions_have_one_winner(home_registry):
    numbers = [home_registry.add_version("1") for _ in range(3)]
    processes = [CrashableChild(promote_version, number) for number in numbers]
    outcomes = [process.wait_for_result().value for process in processes]
    (winner,) = [outcome.version for outcome in outcomes if outcome.event.action == "promoted"]
    assert home_registry.champion == winner
    assert sorted(number for _, number in read_history()) == ["1", *numbers]


@pytest.mark.parametrize(
    "copy_function", [partial(export_version, "champion"), create_backup], ids=["export", "backup"]
)
def test_export_and_backup_are_atomic_under_sigkill(home_registry, tmp_path, copy_function):
    target = tmp_path / "out" / "copy"
    run_to_completion(
        copy_function, tmp_path / "first"
    )  # It makes the home's lock files, which later ones find there.
    for _ in iterate_crashes(target.parent, partial(copy_function, target), 2, 10):
        if not target.exists():
            run_to_completion(copy_function, target)
            assert list(target.parent.iterdir()) == [target]
        ModelDirectory.open(next(target.rglob("model.json")).parent).verify_checksums()


def open_ledger(directory):
    return Ledger(directory / "ledger.db", open_store(directory / "store"))


def release_reply(directory):
    ledger = open_ledger(directory)
    ledger.enrol_units({"ann": ["a1"]})
    ledger.reserve_run("run", "terms", 0.5, 1)
    (directory / "sent").write_bytes(
        ledger.release_step("run", "1", b"ask", lambda: str(time.time_ns()).encode())
    )


def test_a_first_reply_survives_sigkill_and_ledger_loss(tmp_path):
    directory = tmp_path / "site"
    for _ in iterate_crashes(directory, partial(release_reply, directory), 5, 50):
        release_reply(directory)
        sent = (directory / "sent").read_bytes()
        release_reply(directory)
        assert (directory / "sent").read_bytes() == sent
        head = open_ledger(directory).get_head()
        (directory / "ledger.db").unlink()
        recovery.resume_ledger(directory / "ledger.db", open_store(directory / "store"), head)
        assert open_ledger(directory).get_spent_cost() == 0.5


def test_write_off_survives_sigkill(tmp_path):
    directory = tmp_path / "site"
    release_reply(directory)
    (directory / "ledger.db").write_bytes(b"damaged" * 100)
    write_off = partial(
        recovery.write_off_ledger, directory / "ledger.db", open_store(directory / "store"), 1
    )
    for _ in iterate_crashes(directory, write_off, 3, 30):
        with pytest.raises(LedgerRefusalError):
            open_ledger(directory).reserve_run("again", "terms", 0.5, math.inf)
        write_off()
        open_ledger(directory).enrol_units({"ann": ["a1"]})
        assert open_ledger(directory).get_spent_cost() == 1


def check_tokens(directory, token_file):
    assert TokenFile(directory / "tokens.json").find_token((directory / "passwords" / token_file).read_text())


def test_installation_survives_sigkill(tmp_path):
    installation = Installation(tmp_path / "cluster")
    for _ in iterate_crashes(
        installation.directory, partial(installation.write, create_operator_token), 2, 20
    ):
        installation.write(create_operator_token)
        check_tokens(installation.directory, "prometheus")
        installation.renew_certificates()


@requires_fault_sweep
def test_adding_a_site_survives_sigkill(tmp_path):
    installation = Installation(tmp_path / "cluster")
    installation.write(create_operator_token)
    add = partial(
        add_site,
        installation,
        SiteBundleOptions(name="north", epsilon_budget=8, predictor=True),
        create_operator_token,
    )
    for _ in iterate_crashes(installation.directory, add, 2, 10):
        if "north" not in installation.site_expiries:
            add()
        check_tokens(installation.directory / "sites/north", "operator")


@requires_fault_sweep
def test_kit_revocation_survives_sigkill(tmp_path):
    installation = Installation(tmp_path / "cluster")
    installation.write(create_operator_token)
    add_site(installation, SiteBundleOptions(name="north", epsilon_budget=8), create_operator_token)
    revoke_kit = partial(renew_site, installation, "north", "north-2")
    for _ in iterate_crashes(installation.directory, revoke_kit, 2, 15):
        if "north-2" not in installation.site_expiries:
            revoke_kit()
        assert Kit.open(installation.directory / "generated/server-kit").removed_sites == ("north",)
        assert Kit.open(installation.directory / "sites/north-2/kit").name == "north-2"
