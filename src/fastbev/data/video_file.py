"""The sound frames of a video file, and whether any are lost."""

import contextlib
import itertools
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av

from fastbev.errors import Error

MP4, MATROSKA, AVI, TRANSPORT, PROGRAM = FORMATS = "mov", "matroska", "avi", "mpegts", "mpeg"

_UNKNOWN_PERIOD = 0.04  # seconds
_TRANSPORT_SYNCS = (0, 188), (4, 192), (0, 204)  # where a packet has its G, and its size
_LONGEST_FRAMING = 128  # bytes between two of Matroska's blocks
_LONGEST_SPAN = 16 << 20  # bytes that are looked at between two frames
_AVI_INDEX, _INDEX_SEARCH = re.compile(rb"idx1|ix0\d....\x02\x00", re.DOTALL), 1 << 16
_FRAGMENT = b"moof\0\0\0\x10mfhd"  # how each part of a fragmented MP4 starts
_MOST_HELD = 17  # frames: encoders put at most 16 B-frames in a row
_SECTOR = 512
_NOT_ZERO = re.compile(rb"[^\x00]")
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))  # for zlib's CRC
_ONES = 0xFFFFFFFF
_B_FRAME = 3  # as FFmpeg numbers the types of picture
# Before version 19, PyAV refuses a file whose tags are not UTF-8, unless it is told otherwise.
_ANY_TAGS: Any = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


class NoIndex(Error):
    """An MP4 whose index is lost, as when its recorder stopped before writing it."""


@contextlib.contextmanager
def open_video(path: Path) -> Iterator["VideoFile"]:
    if not path.is_file():
        raise Error(f"cannot read {path}: there is no such file")
    # A playlist is no video, and would open other files. sortdts reads an AVI by its index, so
    # that a lost frame does not shift the later ones in time.
    options = {"format_whitelist": ",".join(FORMATS), "fflags": "+sortdts"}
    unreadable = Error(f"{path} is not a readable video: it is damaged, or of another format")
    try:
        container = av.open(f"file:{path.absolute()}", options=options, **_ANY_TAGS)
    except av.FFmpegError:
        with open(path, "rb") as file:
            if file.read(8)[4:] != b"ftyp":
                raise unreadable from None
        raise NoIndex(f"{path} is truncated before its index, or that is damaged") from None
    with container:
        cover = av.stream.Disposition.attached_pic
        films = [
            s for s in container.streams.video if s.codec_context and cover not in s.disposition
        ]
        if not films:
            raise unreadable
        yield VideoFile(path, container, films[0])


