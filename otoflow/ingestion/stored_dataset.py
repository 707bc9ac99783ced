"""Reopening a stored data set for training, without its sources."""

import re

from otoflow.data.dataset import DataSet, get_image_key
from otoflow.data.provenance import Blocklist
from otoflow.errors import OtoflowError
from otoflow.ingestion.image_import import apply_pending_withdrawals
from otoflow.ingestion.ingest import INGESTION_LOCK
from otoflow.storage.store import Store


def reopen_dataset(store: Store, dataset_id: str) -> DataSet:
    """Return the stored data set `dataset_id`, or a new one of its remaining images after an erasure.

    The old id stays tied to the erased patient, so that the gate still refuses the versions trained on it.
    """
    if not (re.fullmatch("[0-9a-f]{16}", dataset_id) and store.exists(f"datasets/{dataset_id}.json")):
        raise OtoflowError(
            f"{store.uri} has no data set {dataset_id!r:.80}; give the id that `otoflow ingest` printed, or "
            "that a version's model card names"
        )
    with store.lock(INGESTION_LOCK):
        apply_pending_withdrawals(store)
        dataset, blocklist = DataSet.load(store, dataset_id), Blocklist(store)
        samples = tuple(
            sample for sample in dataset.samples if not blocklist.contains_image(sample.image, "", ())
        )
        if not samples:
            raise OtoflowError(f"every image of data set {dataset_id} was erased; ingest other sources")
        missing_keys = {get_image_key(sample.image) for sample in samples}.difference(store.keys("images"))
        if missing_keys:
            raise OtoflowError(
                f"{store.uri} lacks {len(missing_keys)} images of data set {dataset_id}; restore the store "
                "from a backup, or ingest the sources again"
            )
        if dataset.erased_from or samples != dataset.samples:
            dataset = dataset.replace(samples=samples, erased_from=None)
            dataset.save(store)
    return dataset
