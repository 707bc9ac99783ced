"""The single decoding path from an image file's bytes to a network's input pixels."""

import io
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from otoflow.images import webp
from otoflow.images.colour import MAX_PROFILE_BYTES, ColourProfile, get_code_point_profile, parse_profile
from otoflow.images.field_of_view import FieldOfView, locate_field_of_view
from otoflow.images.frame_sampling import is_clearly_filled, is_clearly_filled_at_half_scale
from otoflow.images.limits import (
    MAX_BYTES,
    TOO_LARGE_REASON,
    UnreadableImageError,
    check_size,
)
from otoflow.images.memory import MemoryBudget

Pixels = NDArray[np.uint8]

PREPROCESSING_VERSION = 1
"""Incremented whenever an sRGB image that fills its frame would decode differently. Models record it."""

_PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
FORMATS = (*_PILLOW_FORMATS, "AVIF", "HEIC", "DICOM", "MP4", "MOV", "WEBM")
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".webm"})
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp"}
    | {".avif", ".heic", ".heif", ".hif", ".dcm", ".dicom"}
    | VIDEO_SUFFIXES
)
ANALYSIS_SIZE = 224
"""The field of view is located at the scale of this input size, so that all input sizes agree on it."""
EXTRACTED_KEY = "otoflow:field-of-view-extracted"
"""The PNG text key of a stored copy that is already cropped, which `decode_image` must not crop again."""
DECODING_MEMORY = MemoryBudget(capacity_bytes=768 * 2**20, exempt_bytes=4 * 2**20)

_BYTES_PER_PIXEL = {"WEBP": 16, "AVIF": 18, "HEIF": 15}
_DEFAULT_BYTES_PER_PIXEL = 12
"""Upper estimates of the peak memory from opening a file to its cropped pixels."""
_BYTES_PER_ROW = 64
HDR_TRANSFER_CODE_POINTS = (16, 18)
_CODE_POINTS = re.compile(rb"\0\0\0\x13colrnclx\0(.)\0(.)|\0\0\0\x04cICP(.)(.)", re.DOTALL)
_DICOM_WITHOUT_PREAMBLE = re.compile(
    # An optional prefix, a tag of group 0002 or 0008, and an explicit VR or a short implicit length.
    rb"(DICM)?([\x02\x08]\0.\0|\0\x08\0.)(UL|UI|OB|CS|DA|TM|SH|.\0\0\0)",
    re.DOTALL,
)

# `MAX_PIXELS` is lower than Pillow's warning threshold, and exceeding it is an error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Pillow's warnings about damaged metadata name no file, and metadata is discarded anyway.
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")


@dataclass(frozen=True)
class DecodedFrame:
    """The first frame of a file, upright and in RGB. Valid until its context manager exits."""

    image: Image.Image
    profile: ColourProfile | None
    """The colour space of `image`; None for sRGB."""
    source_size: tuple[int, int]
    draft_factor: int
    """How many times smaller than `source_size` the codec has decoded it."""
    is_extracted: bool = False
    _reductions: dict[int, Image.Image] = field(default_factory=dict)

    def reduce_to_size(self, size: int) -> Image.Image:
        """Return `image` at the smallest of the scales 1/8, 1/4, 1/2 and 1 that has `size` pixels a side.

        JPEG is decoded at that scale, which is much faster. Other formats are averaged down by the same
        factor, so an image gives nearly the same pixels however it is saved.
        """
        factor = _get_reduction_factor(self.source_size, size) // self.draft_factor
        if factor > 1 and factor not in self._reductions:
            self._reductions[factor] = self.image.reduce(factor)
        return self._reductions.get(factor, self.image)

    def locate_field_of_view(self, *, is_exhaustive: bool = False) -> FieldOfView | None:
        """Return the region to crop, or None if the frame needs no cropping."""
        if self.is_extracted:
            return None
        return locate_field_of_view(
            self.reduce_to_size(ANALYSIS_SIZE), self.source_size, is_exhaustive=is_exhaustive
        )

    def extract_region(self, field_of_view: FieldOfView | None) -> DecodedFrame:
        """Return the crop of this frame, which must be at full scale and is closed."""
        if field_of_view is None:
            return self
        image = field_of_view.crop_frame(self.image)
        self.image.close()
        is_disc = field_of_view.aperture_box is not None
        cropped = DecodedFrame(image, self.profile, image.size, draft_factor=1, is_extracted=is_disc)
        # A rectangular inset may itself hold a smaller disc, and text.
        inner_field = cropped.locate_field_of_view(is_exhaustive=True)
        if inner_field:
            image = inner_field.crop_frame(image)
        return DecodedFrame(image, self.profile, image.size, draft_factor=1, is_extracted=True)

    def fit_square(self, size: int) -> Pixels:
        """Return the central square as sRGB, shape [size, size, 3]."""
        square = ImageOps.fit(self.reduce_to_size(size), (size, size), Image.Resampling.BILINEAR)
        return np.asarray(self.profile.convert_to_srgb(square) if self.profile else square)


