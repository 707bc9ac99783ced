"""A view of a store in which ingestion's steps can run without changing it."""

from contextlib import AbstractContextManager, nullcontext

from otoflow.storage.store import Store


class OverlayStore:
    """Reads fall through to `base`. Written images are discarded, and other writes stay in memory."""

    def __init__(self, base: Store) -> None:
        self.uri = base.uri
        self._base = base
        self._written: dict[str, bytes] = {}

    def read(self, key: str, limit: int = -1) -> bytes:
        if key not in self._written:
            return self._base.read(key, limit)
        return self._written[key] if limit < 0 else self._written[key][:limit]

    def write(self, key: str, data: bytes, *, durable: bool = True) -> None:
        if not key.startswith("images/"):
            self._written[key] = data

    def exists(self, key: str) -> bool:
        return key in self._written or self._base.exists(key)

    def keys(self, directory: str = "") -> list[str]:
        prefix = f"{directory.rstrip('/')}/" if directory else ""
        return sorted(
            {*self._base.keys(directory), *(key for key in self._written if key.startswith(prefix))}
        )

    def delete(self, key: str) -> None:
        self._written.pop(key, None)

    def lock(self, name: str) -> AbstractContextManager[object]:
        return nullcontext()
