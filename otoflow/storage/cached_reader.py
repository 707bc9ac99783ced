"""A cached reader of small documents, so that a slow or failing store never blocks a metrics scrape."""

from contextlib import suppress
from urllib.parse import quote

from otoflow.errors import OtoflowError
from otoflow.serialization import VersionedDocument
from otoflow.storage.background_task import BackgroundTask
from otoflow.storage.store import Store

_TIMEOUT_SECONDS = 1.0


def build_document_key(prefix: str, name: str) -> str:
    """Return the key of the JSON document `name` below `prefix`, with `name` percent-encoded."""
    return f"{prefix}/{quote(name, safe='')}.json"


class CachedDocumentReader[Document: VersionedDocument]:
    """Reads the documents below `prefix` on a background thread, and caches the last result."""

    def __init__(self, store: Store, prefix: str, document_type: type[Document]) -> None:
        self._store = store
        self._prefix = prefix
        self._document_type = document_type
        self.refresh_task = BackgroundTask(self._refresh_documents, f"{prefix} cannot be read")
        self.cached_documents: list[Document] = []

    @property
    def last_error(self) -> str | None:
        """The error of the latest refresh, or None if it read every document."""
        return self.refresh_task.last_error

    def read(self, timeout: float = _TIMEOUT_SECONDS) -> list[Document]:
        """Return the current documents, or those last read if the store takes over `timeout` seconds."""
        self.refresh_task.request_call().wait(timeout)
        return self.cached_documents

    def _refresh_documents(self) -> None:
        """Cache every valid document, then raise the first invalid one's error."""
        documents = []
        errors = []
        for key in self._store.keys(self._prefix):
            with suppress(FileNotFoundError):  # Deleted since it was listed.
                data = self._store.read(key)
                try:
                    documents.append(self._document_type.from_json(data, key))
                except OtoflowError as error:
                    errors.append(error)
        self.cached_documents = documents
        if errors:
            raise errors[0]