@dataclass(frozen=True)
class _DecodingPlan:
    """The size and memory estimate from a file's header, and a function that opens the image."""

    source_size: tuple[int, int]
    bytes_per_pixel: float
    open: Callable[[], Image.Image]
    draft_factor: int = 1


def decode_image(data: bytes, size: int) -> Pixels:
    """Return the central square of the upright field of view as sRGB, shape [size, size, 3]."""
    if is_jpeg(data) and ANALYSIS_SIZE // 2 < size < ANALYSIS_SIZE:
        # An ordinary frame is decoded once, at the scale that `size` requires.
        with load_frame(data, size) as frame:
            is_half_scale = frame.draft_factor > _get_reduction_factor(frame.source_size, ANALYSIS_SIZE)
            is_filled = is_clearly_filled_at_half_scale if is_half_scale else is_clearly_filled
            if is_filled(frame.image, frame.source_size):
                return frame.fit_square(size)
    with load_frame(data, ANALYSIS_SIZE) as frame:
        field_of_view = frame.locate_field_of_view()
        required_factor = 1 if field_of_view else _get_reduction_factor(frame.source_size, size)
        if frame.draft_factor == required_factor or not is_jpeg(data):
            return frame.extract_region(field_of_view).fit_square(size)
    with load_frame(data, None if field_of_view else size) as frame:
        return frame.extract_region(field_of_view).fit_square(size)


def find_field_of_view(data: bytes, *, is_exhaustive: bool = False) -> FieldOfView | None:
    """Return the region that `decode_image` extracts, or None if it uses the whole frame.

    `is_exhaustive` also finds small text that `decode_image`, for speed, leaves in the surround.
    """
    with load_frame(data, ANALYSIS_SIZE) as frame:
        return frame.locate_field_of_view(is_exhaustive=is_exhaustive)


@contextmanager
def load_frame(data: bytes, size: int | None = None, *, apply_profile: bool = True) -> Iterator[DecodedFrame]:
    """Decode the first frame within `DECODING_MEMORY`. With `size`, a JPEG is decoded at a reduced scale."""
    with check_decoding(data):
        plan = _plan_decoding(data, size)
        source_size = plan.source_size
        draft_factor = plan.draft_factor
        with reserve_memory(source_size, plan.bytes_per_pixel):
            image = plan.open()
            del plan  # It may refer to the image, which must be freed once it is converted.
            is_extracted = EXTRACTED_KEY in image.info
            profile = read_profile(image, data) if apply_profile else None
            image = convert_to_upright_rgb(image, profile)
            with closing(image):
                rgb_profile = profile if profile and profile.mode == "RGB" else None
                yield DecodedFrame(image, rgb_profile, source_size, draft_factor, is_extracted)


