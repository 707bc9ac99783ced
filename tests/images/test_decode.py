import io
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, PngImagePlugin
from pydicom import uid
from pydicom.encaps import encapsulate

from otoflow.images import dicom
from otoflow.images.decode import decode_image
from otoflow.images.limits import MAX_BYTES, UnreadableImageError
from otoflow.images.scrub import count_frames, scrub_image

SECRET = "Jane-Roe-1961"
RGB_IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)).resize((96, 72))
GREY_IMAGE = RGB_IMAGE.convert("L")


def encode_image(image, image_format="PNG", **options):
    image.copy().save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def create_exif(orientation=1):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation], tags[ExifTags.Base.Artist] = orientation, SECRET
    return tags.tobytes()


def encode_heic(image, **options):
    pillow_heif.from_pillow(image).save(file := io.BytesIO(), quality=-1, chroma=444, **options)
    return file.getvalue()


def encode_dicom(values, colour="RGB", bits=8, syntax=None, **elements):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.PatientName, dataset.PatientID = uid.VLEndoscopicImageStorage, SECRET, "A-17"
    dataset.set_pixel_data(np.asarray(values), colour, bits)
    if syntax == uid.RLELossless:
        dataset.compress(syntax)
    elif syntax:
        dataset.file_meta.TransferSyntaxUID = syntax
    dataset.update(elements)
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def encode_lossless_dicom(values, syntax, colour="RGB", bits=8, **elements):
    values = np.asarray(values)
    if syntax in uid.JPEGLSTransferSyntaxes:
        stream = imagecodecs.jpegls_encode(values)
    else:
        colour_space = {"RGB": "RGB", "YBR_FULL": "YCbCr", "MONOCHROME2": "GRAY"}[colour]
        stream = imagecodecs.jpeg8_encode(
            values, lossless=True, bitspersample=bits, colorspace=colour_space, outcolorspace=colour_space
        )
    return encode_dicom(values, colour, bits, syntax, PixelData=encapsulate([bytes(stream)]), **elements)


def remove_file_header(data):
    return data[144 + int.from_bytes(data[140:144], "little") :]


def compute_difference(first, second):
    return np.abs(decode_image(first, 64).astype(int) - decode_image(second, 64)).mean()


def encode_png_with_text():
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", SECRET)
    return encode_image(RGB_IMAGE, pnginfo=text, exif=create_exif())


