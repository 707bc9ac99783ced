"""Owner-only permissions for patient data.

A directory with the setgid bit is shared through its group, as Kubernetes arranges for a volume with an
`fsGroup`. Below such a directory the group keeps its access. Other users never have any.
"""

import stat
from contextlib import suppress
from pathlib import Path


def get_permission_mask(directory: Path) -> int:
    """Return the permission bits that an entry of `directory` may have."""
    return 0o770 if directory.stat().st_mode & stat.S_ISGID else 0o700


def create_private_directory(path: Path) -> None:
    """Create `path` and its missing parents. An existing directory is unchanged."""
    if not path.is_dir():
        create_private_directory(path.parent)
        path.mkdir(get_permission_mask(path.parent), exist_ok=True)


def restrict_permissions(path: Path) -> None:
    """Remove the permissions that the mask excludes from `path` and everything below it.

    Symbolic links are skipped. So is an entry whose mode cannot be changed, with everything below it: one
    that belongs to another user, or is on a file system that is read-only or has no permission bits.
    """
    with suppress(OSError):
        if path.is_symlink():
            return
        if not is_private(path):
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~_get_excluded_bits(path))
        if path.is_dir() and is_private(path):
            for child in path.iterdir():
                restrict_permissions(child)


def is_private(path: Path) -> bool:
    """Return whether `path` has no permission bit outside its directory's mask."""
    return not path.stat().st_mode & _get_excluded_bits(path)


def _get_excluded_bits(path: Path) -> int:
    return 0o777 & ~get_permission_mask(path if path.is_dir() else path.parent)
