"""Size limits of an image, and the error for a file that cannot be decoded."""

from otoflow.errors import OtoflowError

MAX_BYTES = 64 * 2**20
MAX_PIXELS = 64_000_000
MIN_SIDE = 16
TOO_LARGE_REASON = f"over the limit of {MAX_PIXELS // 10**6} megapixels"


class UnreadableImageError(OtoflowError):
    """An image cannot be decoded. The message gives the reason; the caller adds the file's name."""


def check_size(width: int, height: int) -> None:
    """Raise `UnreadableImageError` if the image exceeds `MAX_PIXELS` or a side is under `MIN_SIDE`."""
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(f"{width}x{height} is {TOO_LARGE_REASON}")
    if min(width, height) < MIN_SIDE:
        raise UnreadableImageError(f"{width}x{height} is under {MIN_SIDE} pixels a side")
