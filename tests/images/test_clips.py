import gc
import io
import subprocess
import sys
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from otoflow.images import clip_frames, video
from otoflow.images.clips import SAMPLE_COUNT, is_clip, sample_frames
from otoflow.images.limits import UnreadableImageError
from otoflow.model.input_filter import rate_frame
from tests.images.clip_files import (
    blur_frame,
    encode_dicom_frames,
    encode_dicom_video,
    encode_pages,
    encode_video,
    render_frame,
)

COLOURS = [(200, 60, 50), (60, 180, 70), (50, 70, 190)]
FRAMES = [Image.new("RGB", (96, 64), colour) for colour in COLOURS]
ENCODERS = {
    "mp4": encode_video,
    "fragmented mp4": lambda frames: encode_video(frames, movflags="frag_keyframe+empty_moov"),
    "mov with hevc": lambda frames: encode_video(frames, "mov", "libx265"),
    "mov with mjpeg": lambda frames: encode_video(frames, "mov", "mjpeg"),
    "webm with vp8": lambda frames: encode_video(frames, "webm", "libvpx"),
    "live webm with vp9": lambda frames: encode_video(frames, "webm", "libvpx-vp9", live="1"),
    "dicom with mp4": lambda frames: encode_dicom_video(encode_video(frames)),
    "dicom with mpegts": lambda frames: encode_dicom_video(encode_video(frames, "mpegts")),
    "dicom with bare h264": lambda frames: encode_dicom_video(encode_video(frames, "h264")),
    "multi-frame dicom": encode_dicom_frames,
    "tiff": encode_pages,
    "apng": lambda frames: encode_pages(frames, "PNG"),
    "webp": lambda frames: encode_pages(frames, "WEBP", lossless=True),
}


def read_samples(data):
    return list(sample_frames(data, rate_frame))


@pytest.mark.parametrize("name", ENCODERS)
def test_each_format_gives_its_frames_in_order(name):
    data = ENCODERS[name](FRAMES)
    samples = read_samples(data)
    assert is_clip(data)
    assert [(sample.index, sample.clip_frame_count) for sample in samples] == [(0, 3), (1, 3), (2, 3)]
    np.testing.assert_allclose([sample.frame.image.getpixel((48, 32)) for sample in samples], COLOURS, atol=6)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "AVIF", "HEIF"])
def test_a_still_is_not_a_clip(image_format):
    from pillow_heif import register_heif_opener

    register_heif_opener()
    FRAMES[0].save(file := io.BytesIO(), image_format)
    assert not is_clip(file.getvalue())


def test_a_bt709_video_is_converted_with_its_own_matrix():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("libx264", 10, width=96, height=64, options={"colorspace": "bt709"})
        frame = av.VideoFrame.from_image(FRAMES[1])
        frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
        output.mux([*stream.encode(frame), *stream.encode()])
    [sample] = read_samples(file.getvalue())
    np.testing.assert_allclose(sample.frame.image.getpixel((48, 32)), COLOURS[1], atol=4)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_rotation_metadata_is_applied(degrees, is_mirrored):
    frame = FRAMES[0].copy()
    frame.paste(COLOURS[2], (0, 0, 48, 32))
    data = encode_video(
        [frame], configure=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored)
    )
    expected = frame.rotate(degrees, expand=True)
    expected = ImageOps.mirror(expected) if is_mirrored else expected
    [sample] = read_samples(data)
    assert np.abs(np.asarray(sample.frame.image, float) - np.asarray(expected)).mean() < 5


def test_non_square_pixels_are_stretched():
    data = encode_video(
        FRAMES, configure=lambda stream: setattr(stream.cctx, "sample_aspect_ratio", Fraction(4, 3))
    )
    assert read_samples(data)[0].frame.image.size == (128, 64)


