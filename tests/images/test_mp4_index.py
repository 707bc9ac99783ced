import io

import av
import numpy as np
import pytest
from PIL import Image

from otoflow.images.clips import sample_frames
from otoflow.images.limits import UnreadableImageError
from otoflow.images.mp4_index import MAX_INDEX_ENTRIES, check_mp4_index
from tests.images.clip_files import encode_video

FRAMES = [Image.new("RGB", (96, 64), "salmon")] * 3


def count_samples(data):
    return len(list(sample_frames(data, np.mean)))


@pytest.mark.parametrize(
    ("box_type", "count_offset", "muxer_options"),
    [(b"stsz", 12, {}), (b"elst", 8, {}), (b"trun", 8, {"movflags": "frag_keyframe+empty_moov"})],
)
def test_a_large_index_is_refused_before_ffmpeg_opens_it(box_type, count_offset, muxer_options, monkeypatch):
    data = bytearray(encode_video(FRAMES, **muxer_options))
    start = data.rindex(box_type) + count_offset
    data[start : start + 4] = (MAX_INDEX_ENTRIES + 1).to_bytes(4)
    monkeypatch.setattr(av, "open", lambda *_, **__: pytest.fail("FFmpeg opened the file"))
    with pytest.raises(UnreadableImageError, match="index is over the limit"):
        count_samples(bytes(data))


def test_box_types_in_media_data_are_ignored():
    payload = b"stsz" + b"\xff" * 12
    check_mp4_index(encode_video(FRAMES) + (24).to_bytes(4) + b"mdat" + payload)
    with pytest.raises(UnreadableImageError):
        check_mp4_index(encode_video(FRAMES) + (24).to_bytes(4) + b"moov" + payload)


@pytest.mark.parametrize("movflags", ["+write_colr", "frag_keyframe+empty_moov"])
@pytest.mark.parametrize("is_audio_first", [False, True])
def test_uncompressed_audio_does_not_count_towards_the_limit(is_audio_first, movflags):
    file = io.BytesIO()
    with av.open(file, "w", "mov", container_options={"movflags": movflags}) as output:
        codecs = ["pcm_s16le", "libx264"][:: 1 if is_audio_first else -1]
        streams = {codec: output.add_stream(codec, 10 if codec == "libx264" else 48000) for codec in codecs}
        video, audio = streams["libx264"], streams["pcm_s16le"]
        video.cctx.width, video.cctx.height = FRAMES[0].size
        for frame in FRAMES:
            output.mux(video.encode(av.VideoFrame.from_image(frame)))
        output.mux(video.encode())
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 2 * MAX_INDEX_ENTRIES + 2), np.int16))
        sound.sample_rate = 48000
        output.mux(audio.encode(sound))
    assert count_samples(file.getvalue()) == len(FRAMES)
