"""Reading the frames, the video stream and the header of a DICOM file."""

import io
import logging
import warnings
from typing import Any

import numpy as np
import pydicom
from PIL import Image
from pydicom import uid
from pydicom.encaps import generate_fragments, get_frame
from pydicom.filereader import read_dataset
from pydicom.pixels import apply_color_lut, get_decoder, pixel_array

from otoflow.images import lossless_jpeg
from otoflow.images.limits import UnreadableImageError, check_size

_PREAMBLE_BYTES = 128
_PREFIX = b"DICM"
_NATIVE_SYNTAX_BY_ENCODING = {
    # (is_implicit_vr, is_little_endian)
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
_PILLOW_SYNTAXES = {uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEG2000Lossless, uid.JPEG2000}
_SYNTAXES = {
    *_PILLOW_SYNTAXES,
    *_NATIVE_SYNTAX_BY_ENCODING.values(),
    *lossless_jpeg.TRANSFER_SYNTAXES,
    uid.RLELossless,
}
_VIDEO_CODEC_BY_SYNTAX = {
    syntax: "hevc" if "HEVC" in syntax.name else "h264"
    for syntax in uid.MPEGTransferSyntaxes
    if "MPEG2" not in syntax.name
}

# pydicom's warnings about a non-conforming file quote its values, which can identify the patient.
warnings.filterwarnings("ignore", module=r"pydicom(\.|$)")
pydicom.config.logger.setLevel(logging.CRITICAL + 1)  # Unlike `disabled`, this reaches its decoders' loggers.

for _syntax in lossless_jpeg.TRANSFER_SYNTAXES:
    get_decoder(_syntax).add_plugin(lossless_jpeg.PLUGIN_NAME, (lossless_jpeg.__name__, "decode_frame"))


def read_image_dataset(data: bytes) -> pydicom.Dataset:
    """Parse `data` and check the image's dimensions, without decoding a pixel."""
    dataset = _parse_dataset(data)
    if "PixelData" not in dataset:
        raise UnreadableImageError("the DICOM file holds no image (it has no PixelData)")
    check_size(dataset.Columns, dataset.Rows)
    _check_stream_size(dataset, 0)
    return dataset


def _check_stream_size(dataset: pydicom.Dataset, index: int) -> None:
    """Check the compressed frame at `index`, which declares a size of its own."""
    if dataset.file_meta.TransferSyntaxUID in _PILLOW_SYNTAXES:
        stream = io.BytesIO(get_frame(dataset.PixelData, index, number_of_frames=get_frame_count(dataset)))
        stream_size = Image.open(stream, formats=["JPEG", "JPEG2000"]).size
        check_size(*stream_size)
        if stream_size != (dataset.Columns, dataset.Rows):
            raise ValueError("its compressed frame is not of the size that Rows and Columns declare")


def find_video_codec(data: bytes) -> str | None:
    """Return "h264" or "hevc" if the file's transfer syntax is that of a video, or else None."""
    return _VIDEO_CODEC_BY_SYNTAX.get(_read_transfer_syntax(data))


def read_video_stream(data: bytes) -> tuple[bytes, str]:
    """Return the encapsulated video and its codec's name, for a file that `find_video_codec` recognises."""
    dataset = _parse_dataset(data)
    if "PixelData" not in dataset:
        raise UnreadableImageError("the DICOM file holds no video (it has no PixelData, or is truncated)")
    fragments = generate_fragments(dataset.PixelData)
    next(fragments)  # The basic offset table.
    return b"".join(fragments), _VIDEO_CODEC_BY_SYNTAX[dataset.file_meta.TransferSyntaxUID]


def get_frame_count(dataset: pydicom.Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def estimate_bytes_per_pixel(dataset: pydicom.Dataset) -> int:
    """Return an upper estimate of the peak memory of `decode_frame`."""
    interpretation = dataset.PhotometricInterpretation
    sample_count = 3 if interpretation == "PALETTE COLOR" else dataset.SamplesPerPixel
    uses_wide_buffers = (
        interpretation not in ("RGB", "MONOCHROME1", "MONOCHROME2")
        or dataset.BitsStored != 8
        or dataset.file_meta.TransferSyntaxUID in uid.JPEG2000TransferSyntaxes
    )
    return 6 + sample_count * (3 * dataset.BitsAllocated // 8 + (6 if uses_wide_buffers else 0))


def decode_frame(dataset: pydicom.Dataset, index: int) -> Image.Image:
    """Return the frame at `index` as 8-bit grey or RGB, with the data set's colour profile in its `info`."""
    _check_stream_size(dataset, index)
    is_lossless_jpeg = dataset.file_meta.TransferSyntaxUID in lossless_jpeg.TRANSFER_SYNTAXES
    plugin_name = lossless_jpeg.PLUGIN_NAME if is_lossless_jpeg else ""
    values = pixel_array(dataset, index=index, decoding_plugin=plugin_name)
    bit_depth = dataset.BitsStored
    if values.dtype.kind != "u":
        raise UnreadableImageError("its DICOM pixels are signed, as a scanner's are; a photograph's are not")
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = apply_color_lut(values, dataset)[..., :3]
        bit_depth = 8 * values.itemsize
    if bit_depth != 8:
        values = np.rint(values * np.float32(255 / (2**bit_depth - 1))).clip(0, 255)
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        values = 255 - values
    image = Image.fromarray(values.astype(np.uint8, copy=False))
    image.info["icc_profile"] = dataset.get("ICCProfile")
    return image


def read_header(data: bytes) -> pydicom.Dataset:
    """Return the data set without its pixels."""
    return _parse_dataset(data, stop_before_pixels=True)


def read_patient_id(data: bytes) -> str:
    """Return the PatientID, or "", of a file whose pixels have been accepted."""
    return str(read_header(data).get("PatientID") or "")


def get_laterality_code(header: pydicom.Dataset) -> str:
    """Return the most specific laterality in `header`, such as "L" or "R", or "" if it has none."""
    frame_codes = [
        anatomy.get("FrameLaterality")
        for group in header.get("SharedFunctionalGroupsSequence") or ()
        for anatomy in group.get("FrameAnatomySequence") or ()
    ]
    codes = (*frame_codes, header.get("ImageLaterality"), header.get("Laterality"))
    return next((str(code).strip() for code in codes if code), "")


def _add_preamble(data: bytes) -> bytes:
    if data.startswith(_PREFIX, _PREAMBLE_BYTES):
        return data
    return bytes(_PREAMBLE_BYTES) + _PREFIX + data.removeprefix(_PREFIX)


def _read_transfer_syntax(data: bytes) -> Any:
    file = io.BytesIO(_add_preamble(data))
    file.seek(_PREAMBLE_BYTES + len(_PREFIX))
    file_meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    return file_meta.get("TransferSyntaxUID")


def _parse_dataset(data: bytes, stop_before_pixels: bool = False) -> pydicom.Dataset:
    """Parse `data`, checking the transfer syntax first: pydicom inflates a deflated file with no size
    limit.
    """
    data = _add_preamble(data)
    syntax = _read_transfer_syntax(data)
    if syntax is not None and syntax not in _SYNTAXES and syntax not in _VIDEO_CODEC_BY_SYNTAX:
        raise UnreadableImageError(
            f"DICOM in the form {syntax.name!r:.80} is not read; export it uncompressed, or as JPEG or RLE"
        )
    dataset = pydicom.dcmread(io.BytesIO(data), stop_before_pixels=stop_before_pixels)
    if syntax is None:
        if "PixelData" in dataset and dataset["PixelData"].is_undefined_length:
            raise UnreadableImageError(
                "the DICOM file is compressed and has no TransferSyntaxUID; export it with its file header"
            )
        is_implicit_vr, is_little_endian = map(bool, dataset.original_encoding)
        dataset.file_meta.TransferSyntaxUID = _NATIVE_SYNTAX_BY_ENCODING[is_implicit_vr, is_little_endian]
    return dataset