def _plan_decoding(data: bytes, size: int | None) -> _DecodingPlan:
    if is_dicom(data):
        from otoflow.images import dicom

        dataset = dicom.read_image_dataset(data)
        bytes_per_pixel = dicom.estimate_bytes_per_pixel(dataset)
        return _DecodingPlan(
            (dataset.Columns, dataset.Rows), bytes_per_pixel, partial(dicom.decode_frame, dataset, 0)
        )
    if webp.is_webp(data):
        source_size = webp.read_size(data)
        check_size(*source_size)
        bytes_per_pixel = estimate_bytes_per_pixel("WEBP", webp.count_frames(data))
        return _DecodingPlan(source_size, bytes_per_pixel, partial(open_image, data))
    image = open_image(data)
    source_size = image.size
    if not is_jpeg(data):
        frame_count = 1 if image.format == "TIFF" else getattr(image, "n_frames", 1)
        return _DecodingPlan(source_size, estimate_bytes_per_pixel(image.format, frame_count), lambda: image)
    factor = _get_reduction_factor(source_size, size) if size else 1
    if factor > 1:
        image.draft("RGB", (image.width // factor, image.height // factor))
    # A JPEG of several scans keeps all its coefficients, of two bytes each, whatever the scale.
    peak_bytes = max(2 * len(image.getbands()) + 4 / factor**2, _DEFAULT_BYTES_PER_PIXEL / factor**2)
    return _DecodingPlan(source_size, peak_bytes, lambda: image, factor)


@contextmanager
def check_decoding(data: bytes) -> Iterator[None]:
    """Check the length of `data`, and convert any codec's error to `UnreadableImageError`."""
    if not data:
        raise UnreadableImageError("the file is empty")
    if len(data) > MAX_BYTES:
        raise UnreadableImageError(f"the file is over the limit of {MAX_BYTES // 2**20} MiB")
    try:
        yield
    except UnreadableImageError, ModuleNotFoundError:
        raise
    except UnidentifiedImageError:
        raise UnreadableImageError(f"not an image in a supported format ({', '.join(FORMATS)})") from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"the image is {TOO_LARGE_REASON}") from None
    except Exception as error:  # The decoders raise many types on damaged files.
        raise UnreadableImageError(f"the image is damaged: {' '.join(str(error).split()):.200}") from None


def open_image(data: bytes) -> Image.Image:
    """Parse the header of any format but DICOM, and check its dimensions."""
    formats: tuple[str, ...] = _PILLOW_FORMATS
    if data[4:8] == b"ftyp":
        brands = data[8 : min(int.from_bytes(data[:4]), 256)]
        formats = ("AVIF",) if b"avif" in brands or b"avis" in brands else ("HEIF",)
    if formats == ("HEIF",):  # The codec is large, so it is imported on first use.
        from pillow_heif import register_heif_opener

        register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    image = Image.open(io.BytesIO(data), formats=formats)
    check_size(*image.size)
    return image


def is_dicom(data: bytes) -> bool:
    """Return whether `data` is a DICOM file. Only the first 132 bytes are read."""
    return data[128:132] == b"DICM" or _DICOM_WITHOUT_PREAMBLE.match(data) is not None


def is_jpeg(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8\xff") and not is_dicom(data)


def convert_to_upright_rgb(image: Image.Image, profile: ColourProfile | None) -> Image.Image:
    """Return `image` as a viewer shows it: EXIF orientation applied, 8-bit RGB, transparency black.

    A grey or CMYK `profile` is applied here. An RGB one is deferred until the image has been
    downscaled.
    """
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise UnreadableImageError(
            "floating-point pixels have no fixed range; save it with 8 or 16 bits a channel"
        )
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    # In strips, so that the intermediate copies stay small.
    converted = Image.new("RGB", image.size)
    strip_height = max(1, 2**18 // image.width)
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        converted.paste(_convert_to_rgb(strip, profile), (0, top))
    return converted


def _convert_to_rgb(image: Image.Image, profile: ColourProfile | None) -> Image.Image:
    if image.mode.startswith("I"):
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    if profile and profile.mode != "RGB":
        return profile.convert_to_srgb(image.convert(profile.mode))
    return image.convert("RGB")


def _get_reduction_factor(source_size: tuple[int, int], size: int) -> int:
    return next((factor for factor in (8, 4, 2) if min(source_size) >= factor * size), 1)


def read_profile(image: Image.Image, data: bytes) -> ColourProfile | None:
    """Return the file's colour space if it is not sRGB and suits the image's mode."""
    icc_bytes = image.info.get("icc_profile")
    profile = None
    if icc_bytes and isinstance(icc_bytes, bytes):
        if len(icc_bytes) > MAX_PROFILE_BYTES:
            raise UnreadableImageError(
                f"its colour profile is over the limit of {MAX_PROFILE_BYTES // 2**20} MiB"
            )
        profile = parse_profile(icc_bytes)
    elif image.format in ("AVIF", "HEIF", "PNG") and (match := _CODE_POINTS.search(data, 0, 2**14)):
        colour_primaries, transfer_function = b"".join(match.groups(b""))
        if transfer_function in HDR_TRANSFER_CODE_POINTS:
            raise UnreadableImageError("HDR (PQ or HLG) pixels are not read; export the image as SDR")
        profile = get_code_point_profile(colour_primaries)
    pixel_mode = {"CMYK": "CMYK", "P": "RGB"}.get(image.mode) or Image.getmodebase(image.mode)
    return profile if profile and profile.mode == pixel_mode else None


def estimate_bytes_per_pixel(image_format: str | None, frame_count: int) -> int:
    """Return the peak memory per pixel. An animation's codec holds two more canvases."""
    return _BYTES_PER_PIXEL.get(image_format or "", _DEFAULT_BYTES_PER_PIXEL) + (8 if frame_count > 1 else 0)


def reserve_memory(source_size: tuple[int, int], bytes_per_pixel: float) -> AbstractContextManager[None]:
    """Return a reservation in `DECODING_MEMORY`, or raise if one image would exceed the whole budget."""
    width, height = source_size
    byte_count = math.ceil(width * height * bytes_per_pixel) + _BYTES_PER_ROW * max(source_size)
    if byte_count > DECODING_MEMORY.capacity_bytes:
        max_megapixels = int(DECODING_MEMORY.capacity_bytes / bytes_per_pixel / 10**6)
        raise UnreadableImageError(
            f"{width}x{height} needs more than {DECODING_MEMORY.capacity_bytes // 2**20} MiB to decode, "
            f"which in this format is a limit of {max_megapixels} megapixels; reduce it, or save it as JPEG"
        )
    return DECODING_MEMORY.reserve(byte_count)
