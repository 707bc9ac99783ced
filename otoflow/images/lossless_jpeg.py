"""A pydicom decoder plugin for JPEG Lossless and JPEG-LS, on libjpeg-turbo and CharLS from imagecodecs."""

import numpy as np
from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner

PLUGIN_NAME = "otoflow"
TRANSFER_SYNTAXES = (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEGLSNearLossless)


def is_available(transfer_syntax: str) -> bool:
    return transfer_syntax in TRANSFER_SYNTAXES


def decode_frame(stream: bytes, runner: DecodeRunner) -> bytes:
    """Return the frame's samples by pixel, without colour conversion, which pydicom applies afterwards."""
    import imagecodecs

    if b"\xff\xd9" not in stream[-16:]:  # libjpeg-turbo would fill in the missing rows.
        raise ValueError("the compressed frame is truncated")
    is_colour = runner.samples_per_pixel > 1
    shape = (runner.rows, runner.columns, runner.samples_per_pixel)[: 3 if is_colour else 2]
    # With `out`, a stream that declares a larger size than the data set is an error and allocates nothing.
    samples = np.empty(shape, np.uint8 if runner.bits_stored <= 8 else np.uint16)
    if runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        imagecodecs.jpegls_decode(stream, out=samples)
    else:
        colour_space = "RGB" if is_colour else "GRAY"
        imagecodecs.jpeg8_decode(stream, colorspace=colour_space, outcolorspace=colour_space, out=samples)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * samples.itemsize)
    return samples.tobytes()
