"""Recognition of the video that an iPhone saves beside a still, which is not an exam of its own."""

import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress

from otoflow.images.decode import SUFFIXES, VIDEO_SUFFIXES

LIVE_PHOTO_REASON = "it is the video of a Live Photo, whose still is used"
_PAIRING_KEY = b"com.apple.quicktime.content.identifier"
_STILL_SUFFIXES = SUFFIXES - VIDEO_SUFFIXES


def list_live_photo_videos(paths: Sequence[str], read_file: Callable[[str], bytes]) -> list[str]:
    """Return the videos that have a still's directory and stem, and Apple's metadata key for the pair."""
    names = {path: posixpath.splitext(path.lower()) for path in paths}
    still_stems = {stem for stem, suffix in names.values() if suffix in _STILL_SUFFIXES}
    videos = []
    for path, (stem, suffix) in names.items():
        if suffix in VIDEO_SUFFIXES and stem in still_stems:
            with suppress(OSError):  # It is reported when the file is read as a clip.
                if _PAIRING_KEY in read_file(path):
                    videos.append(path)
    return videos
