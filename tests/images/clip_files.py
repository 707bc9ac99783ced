"""Encodes Pillow images as video files and as DICOM video."""

import io

import av
import numpy as np
import pydicom
from PIL import Image, ImageFilter
from pydicom.encaps import encapsulate

from otoflow.data.synthetic import render_ear_image

_FAST_OPTIONS = {
    "libx264": {"preset": "ultrafast", "crf": "12"},
    "libx265": {"preset": "ultrafast", "crf": "12", "x265-params": "log-level=none:pools=none"},
    "libvpx": {"deadline": "realtime", "b": "4M"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "10", "b": "0"},
}


def render_frame(label, ear=11):
    return Image.open(io.BytesIO(render_ear_image([label], ear=ear))).convert("RGB")


def blur_frame(frame):
    return frame.filter(ImageFilter.GaussianBlur(frame.width / 25))


def encode_video(
    frames, container="mp4", codec="libx264", rate=10, options=None, configure=None, **muxer_options
):
    """Return the file. `configure` receives the stream before the first frame is encoded."""
    file = io.BytesIO()
    with av.open(file, "w", container, container_options=muxer_options) as output:
        stream = output.add_stream(codec, rate, options=_FAST_OPTIONS.get(codec, {}) | (options or {}))
        stream.cctx.width, stream.cctx.height = frames[0].size
        stream.cctx.pix_fmt = {"mjpeg": "yuvj420p", "qtrle": "rgb24"}.get(codec, "yuv420p")
        if configure:
            configure(stream)
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_image(frame)))
        output.mux(stream.encode())
    return file.getvalue()


def encode_dicom_video(stream, **elements):
    """Return a DICOM file that encapsulates the H.264 `stream`."""
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.MPEG4HP41
    dataset.SOPClassUID = pydicom.uid.VideoEndoscopicImageStorage
    dataset.SOPInstanceUID = pydicom.uid.generate_uid()
    dataset.PixelData = encapsulate([stream], fragments_per_frame=2)
    dataset.update(elements)
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def encode_dicom_frames(frames, **elements):
    """Return an uncompressed DICOM file of one or several `frames`."""
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.VLEndoscopicImageStorage
    dataset.set_pixel_data(np.stack(frames) if len(frames) > 1 else np.asarray(frames[0]), "RGB", 8)
    dataset.update(elements)
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def encode_pages(frames, image_format="TIFF", **options):
    frames[0].save(file := io.BytesIO(), image_format, save_all=True, append_images=frames[1:], **options)
    return file.getvalue()