PALETTE_IMAGE = RGB_IMAGE.quantize(200)
SIXTEEN_BIT_PIXELS = np.asarray(GREY_IMAGE).astype(np.uint16) * 257
EQUIVALENT_ENCODINGS = {
    "jpeg": (
        lambda: encode_image(
            RGB_IMAGE, "JPEG", quality=98, subsampling=0, exif=create_exif(), comment=SECRET
        ),
        RGB_IMAGE,
        1,
    ),
    "progressive": (
        lambda: encode_image(RGB_IMAGE, "JPEG", quality=98, subsampling=0, progressive=True),
        RGB_IMAGE,
        1,
    ),
    "jpeg with a tail": (
        lambda: encode_image(RGB_IMAGE, "JPEG", quality=98, subsampling=0) + SECRET.encode(),
        RGB_IMAGE,
        1,
    ),
    "cmyk jpeg": (lambda: encode_image(RGB_IMAGE.convert("CMYK"), "JPEG", quality=98), RGB_IMAGE, 1),
    "cmyk tiff": (lambda: encode_image(RGB_IMAGE.convert("CMYK"), "TIFF", description=SECRET), RGB_IMAGE, 0),
    "png": (encode_png_with_text, RGB_IMAGE, 0),
    "bmp": (lambda: encode_image(RGB_IMAGE, "BMP"), RGB_IMAGE, 0),
    "webp": (lambda: encode_image(RGB_IMAGE, "WEBP", lossless=True, exif=create_exif()), RGB_IMAGE, 0),
    "lossy webp": (lambda: encode_image(RGB_IMAGE, "WEBP", quality=100), RGB_IMAGE, 3),
    "heic": (lambda: encode_heic(RGB_IMAGE, exif=create_exif()), RGB_IMAGE, 1),
    "grey": (lambda: encode_image(GREY_IMAGE), GREY_IMAGE.convert("RGB"), 0),
    "palette": (lambda: encode_image(PALETTE_IMAGE), PALETTE_IMAGE.convert("RGB"), 0),
    "opaque alpha": (lambda: encode_image(RGB_IMAGE.convert("RGBA")), RGB_IMAGE, 0),
    "clear alpha": (
        lambda: encode_image(Image.new("RGBA", (96, 72), (9, 200, 9, 0))),
        Image.new("RGB", (96, 72)),
        0,
    ),
    "16-bit png": (lambda: encode_image(Image.fromarray(SIXTEEN_BIT_PIXELS)), GREY_IMAGE, 0),
    "16-bit tiff": (lambda: encode_image(Image.fromarray(SIXTEEN_BIT_PIXELS), "TIFF"), GREY_IMAGE, 0),
    "dicom": (lambda: encode_dicom(RGB_IMAGE), RGB_IMAGE, 0),
    "dicom rle": (lambda: encode_dicom(RGB_IMAGE, syntax=uid.RLELossless), RGB_IMAGE, 0),
    "dicom ybr": (lambda: encode_dicom(RGB_IMAGE.convert("YCbCr"), "YBR_FULL"), RGB_IMAGE, 1.5),
    "dicom 12-bit": (
        lambda: encode_dicom((np.asarray(RGB_IMAGE) / 255 * 4095).astype(np.uint16), bits=12),
        RGB_IMAGE,
        0,
    ),
    "dicom inverted": (lambda: encode_dicom(255 - np.asarray(GREY_IMAGE), "MONOCHROME1"), GREY_IMAGE, 0),
    "avif": (
        lambda: encode_image(RGB_IMAGE, "AVIF", quality=100, subsampling="4:4:4", exif=create_exif()),
        RGB_IMAGE,
        1,
    ),
    "dicom jpeg lossless": (lambda: encode_lossless_dicom(RGB_IMAGE, uid.JPEGLosslessSV1), RGB_IMAGE, 0),
    "dicom jpeg lossless ybr": (
        lambda: encode_lossless_dicom(RGB_IMAGE.convert("YCbCr"), uid.JPEGLossless, "YBR_FULL"),
        RGB_IMAGE,
        1.5,
    ),
    "dicom jpeg lossless 16-bit": (
        lambda: encode_lossless_dicom(SIXTEEN_BIT_PIXELS, uid.JPEGLosslessSV1, "MONOCHROME2", 16),
        GREY_IMAGE,
        0,
    ),
    "dicom jpeg-ls": (lambda: encode_lossless_dicom(RGB_IMAGE, uid.JPEGLSLossless), RGB_IMAGE, 0),
    "dicom without preamble": (lambda: encode_dicom(RGB_IMAGE)[128:], RGB_IMAGE, 0),
    "dicom without prefix": (lambda: encode_dicom(RGB_IMAGE, syntax=uid.RLELossless)[132:], RGB_IMAGE, 0),
    "dicom without header": (lambda: remove_file_header(encode_dicom(RGB_IMAGE)), RGB_IMAGE, 0),
    "implicit dicom without header": (
        lambda: remove_file_header(encode_dicom(RGB_IMAGE, syntax=uid.ImplicitVRLittleEndian)),
        RGB_IMAGE,
        0,
    ),
    "dicom film": (lambda: encode_dicom([np.asarray(RGB_IMAGE), 255 - np.asarray(RGB_IMAGE)]), RGB_IMAGE, 0),
}


