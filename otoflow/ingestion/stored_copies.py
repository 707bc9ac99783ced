"""Replacing the copies that releases up to 0.2.0 stored with burnt-in text or without a colour profile."""

from collections.abc import Mapping

from otoflow.data.dataset import get_image_key
from otoflow.images.scrub import has_corrections
from otoflow.serialization import compute_sha256
from otoflow.storage.store import Store


def replace_uncorrected_copies(store: Store, copies: Mapping[str, bytes]) -> None:
    """Store each of `copies`, by image id, in place of an uncorrected one, and drop what derives from that.

    The id of an image is the hash of its uncorrected copy, so its split, withdrawal and spent ε are kept.
    """
    outdated_images = {
        image
        for image, data in copies.items()
        if has_corrections(data) and compute_sha256(store.read(get_image_key(image))) == image
    }
    if not outdated_images:
        return
    from otoflow.grouping.descriptors import erase_descriptors
    from otoflow.ingestion.audit_storage import erase_pages

    erase_pages(store, outdated_images)
    erase_descriptors(store, outdated_images)
    for image in outdated_images:
        store.delete(f"features/{image}")
        store.write(get_image_key(image), copies[image])
