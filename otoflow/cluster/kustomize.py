"""Writing Kustomize directories. Every value is serialized by the YAML writer, so user input is escaped."""

import secrets
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

import otoflow
from otoflow.cluster.object_store.accounts import AccessKey, get_key_id_filename, read_access_key
from otoflow.flare.certificates import CA_FILE, CERT_FILE, KEY_FILE, KIT_FILE
from otoflow.storage.store import write_atomically

_PACKAGE_DIRECTORY = Path(otoflow.__file__).parent
MANIFESTS_DIRECTORY = (
    _PACKAGE_DIRECTORY / "manifests"
    if (_PACKAGE_DIRECTORY / "manifests").is_dir()
    else _PACKAGE_DIRECTORY.parent / "manifests"
)
"""Inside the package once installed from a wheel, and beside it in a checkout."""

NO_NAME_SUFFIX_HASH = {"disableNameSuffixHash": True}
"""Options for a Secret that is referenced by a fixed name. A hashed name restarts its pods on a change."""


def create_secrets_directory(directory: Path) -> Path:
    """Create and return `directory`, with owner-only permissions and a .gitignore that ignores everything."""
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(0o700)
    write_atomically(directory / ".gitignore", b"*\n")
    return directory


def copy_manifests(directory: Path, names: Iterable[str]) -> None:
    """Replace `directory` with copies of the packaged manifest directories `names`."""
    shutil.rmtree(directory, ignore_errors=True)
    for name in names:
        shutil.copytree(
            MANIFESTS_DIRECTORY / name, directory / name, ignore=shutil.ignore_patterns("*.py", "__pycache__")
        )


def write_yaml(path: Path, comment: str, document: object) -> None:
    text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=110)
    write_atomically(path, f"# {comment}\n{text}".encode())


def write_kustomization(directory: Path, comment: str, **fields: object) -> None:
    """Write `directory`/kustomization.yaml with the non-empty `fields`."""
    header = {"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization"}
    nonempty_fields = {name: value for name, value in fields.items() if value}
    write_yaml(directory / "kustomization.yaml", comment, header | nonempty_fields)


def get_or_create_passwords(directory: Path, users: Iterable[str]) -> dict[str, str]:
    """Return each user's password from the file of that name in `directory`, creating any that is missing."""
    passwords_by_user = {}
    for user in users:
        if not (directory / user).exists():
            write_atomically(directory / user, secrets.token_hex(20).encode())
            (directory / user).chmod(0o600)
        passwords_by_user[user] = (directory / user).read_text()
    return passwords_by_user


def get_or_create_access_keys(directory: Path, account_names: Sequence[str]) -> dict[str, AccessKey]:
    """Return each account's S3 key. A missing id or secret is generated at random."""
    get_or_create_passwords(directory, [*account_names, *map(get_key_id_filename, account_names)])
    return {name: read_access_key(directory, name) for name in account_names}


def format_literals(values: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in values.items()]


def list_kit_files(directory: str) -> list[str]:
    return [f"{directory}/{name}" for name in (KIT_FILE, CA_FILE, CERT_FILE, KEY_FILE)]


def build_image_overrides(prefix: str) -> list[dict[str, Any]]:
    """Return the kustomization's `images` entries that move otoflow's container images to `prefix`."""
    names = ("mlflow", "object-store", "server", "site")
    return [{"name": f"otoflow/{name}", "newName": f"{prefix}/{name}"} for name in names]