@pytest.mark.parametrize("variant", EQUIVALENT_ENCODINGS)
def test_each_format_decodes_to_its_8_bit_rgb_equivalent_and_is_stored_without_metadata(variant):
    create_file, expected_image, tolerance = EQUIVALENT_ENCODINGS[variant]
    data = create_file()
    assert compute_difference(data, encode_image(expected_image)) <= tolerance
    stored = scrub_image(data)
    assert np.array_equal(decode_image(stored, 64), decode_image(data, 64))
    assert SECRET.encode() not in stored and b"A-17" not in stored
    assert scrub_image(stored) == stored


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "HEIC"])
@pytest.mark.parametrize(
    "orientation, inverse_transpose",
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (5, "TRANSPOSE"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_exif_orientation_is_applied(image_format, orientation, inverse_transpose):
    transposed, tags = RGB_IMAGE.transpose(Image.Transpose[inverse_transpose]), create_exif(orientation)
    options = {"quality": 98, "subsampling": 0} if image_format == "JPEG" else {"lossless": True}
    data = (
        encode_heic(transposed, exif=tags)
        if image_format == "HEIC"
        else encode_image(transposed, image_format, exif=tags, **options)
    )
    assert compute_difference(data, encode_image(RGB_IMAGE)) < 1
    assert compute_difference(scrub_image(data), data) == 0


def test_the_same_jpeg_under_other_metadata_is_stored_as_the_same_bytes():
    assert scrub_image(encode_image(RGB_IMAGE, "JPEG", exif=create_exif(), comment="a")) == scrub_image(
        encode_image(RGB_IMAGE, "JPEG", dpi=(300, 300))
    )


def test_a_large_image_gives_nearly_the_same_pixels_as_jpeg_and_as_png():
    large = RGB_IMAGE.resize((1200, 900))
    assert compute_difference(encode_image(large, "JPEG", quality=95), encode_image(large)) < 1.5


def test_frames_are_counted_and_the_patient_id_is_read():
    assert (
        count_frames(
            encode_image(
                RGB_IMAGE, "TIFF", save_all=True, append_images=[GREY_IMAGE.copy(), GREY_IMAGE.copy()]
            )
        )
        == 3
    )
    assert count_frames(EQUIVALENT_ENCODINGS["dicom film"][0]()) == 2
    assert count_frames(encode_dicom(RGB_IMAGE)) == 1
    assert dicom.read_patient_id(encode_dicom(RGB_IMAGE)) == "A-17"
    assert dicom.read_patient_id(remove_file_header(encode_dicom(RGB_IMAGE))) == "A-17"


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "AVIF"])
def test_the_frames_of_an_animation_are_counted(image_format):
    assert (
        count_frames(
            encode_image(RGB_IMAGE, image_format, save_all=True, append_images=[GREY_IMAGE.convert("RGB")])
        )
        == 2
    )


def test_the_thumbnail_of_a_tiff_is_not_a_frame():
    thumbnail = RGB_IMAGE.resize((24, 18))
    thumbnail.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    assert count_frames(encode_image(RGB_IMAGE, "TIFF", save_all=True, append_images=[thumbnail])) == 1


def create_png_with_declared_size(width, height):
    """Return a small PNG whose header declares `width` x `height`. Decoding it would fail differently."""
    data, header = encode_image(RGB_IMAGE), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def create_dicom_with_oversized_jpeg():
    data = encode_image(RGB_IMAGE, "JPEG")
    offset = data.index(b"\xff\xc0") + 5
    oversized_jpeg = data[:offset] + struct.pack(">HH", 9000, 9000) + data[offset + 4 :]
    return encode_dicom(RGB_IMAGE, syntax=uid.JPEGBaseline8Bit, PixelData=encapsulate([oversized_jpeg]))


