import struct
import zlib

import cv2
import numpy as np
import pytest
from rigs import flatbed_camera

from fastbev import Error
from fastbev.data import read_image, write_image
from fastbev.data.images import SUFFIXES

CAMERA = flatbed_camera(48, 32)
IMAGE = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)


def encoded(suffix, image=IMAGE, *options):
    return cv2.imencode(suffix, image, options)[1].tobytes()


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "image").write_bytes(data)
        return read_image(tmp_path / "image", CAMERA)

    return read


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".PNG"])
def test_every_format_keeps_red_red(tmp_path, suffix):
    path = tmp_path / f"vue arrière{suffix}"
    write_image(str(path), np.full((32, 48, 3), (250, 90, 10), np.uint8))
    assert np.abs(read_image(str(path), CAMERA).astype(int) - (250, 90, 10)).max() <= 2
    assert np.abs(cv2.imread(str(path)).astype(int) - (10, 90, 250)).max() <= 2


def test_grey_deep_and_transparent_images_become_rgb(read):
    grey = IMAGE[..., 0]
    for stored in (grey, grey.astype(np.uint16) * 257, np.dstack([grey] * 4)):
        np.testing.assert_array_equal(read(encoded(".png", stored)), np.dstack([grey] * 3))


def test_a_thumbnail_hides_no_truncation(read):
    plain = encoded(".jpg")
    exif = b"Exif\0\0MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x112, 3, 1, 1, 0, 0)
    exif += encoded(".jpg", IMAGE[:8, :8])
    tagged = plain[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + plain[2:]
    np.testing.assert_array_equal(read(tagged), read(plain))
    with pytest.raises(Error, match="truncated"):
        read(tagged[:-100])


def test_a_progressive_jpeg_with_a_trailer_is_read(read):
    progressive = encoded(".jpg", IMAGE, cv2.IMWRITE_JPEG_PROGRESSIVE, 1) + bytes(100)
    np.testing.assert_array_equal(read(progressive), read(encoded(".jpg")))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp"])
def test_a_wrong_size_names_both_sizes_and_the_camera(read, suffix):
    with pytest.raises(Error, match=r"32 x 48 pixels.*'flatbed'.*48 x 32"):
        read(encoded(suffix, IMAGE.transpose(1, 0, 2)))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp", ".ppm", ".tif", ".webp"])
def test_an_image_cut_short_is_refused(read, suffix):
    data = encoded(suffix)
    for length in (0, 3, 9, 20, 170, len(data) // 2, len(data) - 40):
        with pytest.raises(Error, match=r"truncated|not a readable image"):
            read(data[:length])


def test_a_huge_image_is_refused_from_its_header(read, monkeypatch):
    monkeypatch.setattr("PIL.Image.MAX_IMAGE_PIXELS", 10**8)  # which nuscenes-devkit raises
    png, jpeg = bytearray(encoded(".png")), bytearray(encoded(".jpg"))
    struct.pack_into(">II", png, 16, 30000, 20000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 20000, 30000)
    with pytest.raises(Error, match="30000 x 20000"):
        read(png)
    with pytest.raises(Error, match=r"30000 x 20000|the limit of 200,000,000 pixels"):
        read(jpeg)


def test_a_huge_file_is_refused(read):
    with pytest.raises(Error, match="larger than the limit"):
        read(bytes(17 << 20))


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "top.webp"
    path.write_bytes(b"old")
    with pytest.raises(Error, match=r"use \.png"):
        write_image(path, np.zeros((1, 20000, 3), np.uint8))  # too wide for WebP
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