class VideoFile:
    """Each one is read once, by `frames` or by `is_cut`."""

    def __init__(self, path: Path, container: Any, stream: Any) -> None:
        self.path = path
        self.container, self.stream, self.codec = container, stream, stream.codec_context
        self.format = container.format.name.split(",")[0]
        rate = stream.average_rate or stream.guessed_rate or 0
        self.period = float(1 / rate) if 1e-3 < rate < 1e6 else _UNKNOWN_PERIOD  # as declared
        self.damaged = False  # in what `frames` has passed
        self._reached = self._longest_step = 0.0  # seconds, over the packets that were read
        self._position = 0  # of the end of the furthest packet
        self._ends_cut = self._has_checksums = False
        self.codec.thread_count = 1  # cameras are decoded side by side
        # H.264 flags a frame that it had to repair, and would fail one for a camera's odd SEI.
        if self.codec.name != "h264":
            self.codec.options = {"err_detect": "crccheck+bitstream+buffer+explode"}

    def frames(self) -> Iterator[av.VideoFrame]:
        """In the order of showing, without those that damage may have spoilt."""
        held: list[av.VideoFrame] = []  # B-frames rest on the next frame, whose damage shows later
        started = False  # at a key frame
        failed = False
        for packet, sound in self._judged():
            if packet is None and sound and (failed or self.ended_early):
                self._ends_cut |= failed
                return
            failed = False
            if packet is not None and not started:
                if not packet.is_keyframe:
                    self.damaged |= not sound
                    continue
                started = True
            if (decoded := self._decoded(packet) if sound else None) is None:
                self.damaged = failed = True
                held, started = [], False
                self.codec.flush_buffers()
                continue
            for frame in decoded:
                # An open GOP starts with frames that rest on the one before.
                if self.damaged and frame.pict_type == _B_FRAME and not held:
                    continue
                if frame.pict_type != _B_FRAME or len(held) > _MOST_HELD:
                    yield from held
                    held = []
                held.append(frame)
        self._ends_cut |= failed
        yield from held

    @property
    def ended_early(self) -> bool:
        """Once every packet has been read. A variable rate makes counting frames no test."""
        if self.format == TRANSPORT:
            tails = (
                (at, self._bytes(self.container.size - size, size)) for at, size in _TRANSPORT_SYNCS
            )
            return not any(tail.startswith(b"G", at) for at, tail in tails)
        # Frames that repeat the last one are stored empty, and only the index comes after them.
        if self.format == AVI and _AVI_INDEX.search(self._bytes(self._position, _INDEX_SEARCH)):
            return self._ends_cut
        # Its reader stops at a damaged fragment, and takes the length from those before it.
        if self.format == MP4 and _FRAGMENT in self._bytes(self._position, _LONGEST_SPAN):
            return True
        slack = 1.5 * self.period + self._longest_step
        return self._ends_cut or self._reached + slack < self.declared_seconds

    @property
    def declared_seconds(self) -> float:
        """0 where the file does not say, and FFmpeg would estimate."""
        stream = self.stream
        estimated = stream.duration and any(
            each.codec_context.bit_rate for each in self.container.streams if each.codec_context
        )
        if self.format == MATROSKA and not estimated:
            return float(self.container.duration or 0) / av.time_base
        ticks = {MP4: stream.duration, AVI: stream.frames}.get(self.format)
        return float((ticks or 0) * stream.time_base)

    def is_cut(self) -> bool:
        """A sound file is read only from its last key frame."""
        for seconds in (max(self.declared_seconds, (self.container.duration or 0) / 1e6), 0):
            with contextlib.suppress(av.FFmpegError):
                self.container.seek(round(seconds * av.time_base))
            for _ in self._packets():
                pass
            if not self.ended_early:
                return False
        return True

    def _decoded(self, packet: Any) -> list[av.VideoFrame] | None:
        try:
            frames = self.codec.decode(packet)
        except av.FFmpegError:
            return None
        return None if any(frame.is_corrupt for frame in frames) else frames

    def _judged(self) -> Iterator[tuple[Any, bool]]:
        """Each packet, with whether it is sound so far as shows without decoding, and then None."""
        now, later = itertools.tee(self._packets())
        ahead = itertools.chain(itertools.islice(later, 1, None), itertools.repeat((None, True)))
        for (packet, follows), coming in zip(now, itertools.pairwise(ahead), strict=False):
            if not follows:
                yield None, False
            flagged = packet.is_corrupt and not self._ends_a_part(packet, [p for p, _ in coming])
            yield packet, not flagged and self._is_whole(packet)
        yield None, True

    def _ends_a_part(self, packet: Any, coming: list[Any]) -> bool:
        """Transport streams that were joined count their packets anew, which looks like a loss."""
        for steps, key in enumerate(coming, 1):
            if self.format == TRANSPORT and key is not None and key.is_keyframe:
                seconds = ((key.dts or 0) - (packet.dts or 0)) * key.time_base
                return bool(seconds < (steps + 0.5) * self.period)
        return False

    def _packets(self) -> Iterator[tuple[Any, bool]]:
        """The video's, each with whether it follows the last with nothing lost between.

        Readers of Matroska and of transport streams step over damage, and say nothing.
        """
        before: Any = None
        block, end, skipped = None, math.inf, False
        with contextlib.suppress(av.FFmpegError, IndexError):  # the latter for a stream that is new
            for packet in filter(lambda packet: packet.size, self.container.demux()):
                ours = packet.stream is self.stream
                self._ends_cut = packet.is_corrupt
                self._position = max(self._position, (packet.pos or 0) + packet.size)
                ticks = packet.dts if packet.pts is None else packet.pts
                if ticks is not None and (ours or self.format == MATROSKA):
                    seconds = float((ticks + (packet.duration or 0)) * packet.time_base)
                    self._reached = max(self._reached, seconds)
                if self.format == MATROSKA and packet.pos is not None:
                    skipped |= packet.pos - end > _LONGEST_FRAMING
                    end = (end if packet.pos == block else packet.pos) + packet.size
                    block = packet.pos  # which laced sound shares
                if ours:
                    yield packet, before is None or self._follows(before, packet, skipped)
                    before, skipped = packet, False

    def _follows(self, before: Any, packet: Any, skipped: bool) -> bool:
        step = 0.0
        if None not in (before.dts, packet.dts):
            step = float((packet.dts - before.dts) * packet.time_base)
        # Between clusters there may be an index or padding.
        if skipped and (step > 1.5 * self.period or not packet.is_keyframe):
            return False
        self._longest_step = max(self._longest_step, step)
        if self.format != TRANSPORT or None in (before.pos, packet.pos):
            return True
        span = self._bytes(before.pos, min(max(packet.pos - before.pos, 0), _LONGEST_SPAN))
        return any(not span[at::size].strip(b"G") for at, size in _TRANSPORT_SYNCS)

    def _bytes(self, at: int, count: int) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(max(at, 0))
            return file.read(count)

    def _is_whole(self, packet: Any) -> bool:
        """Finds what these codecs' decoders pass without a sign."""
        name = self.codec.name
        if name == "ffv1":
            # Slices end in a checksum that makes theirs zero, if the writer added any.
            summed = zlib.crc32(bytes(packet).translate(_BITS_REVERSED), _ONES) == _ONES
            self._has_checksums |= summed
            return summed or not self._has_checksums
        if name in ("h264", "hevc"):
            # Their syntax has runs of zeros only as padding, before a start code or the end.
            return all(after in (b"", b"\1") for _, after in _zero_runs(bytes(packet), 32))
        if name in ("vp8", "vp9", "av1", "libdav1d"):
            runs = _zero_runs(bytes(packet), _SECTOR)
            return not any(after and length % _SECTOR < 3 for length, after in runs)
        return True


def _zero_runs(data: bytes, shortest: int) -> Iterator[tuple[int, bytes]]:
    """The length of each, and the byte after it. A lost sector reads as zeros."""
    end = 0
    while (start := data.find(bytes(shortest), end)) >= 0:
        end = found.start() if (found := _NOT_ZERO.search(data, start)) else len(data)
        yield end - start, data[end : end + 1]
