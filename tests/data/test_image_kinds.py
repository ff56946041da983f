"""Images as other programs save them, and label images."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from rigs import flatbed_camera

from fastbev import Error
from fastbev.data.images import as_image, as_labels

CAMERA = flatbed_camera(48, 32)
IMAGE = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
LABELS = IMAGE[..., 0]


def saved(image, kind="PNG", orientation=None, **options):
    image = PIL.Image.fromarray(image) if isinstance(image, np.ndarray) else image
    if orientation:
        options["exif"] = PIL.Image.Exif()
        options["exif"][0x112] = orientation
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_as_a_viewer_turns_it(kind, orientation):
    for stored in (IMAGE.swapaxes(0, 1) if orientation > 4 else IMAGE, IMAGE[:, :32]):
        data = saved(stored, kind, orientation)
        shown = np.array(PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))), int)
        assert np.abs(as_image(data, "a", flatbed_camera(*shown.shape[1::-1])) - shown).mean() < 2
    if orientation > 4:  # the camera's size says that it was calibrated on the stored pixels
        tagged, plain = (as_image(saved(IMAGE, kind, o), "a", CAMERA) for o in (orientation, None))
        np.testing.assert_array_equal(tagged, plain)


def with_chunk(png, kind, contents, before):
    at, checksum = png.index(before) - 4, zlib.crc32(kind + contents)
    chunk = struct.pack(">I", len(contents)) + kind + contents + struct.pack(">I", checksum)
    return png[:at] + chunk + png[at:]


def test_labels_are_turned_too_even_by_exif_after_the_pixels():
    exif = PIL.Image.Exif()
    exif[0x112] = 2
    late = with_chunk(saved(LABELS), b"eXIf", exif.tobytes()[6:], b"IEND")
    for data in (late, saved(LABELS, "TIFF", 2), saved(LABELS.astype(np.uint16), "TIFF", 2)):
        np.testing.assert_array_equal(as_labels(data, "a", CAMERA), LABELS[:, ::-1])


@pytest.mark.parametrize(("transfer", "grey", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)])
def test_an_hdr_png_is_tone_mapped(transfer, grey, white):
    """The signals of 18% grey and of white paper are those of ITU-R BT.2408."""
    levels = np.repeat([0, grey, white, 0.8, 0.9, 1], 8) * np.full((32, 1), 65535)
    data = with_chunk(saved(levels.astype(np.uint16)), b"cICP", bytes([9, transfer, 0, 1]), b"IDAT")
    shown = as_image(data, "a", CAMERA)[0, ::8, 1].astype(int)
    assert shown[[0, 1, 2, 5]] == pytest.approx([0, 255 * (26 / 203) ** (1 / 2.4), 226, 255], abs=3)
    assert (np.diff(shown) > 0).all()


def test_raw_pixels_become_rgb():
    for stored in (LABELS, LABELS.astype(np.uint16) * 257, np.dstack([LABELS] * 4)):
        np.testing.assert_array_equal(as_image(stored, "a", CAMERA), np.dstack([LABELS] * 3))


def test_every_format_s_size_is_refused_from_its_header():
    wide = np.zeros((2, 12345, 3), np.uint8)
    files = [saved(wide, kind) for kind in ("BMP", "PPM", "TIFF", "WEBP")]
    files += [saved(wide, "WEBP", lossless=True), saved(wide, "WEBP", 3)]
    files += [saved(wide, "TIFF", big_tiff=True), b"P5 # grey\n12345\n2 255\n"]
    for data in files:
        with pytest.raises(Error, match="12345 x 2 pixels"):
            as_image(data if data[8:12] == b"WEBP" else data[:400], "a", CAMERA)
    huge = bytearray(saved(IMAGE, "GIF"))
    struct.pack_into("<HH", huge, 6, 30000, 30000)
    with pytest.raises(Error, match="of another format"):
        as_image(bytes(huge), "a", CAMERA)


@pytest.mark.parametrize("bits", [1, 4, 8])
@pytest.mark.parametrize("options", [{}, {"transparency": 1}])
def test_a_palette_gives_its_indices(bits, options):
    labels = LABELS >> (8 - bits)
    image = PIL.Image.fromarray(labels)
    image.putpalette(bytes([200, 10, 30] * 2**bits))  # so that colours cannot tell them apart
    np.testing.assert_array_equal(as_labels(saved(image, **options), "a", CAMERA), labels)


def test_grey_labels_keep_their_numbers():
    for stored in (LABELS, LABELS.astype(np.uint16), LABELS > 99, np.dstack([LABELS] * 3)):
        expected = np.atleast_3d(stored)[..., 0]
        np.testing.assert_array_equal(as_labels(saved(stored), "a", CAMERA), expected)


def test_what_cannot_be_labels_is_refused():
    deep = LABELS.astype(np.uint16) + 1
    for data, message in (
        (saved(IMAGE), "in colour"),
        (saved(LABELS, "JPEG"), "lossy"),
        (saved(LABELS, "WEBP"), "lossy"),
        (saved(deep), "0 to 255"),
    ):
        with pytest.raises(Error, match=message):
            as_labels(data, "a", CAMERA)
