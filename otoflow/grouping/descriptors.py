"""Per-image descriptors for grouping and the audit, computed once and cached in packs."""

import io
from collections.abc import Iterator, Sequence, Set
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from otoflow.config.recipe import Augmentation, Encoder
from otoflow.data.dataset import get_image_key
from otoflow.features.extraction import get_or_compute_features, map_with_encoder
from otoflow.grouping import polar_fourier
from otoflow.images.decode import Pixels, decode_image
from otoflow.images.quality import measure_quality
from otoflow.model.input_filter import compute_pixel_anomaly_score
from otoflow.networks.encoder_identity import compute_encoder_id
from otoflow.serialization import compute_sha256
from otoflow.storage.store import Store

VERSION = 2
_PACK_SIZE = 1000
_EAR_CHANNELS = slice(-6144, None, 3)
"""Every third channel of the default encoder's later blocks, which discriminate between ears."""
_GRID_SIZE, _COLOUR_LEVEL_COUNT = 14, 5
_IS_BORDER = np.hypot(*(np.mgrid[:_GRID_SIZE, :_GRID_SIZE] * 2 + 1 - _GRID_SIZE)) > 0.85 * _GRID_SIZE

DESCRIPTOR_DTYPE = np.dtype(
    [
        ("image", "S64"),
        ("ear", np.float16, 2048),
        ("rings", np.float16, (polar_fourier.RING_COUNT, 2 * polar_fourier.HARMONIC_COUNT)),
        ("colour", np.float16, _COLOUR_LEVEL_COUNT**3),
        ("border", np.float16, _COLOUR_LEVEL_COUNT**3 + 3 * int(_IS_BORDER.sum())),
        *((name, np.float32) for name in ("brightness", "contrast", "focus", "oddness")),
    ]
)
DescriptorTable = NDArray[np.void]


def load_descriptors(store: Store, images: Sequence[str]) -> DescriptorTable:
    """Return a descriptor record for each of the distinct stored `images`, computing those not cached."""
    encoder, no_augmentation = Encoder(), Augmentation(views=0)
    prefix = f"appearance/{VERSION}-{compute_encoder_id(encoder)}"
    table = np.zeros(len(images), DESCRIPTOR_DTYPE)
    missing = {image.encode(): row for row, image in enumerate(images)}
    for _, pack in _read_packs(store, prefix):
        rows = np.array([missing.pop(image, -1) for image in pack["image"].tolist()], int)
        table[rows[rows >= 0]] = pack[rows >= 0]

    def compute_row(row: int) -> int:
        pixels = decode_image(store.read(get_image_key(images[row])), encoder.image_size)
        features = get_or_compute_features(store, images[row], encoder, no_augmentation, pixels)[0]
        table[row] = describe_image(images[row], pixels, features)
        return row

    measured = map_with_encoder(compute_row, missing.values(), encoder, "Encoding images")
    while computed_rows := list(islice(measured, _PACK_SIZE)):
        _save_pack(store, prefix, table[computed_rows])
    return table


def describe_image(image: str, pixels: Pixels, features: NDArray[np.floating] | None) -> tuple:
    """Return one descriptor record. Without the default encoder's `features`, it matches only its copies."""
    quality = measure_quality(pixels)
    return (
        image,
        0 if features is None else features[_EAR_CHANNELS],
        polar_fourier.compute_spectrum(pixels).view(np.float32),
        *_compute_colour_and_border_features(pixels),
        *(quality.brightness, quality.contrast, quality.focus, compute_pixel_anomaly_score(quality)),
    )


def get_spectra(table: DescriptorTable) -> polar_fourier.Spectra:
    """Return the polar Fourier spectra of the records in `table`."""
    return table["rings"].astype(np.float32).view(np.complex64)


def erase_descriptors(store: Store, images: Set[str]) -> None:
    """Remove the records of `images` from every cached pack."""
    for key, pack in _read_packs(store, "appearance"):
        is_retained = np.array([image.decode() not in images for image in pack["image"]])
        if not is_retained.all():
            if is_retained.any():
                _save_pack(store, key.rpartition("/")[0], pack[is_retained])
            store.delete(key)


def _compute_colour_and_border_features(pixels: Pixels) -> tuple[NDArray, NDArray]:
    """Return the image's colour histogram, and the border's histogram followed by its cell colours."""
    thumbnail = Image.fromarray(pixels).resize((4 * _GRID_SIZE, 4 * _GRID_SIZE), Image.Resampling.BOX)
    bins = (np.asarray(thumbnail).astype(int) * _COLOUR_LEVEL_COUNT // 256) @ [
        _COLOUR_LEVEL_COUNT**2,
        _COLOUR_LEVEL_COUNT,
        1,
    ]
    image_histogram, border_histogram = (
        np.sqrt(np.bincount(region.ravel(), minlength=_COLOUR_LEVEL_COUNT**3) / region.size)
        for region in (bins, bins[_IS_BORDER.repeat(4, 0).repeat(4, 1)])
    )
    return image_histogram, np.concatenate(
        [border_histogram, np.asarray(thumbnail.reduce(4))[_IS_BORDER].ravel() / 255]
    )


def _read_packs(store: Store, prefix: str) -> Iterator[tuple[str, DescriptorTable]]:
    for key in store.keys(prefix):
        yield key, np.load(io.BytesIO(store.read(key)))


def _save_pack(store: Store, prefix: str, pack: DescriptorTable) -> None:
    buffer = io.BytesIO()
    np.save(buffer, pack)
    store.write(f"{prefix}/{compute_sha256(pack['image'].tobytes())[:32]}.npy", buffer.getvalue())
