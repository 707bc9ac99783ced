"""Identifiers by which another ledger recognises a patient whose image files differ.

Each is a hash of two of these three: the site's name, the patient id and an image's perceptual hash. One
alone would match too much, since unrelated hospitals number their patients alike.
"""

from collections.abc import Mapping

import numpy as np

from otoflow.data.patient_ids import normalize_patient_id
from otoflow.data.provenance import compute_pseudonym
from otoflow.federation.client.held_ids import EntriesByImage
from otoflow.grouping import polar_fourier
from otoflow.grouping.descriptors import get_spectra, load_descriptors
from otoflow.storage.store import Store


def compute_identifiers(store: Store, site: str, units: Mapping[str, EntriesByImage]) -> dict[str, set[str]]:
    """Return the identifiers of each of `units`, whose images are in `store`."""
    images = sorted({image for files in units.values() for image in files})
    image_spectra = get_spectra(load_descriptors(store, images))
    perceptual_hashes = dict(zip(images, map(_compute_perceptual_hash, image_spectra), strict=True))
    identifiers = {}
    for unit, files in units.items():
        raw_ids = {entry.patient for entries in files.values() for entry in entries if entry.patient}
        patient_ids = set(filter(None, map(normalize_patient_id, raw_ids)))
        keys = {perceptual_hashes[image] for image in files} - {b""}
        identifiers[unit] = {compute_pseudonym(key, f"site:{site}") for key in keys}
        for key in (site.encode(), *keys):
            identifiers[unit].update(compute_pseudonym(key, patient_id) for patient_id in patient_ids)
    return identifiers


def _compute_perceptual_hash(spectrum: polar_fourier.Spectra) -> bytes:
    """Return the signs of 112 low-frequency coefficients, or no bytes for a blank image."""
    coefficients = spectrum[1::2, :8]
    return np.packbits([coefficients.real > 0, coefficients.imag > 0]).tobytes() if spectrum.any() else b""