def test_the_few_sharp_frames_of_a_long_clip_are_sampled_with_their_times():
    sharp = render_frame("normal").resize((160, 160))
    frames = [sharp if 103 <= index < 106 else blur_frame(sharp) for index in range(200)]
    samples = read_samples(encode_video(frames, options={"preset": "veryfast"}))
    assert len(samples) == SAMPLE_COUNT
    assert {103, 104, 105} & {sample.index for sample in samples}
    assert [sample.seconds for sample in samples] == [sample.index / 10 for sample in samples]


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_past_the_decoding_budget_each_group_of_pictures_is_sampled(codec, monkeypatch):
    monkeypatch.setattr(video, "_DECODING_BUDGET_PIXELS", 250_000)
    frames = [Image.new("RGB", (96, 64), (4 * index,) * 3) for index in range(60)]
    options = {"preset": "veryfast", "g": "10"} | (
        {"x264-params": "open-gop=1"} if codec == "libx264" else {}
    )
    samples = read_samples(encode_video(frames, codec=codec, options=options))
    assert len(samples) < SAMPLE_COUNT
    assert {sample.index // 10 for sample in samples} == set(range(6))
    levels = [sample.frame.image.getpixel((48, 32))[0] for sample in samples]
    np.testing.assert_allclose(levels, [4 * sample.index for sample in samples], atol=3)


def test_past_the_decoding_budget_a_long_group_of_pictures_has_a_short_gap(monkeypatch):
    monkeypatch.setattr(video, "_DECODING_BUDGET_PIXELS", 1)
    with video.open_video(encode_video(FRAMES[:1] * 48), "mov") as clip:
        assert [candidate.index for candidate in clip.candidates] == list(range(44))


def test_few_decoded_frames_are_held_at_a_time():
    with closing(sample_frames(encode_video(FRAMES * 100), rate_frame)) as samples:
        for _ in range(SAMPLE_COUNT - 1):
            next(samples)
        assert 0 < sum(type(value) is av.VideoFrame for value in gc.get_objects()) <= 8


@pytest.mark.parametrize(
    ("create_file", "message"),
    [
        (lambda: encode_video(FRAMES, rate=Fraction(1, 100)), "lasts 200 s, over the limit of 120 s"),
        (lambda: encode_video([Image.new("RGB", (8, 8))]), "under 16 pixels"),
        (lambda: encode_video([Image.new("RGB", (4400, 2304))]), "limit of 4096x2304"),
        (lambda: encode_video(FRAMES, "mov", "qtrle"), "codec qtrle is not read"),
        (lambda: encode_video(FRAMES, options={"x264-params": "transfer=arib-std-b67"}), "HDR"),
        (lambda: encode_video(FRAMES)[:-400], "damaged"),
        (lambda: encode_video(FRAMES, movflags="frag_keyframe+empty_moov+skip_trailer")[:-9], "truncated"),
        (lambda: encode_video(FRAMES, "webm", "libvpx")[:-60], "truncated"),
    ],
)
def test_a_bad_clip_is_refused_with_its_cause(create_file, message):
    with pytest.raises(UnreadableImageError, match=message):
        read_samples(create_file())


@pytest.mark.parametrize("name", ["mp4", "multi-frame dicom", "tiff", "webp"])
def test_the_frame_limit_applies_to_every_format(name, monkeypatch):
    monkeypatch.setattr(clip_frames, "MAX_CLIP_FRAMES", 2)
    with pytest.raises(UnreadableImageError, match="limit of 2 frames"):
        read_samples(ENCODERS[name](FRAMES))


def test_the_pixel_limit_counts_all_frames():
    clip_frames.check_clip_size(3600, 1920 * 1080)
    with pytest.raises(UnreadableImageError, match="limit of 964 frames at its resolution"):
        clip_frames.check_clip_size(1000, 3840 * 2160)


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(encode_video(FRAMES))
    playlist = b"ffconcat version 1.0\nfile other.mp4\n"
    with av.open(io.BytesIO(playlist)) as unrestricted:
        assert len(list(unrestricted.decode(video=0))) == len(FRAMES)
    for data in (playlist, encode_dicom_video(playlist)):
        with pytest.raises(UnreadableImageError):
            read_samples(data)
    # Even with the playlist's own demuxer, the file protocol is disabled.
    with pytest.raises(UnreadableImageError), video.open_video(playlist, "concat"):
        pass


CORPUS = [ENCODERS[name](FRAMES) for name in ("mp4", "webm with vp8", "dicom with mpegts")]


@given(st.sampled_from(CORPUS), st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), max_size=6))
def test_a_damaged_clip_gives_frames_or_an_unreadable_image_error(data, edits):
    damaged = bytearray(data)
    for position, value in edits:
        damaged[int(position * len(data))] = value
    try:
        assert 0 < len(read_samples(bytes(damaged))) <= SAMPLE_COUNT
    except UnreadableImageError:
        assert damaged != data


def test_pyav_is_not_imported_before_a_video_arrives():
    code = "import sys, otoflow.model.batch_prediction, otoflow.images.dicom; assert 'av' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
