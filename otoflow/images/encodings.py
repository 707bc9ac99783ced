"""The text encodings in which the endpoint and the pyfunc accept an image file."""

import binascii
import re

from otoflow.images.limits import UnreadableImageError

_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_BASE64_PREFIX = re.compile(rb"data:|[\w+/-]{16}")


def is_base64(data: bytes) -> bool:
    """Return whether `data` is base64 text. No image format starts as base64 does."""
    return _BASE64_PREFIX.match(data) is not None


def decode_base64(text: str | bytes) -> bytes:
    """Return the bytes that `text` encodes.

    It accepts either alphabet, missing padding, wrapped lines, and the `data:` prefix of browsers.
    """
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if data.startswith(b"data:"):
        data = data.partition(b",")[2]
    data = data.translate(_STANDARD_ALPHABET, delete=b" \t\r\n")
    try:
        # Strictly, since skipping a stray character would shift every pixel after it.
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error as error:
        raise UnreadableImageError(f"the image is not valid base64: {error}") from None