@pytest.mark.parametrize(
    "create_file, cause",
    [
        (lambda: b"", "empty"),
        (lambda: b"<html>not found</html>", "not an image"),
        (lambda: encode_image(RGB_IMAGE, "GIF"), "not an image"),
        (lambda: encode_image(RGB_IMAGE, "JPEG")[:-400], "damaged"),
        (lambda: encode_image(RGB_IMAGE)[:-400], "damaged"),
        (lambda: encode_heic(RGB_IMAGE)[:-400], "damaged"),
        (lambda: encode_dicom(RGB_IMAGE)[:-400], "damaged"),
        (lambda: bytes(MAX_BYTES + 1), "limit of 64 MiB"),
        (lambda: create_png_with_declared_size(9000, 9000), "limit of 64 megapixels"),
        (lambda: create_png_with_declared_size(100_000, 100_000), "limit of 64 megapixels"),
        (lambda: encode_dicom(RGB_IMAGE, Rows=60_000, Columns=60_000), "limit of 64 megapixels"),
        (create_dicom_with_oversized_jpeg, "limit of 64 megapixels"),
        (
            lambda: encode_dicom(RGB_IMAGE, syntax=uid.DeflatedExplicitVRLittleEndian),
            "export it uncompressed",
        ),
        (lambda: encode_dicom(np.zeros((32, 32), np.int16), "MONOCHROME2", 16), "signed"),
        (lambda: encode_lossless_dicom(RGB_IMAGE, uid.JPEGLSLossless, Rows=16), "damaged"),
        (lambda: encode_lossless_dicom(RGB_IMAGE, uid.JPEGLosslessSV1, Rows=16), "damaged"),
        (lambda: remove_file_header(encode_dicom(RGB_IMAGE, syntax=uid.RLELossless)), "no TransferSyntaxUID"),
        (lambda: encode_image(Image.new("RGB", (3, 3))), "under 16 pixels"),
        (lambda: encode_image(Image.new("F", (32, 32)), "TIFF"), "floating-point"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(create_file, cause):
    for read in (scrub_image, lambda data: decode_image(data, 64)):
        with pytest.raises(UnreadableImageError, match=cause):
            read(create_file())


@given(
    st.sampled_from(["jpeg", "png", "cmyk tiff", "webp", "dicom"]), st.integers(0, 700), st.binary(max_size=4)
)
def test_a_damaged_file_is_refused_or_stored_with_the_pixels_it_shows(variant, offset, noise):
    data = EQUIVALENT_ENCODINGS[variant][0]()
    data = data[:offset] + noise + data[offset + len(noise) :]
    try:
        stored = scrub_image(data)
    except UnreadableImageError:
        return
    assert np.array_equal(decode_image(stored, 32), decode_image(data, 32))


def test_decoding_a_jpeg_loads_no_dicom_or_heic_support():
    script = "import sys; from otoflow.images.decode import decode_image; "
    script += "decode_image(sys.stdin.buffer.read(), 32); "
    script += "assert not {'pydicom', 'pillow_heif'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], input=encode_image(RGB_IMAGE, "JPEG"), check=True)


def test_real_rotated_photographs_match_the_upright_one(assets):
    upright, *transposed = (path.read_bytes() for path in sorted((assets / "formats/exif").glob("*.jpg")))
    assert all(
        compute_difference(rotated_file, upright) < 5 for rotated_file in transposed
    )  # Each has its own number written on it.


def test_real_dicom_and_tiff_files(assets):
    pixels = {}
    for path in [*(assets / "formats/dicom").glob("*.dcm"), assets / "formats/tiff/aom_1.tiff"]:
        if "small_odd" in path.name:
            with pytest.raises(UnreadableImageError, match="3x3"):
                scrub_image(path.read_bytes())
        else:
            pixels[path.stem] = decode_image(scrub_image(path.read_bytes()), 50).astype(int)
    bars = pixels["SC_rgb_rle_2frame"]
    assert bars[1, 25].tolist() == [255, 0, 0]
    for name in ("SC_rgb_jpeg_dcmtk", "SC_rgb_rle_16bit", "SC_ybr_full_422_uncompressed"):
        assert np.abs(pixels[name] - bars).mean() < 2
