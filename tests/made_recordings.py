"""Small recordings whose every image is one flat level, which tells its number."""

import struct

import cv2
import numpy as np

from fastbev import Camera, Pinhole, Rig, pose

UNIX = 1_700_000_000 * 10**9
MS = 1_000_000
RIG = Rig(
    Camera(name, 64, 48, Pinhole(30, 30, 31.5, 23.5), pose((x, 0, 2), yaw_deg=yaw, pitch_deg=50))
    for name, x, yaw in (("front", 2, 0), ("arrière", -2, 180))
)
CODECS = {".avi": "MJPG", ".mkv": "FFV1"}


def flat(number):
    return np.full((48, 64, 3), 80 + 8 * number, np.uint8)


def number_of(pixels):
    return round((np.median(pixels) - 80) / 8 + 0.2)  # video levels come out a little low


def write_sequence(folder, numbers, name="frame{}.png".format):
    folder.mkdir(parents=True)
    for number in numbers:
        (folder / name(number)).write_bytes(cv2.imencode(".png", flat(number))[1].tobytes())


def write_film(path, pictures, rate=10):
    codec = cv2.VideoWriter.fourcc(*CODECS.get(path.suffix.lower(), "mp4v"))
    writer = cv2.VideoWriter(str(path), codec, rate, pictures[0].shape[1::-1])
    for picture in pictures:
        writer.write(picture[..., ::-1].copy())
    writer.release()


def read_film(path):
    capture, pictures = cv2.VideoCapture(str(path)), []
    while (read := capture.read())[0]:
        pictures.append(read[1][..., ::-1])
    return pictures, capture.get(cv2.CAP_PROP_FPS)


def tag_rotation(path, degrees):
    """Sets the matrix by which a player turns an MP4 clockwise."""
    data = bytearray(path.read_bytes())
    cos, sin = (round(f(np.radians(degrees))) << 16 for f in (np.cos, np.sin))
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, cos, sin, 0, -sin, cos)
    path.write_bytes(data)
