"""The stored files of an audit, and their erasure."""

from collections.abc import Set

from otoflow.storage.store import Store

PAGE_FILE = "audit.html"
IMAGE_LIST_FILE = "images.txt"


def erase_pages(store: Store, images: Set[str]) -> int:
    """Delete each audit that covers one of `images`. Return the number of deleted audits."""
    list_keys = [key for key in store.keys("audits") if key.endswith(IMAGE_LIST_FILE)]
    stale_keys = [key for key in list_keys if not images.isdisjoint(store.read(key).decode().split())]
    for key in stale_keys:
        store.delete(key.removesuffix(IMAGE_LIST_FILE) + PAGE_FILE)
        store.delete(key.rpartition("/")[0])
    return len(stale_keys)
