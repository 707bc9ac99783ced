from otoflow.promotion.overview import read_snapshot_with_client
from otoflow.promotion.promote import promote_version
from otoflow.registry.snapshot import read_local_snapshot

pytest_plugins = ["tests.plugins.mlflow_registry"]


def test_the_snapshot_agrees_with_the_mlflow_client(sqlite_registry):
    champion = sqlite_registry.add_version()
    promote_version(champion)
    deleted = sqlite_registry.add_version(champion)
    challenger = sqlite_registry.add_version(champion)
    sqlite_registry.client.delete_model_version("otoflow", deleted)

    snapshot = read_local_snapshot()
    assert snapshot == read_snapshot_with_client()
    assert list(snapshot.creation_timestamps) == [champion, challenger]
    assert snapshot.aliases == {"champion": champion, "challenger": challenger}
    assert set(snapshot.log_entries) == {"event-000001", "event-000001.done"}


def test_versions_does_not_import_mlflow(sqlite_registry, cli):
    promote_version(sqlite_registry.add_version())
    process = cli("versions", PYTHONPROFILEIMPORTTIME=1)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "champion" in process.stdout
    assert "sqlite3" in imported_modules and "mlflow" not in imported_modules
