"""Finding each camera's source among the files, folders, videos and topics that a user names."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from pathlib import Path

from fastbev.data import bags
from fastbev.data.folder import HEADER
from fastbev.data.frame import Dataset, ImageFiles
from fastbev.data.images import READ_SUFFIXES, image_bytes, read_image
from fastbev.data.layouts import images_root, open_dataset
from fastbev.data.stream import Capture, Progress, Stream
from fastbev.errors import Error
from fastbev.geometry import inverse

_FIRST_STEP_NS = 500_000_000

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".ts", ".mts", ".m2ts", ".mpg")
# These hold no stamps, or could be cut short unnoticed.
UNREAD_SUFFIXES = (".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".flv", ".wmv")

_WITH_START = re.compile(r"(.+)@(\d{1,10}(?:\.\d*)?|\.\d+)")


def candidates(
    names: Sequence[str],
    wanted: Sequence[str],
    listed: Iterable[Path],
    found: Iterable[Path],
    ignored: Iterable[Path],
) -> dict[str, list[Path]]:
    """What is named after each wanted camera. A `listed` file must be named after some camera."""
    taken = set(map(os.path.realpath, ignored))
    fitting: dict[str, list[Path]] = {name: [] for name in wanted}
    for path, required in (*((p, True) for p in listed), *((p, False) for p in found)):
        if (real := os.path.realpath(path)) in taken:
            continue
        taken.add(real)
        fits = cameras_in(path.name if os.path.isdir(path) else path.stem, names)
        if required and not (fits := fits or cameras_in(path.parent.name, names)):
            raise Error(f"{path} names none of the cameras ({', '.join(names)}): give NAME={path}")
        for name in fitting.keys() & fits:
            if len(fits) > 1:
                raise Error(f"{path} names cameras {' and '.join(fits)}: give each as NAME=PATH")
            fitting[name].append(path)
    return fitting


def only(name: str, paths: Sequence[Path], kind: str = "images") -> Path:
    if len(paths) > 1:
        raise Error(
            f"{len(paths)} {kind} fit camera {name!r}, such as {paths[0]} and {paths[1]}: "
            f"choose one with {name}=PATH"
        )
    return paths[0]


def sort_arguments(
    names: Sequence[str], arguments: Sequence[str]
) -> tuple[dict[str, Path], list[Path]]:
    """What is given by camera name, and the other files and folders."""
    named: dict[str, Path] = {}
    given: list[Path] = []
    for argument in arguments:
        name, equals, rest = argument.partition("=")
        if os.path.exists(argument):
            given.append(Path(argument))
        elif not equals:
            raise Error(f"{argument}: no such file or folder")
        elif name not in names:
            raise Error(f"{argument}: no such file, nor a camera {name!r} among {', '.join(names)}")
        elif name in named:
            raise Error(f"camera {name!r} is given twice")
        else:
            named[name] = Path(os.path.expanduser(rest))  # a shell may leave this ~ alone
    return named, given


def entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in READ_SUFFIXES and not path.name.startswith(".") and path.is_file()


def cameras_in(text: str, names: Sequence[str]) -> list[str]:
    """The names that occur in the text as whole words, other than inside a longer name."""
    if text in names:
        return [text]
    words = _words(text)
    places = [
        (name, set(range(start, start + len(wanted))))
        for name, wanted in zip(names, map(_words, names), strict=True)
        for start in range(len(words))
        if wanted and words[start : start + len(wanted)] == wanted
    ]
    longest = (name for name, place in places if not any(place < other for _, other in places))
    return list(dict.fromkeys(longest))


def _words(text: str) -> list[str]:
    """Runs of letters and runs of digits, whatever their case or the encoding of their accents."""
    return re.findall(r"[^\W\d_]+|\d+", unicodedata.normalize("NFC", text).casefold())


def is_dataset(path: Path, cameras: Sequence[str] = ()) -> bool:
    """Beside files or folders that are named after the `cameras`, a pickle may be anything."""
    if not path.is_dir():
        return path.name == HEADER or path.suffix.lower() in (".pkl", ".pickle")
    if any(any(path.glob(mark)) for mark in (HEADER, "sample.json", "*/sample.json")):
        return True
    if not any(path.glob("*.[pP][kK][lL]")):
        return False
    others = (entry for entry in entries(path) if entry.suffix.lower() != ".pkl")
    if any(cameras_in(entry.name, cameras) for entry in others):
        try:
            open_dataset(path)
        except Error:
            return False
    return True


def dataset_streams(path: Path) -> dict[str, Stream]:
    """A data set's frames as streams, with its drives one after another."""
    dataset = open_dataset(path)
    return {
        name: Stream(name, len(dataset), partial(_dataset_shots, dataset, name))
        for name in dataset[0].rig.names
    }


def _dataset_shots(dataset: Dataset, camera: str) -> Iterator[Capture]:
    before, now, step = None, 0, _FIRST_STEP_NS
    for index in range(len(dataset)):
        frame = dataset[index]
        if before is not None and before.drive == frame.drive:
            step = frame.stamp_ns - before.stamp_ns
        now, before = frame.stamp_ns if before is None else now + step, frame
        if isinstance(frame.images, ImageFiles) and camera in frame.images:
            path, fired = frame.images.paths[camera], frame.rig[camera]
            mount, motion = (frame.ego_from_mounts or {}).get(camera), None
            if mount is not None and fired.ego_from_camera is not None:
                motion = fired.ego_from_camera @ inverse(mount)
            if bits := frame.images.bits:
                yield Capture(now, str(path), partial(read_image, path, fired, bits), None, motion)
            else:
                yield Capture(now, str(path), partial(image_bytes, path, fired), path, motion)


@dataclass
class Sources:
    """Each camera has just one source."""

    stills: dict[str, Path] = field(default_factory=dict)
    sequences: dict[str, list[Path]] = field(default_factory=dict)
    videos: dict[str, Path] = field(default_factory=dict)
    starts_ns: dict[str, int] = field(default_factory=dict)  # of videos given as FILE@SECONDS
    topics: dict[str, Stream] = field(default_factory=dict)
    bag: Path | None = None  # this or the data set holds the topics
    dataset: Path | None = None

    def add(self, name: str, path: Path) -> None:
        if not os.path.isdir(path):
            (self.videos if _is_video(path) else self.stills)[name] = path
        elif images := _images_folder(path):
            self.sequences[name] = list(filter(is_image, entries(images)))
        else:
            raise Error(f"{path} holds no images ({', '.join(READ_SUFFIXES)})")

    @property
    def paths(self) -> tuple[Path, ...]:
        if archive := self.bag or (self.dataset and images_root(self.dataset)):
            return (archive,)
        frames = (path for paths in self.sequences.values() for path in paths)
        return (*self.stills.values(), *frames, *self.videos.values())


def find_sources(
    names: Sequence[str],
    arguments: Sequence[str],
    ignored: Collection[Path],
    still: bool,
    progress: Progress | None = None,
) -> Sources:
    """Where a folder holds both stills and a recording, `still` chooses the stills."""
    arguments, starts = _without_starts(arguments)
    named, given = sort_arguments(names, arguments)
    archives = [path for path in given if _is_archive(path, names, still)]
    if archives and len(given) > 1:
        other = next(path for path in given if path is not archives[0])
        raise Error(f"{archives[0]} holds a whole recording: give it without {other}")
    if archives:
        return _in_archive(archives[0], names, named, progress)
    sources = Sources()
    for name, path in named.items():
        sources.add(name, path)
    if wanted := [name for name in names if name not in named]:
        _find_files(sources, names, wanted, given, [*ignored, *named.values()], still)
    for name, path in sources.videos.items():
        for argument, start in starts.items():
            if path == Path(argument.removeprefix(f"{name}=")):
                sources.starts_ns[name] = start
    for path in sources.stills.values():
        if path.suffix.lower() in UNREAD_SUFFIXES:
            raise Error(f"{path} is a kind of video that is not read: repack it as .mp4 or .mkv")
    skipped = set(map(os.path.abspath, ignored))
    for name, paths in sources.sequences.items():
        sources.sequences[name] = [p for p in paths if os.path.abspath(p) not in skipped] or paths
    if sources.stills and (moving := [*sources.sequences, *sources.videos]):
        name, path = next(iter(sources.stills.items()))
        if not os.path.lexists(path):
            raise Error(f"{path}: no such file or folder")
        raise Error(f"camera {name!r} has the one image {path}, but {moving[0]!r} has a recording")
    return sources


def _without_starts(arguments: Sequence[str]) -> tuple[list[str], dict[str, int]]:
    plain, starts = [], {}
    for argument in arguments:
        found = _WITH_START.fullmatch(argument)
        if found and _is_video(Path(found[1])) and not os.path.exists(argument):
            starts[argument := found[1]] = int(Decimal(found[2]) * 10**9)
        plain.append(argument)
    return plain, starts


def _find_files(
    sources: Sources,
    names: Sequence[str],
    wanted: Sequence[str],
    given: Sequence[Path],
    ignored: Collection[Path],
    still: bool,
) -> None:
    folders = [path for path in given if os.path.isdir(path)]
    listed = [path for path in given if path not in folders]
    inside = [path for folder in folders for path in entries(folder)]
    stills = [path for path in listed if not _is_video(path)]
    pictures = candidates(names, wanted, stills, filter(is_image, inside), ignored)
    one_each = all(len(paths) == 1 for paths in pictures.values())
    films: dict[str, list[Path]] = {name: [] for name in wanted}
    if not (one_each and still) or any(map(_is_video, listed)):
        found = [path for path in inside if _is_video(path) or _images_folder(path)]
        found += [path for path in folders if _is_one_camera_s(path, names)]
        films = candidates(names, wanted, [*filter(_is_video, listed)], found, ignored)
    moving = sources.sequences or sources.videos or any(films.values())
    # Beside stills, a second image of one camera is a retake, and not a sequence.
    if not moving and min(map(len, pictures.values())) < 2:
        _require_any(pictures, "image", given, inside)
        sources.stills |= {name: only(name, pictures[name]) for name in wanted}
        return
    _require_any({n: films[n] or pictures[n] for n in wanted}, "video or images", given, inside)
    for name in wanted:
        if films[name]:
            sources.add(name, only(name, films[name], "recordings"))
        elif len(pictures[name]) > 1:
            sources.sequences[name] = pictures[name]
        else:
            sources.stills[name] = pictures[name][0]


def _require_any(
    found: Mapping[str, Sequence[Path]], kind: str, given: Sequence[Path], inside: Sequence[Path]
) -> None:
    for name, paths in found.items():
        if not paths:
            seen = _listing(path.name for path in inside or given)
            raise Error(
                f"no {kind} for camera {name!r} among {seen}: put that in a file's or folder's "
                f"name, or add {name}=PATH"
            )


def _in_archive(
    path: Path, names: Sequence[str], named: Mapping[str, Path], progress: Progress | None
) -> Sources:
    sources = Sources(bag=path) if bags.is_bag(path) else Sources(dataset=path)
    streams = bags.image_streams(path, progress) if sources.bag else dataset_streams(path)
    offer = f"{path} has images in {_listing(streams, 24)}"
    by_name = {topic.strip("/"): stream for topic, stream in streams.items()}
    for name, topic in named.items():
        if (stream := by_name.pop(str(topic).strip("/"), None)) is None:
            twice = any(str(topic).strip("/") == each.strip("/") for each in streams)
            raise Error(f"{name}={topic} {'is given twice' if twice else 'is not there'}: {offer}")
        sources.topics[name] = stream
    for name in (name for name in names if name not in named):
        fits = [s for topic, s in by_name.items() if cameras_in(topic, names) == [name]]
        fits = list(streams.values()) if len(names) == 1 and not fits else fits
        fits = [streams[topic] for topic in bags.preferred([stream.name for stream in fits])]
        if len(fits) > 1:
            choices = _listing(stream.name for stream in fits)
            raise Error(f"{choices} all fit camera {name!r}: choose one with {name}=TOPIC")
        if not fits:
            raise Error(f"nothing is named after camera {name!r}, so add {name}=TOPIC: {offer}")
        sources.topics[name] = fits[0]
    return sources


def _is_archive(path: Path, names: Sequence[str], still: bool) -> bool:
    if not (bags.is_bag(path) or is_dataset(path, names)):
        return False
    images = filter(is_image, entries(path)) if still and path.is_dir() else ()
    return not any(cameras_in(image.stem, names) for image in images)


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _images_folder(folder: Path) -> Path | None:
    """KITTI and EuRoC keep a camera's images one level down."""
    for each in (folder, folder / "data"):
        if os.path.isdir(each) and os.access(each, os.R_OK):
            with os.scandir(each) as entries:
                if any(is_image(Path(entry)) for entry in entries):
                    return each
    return None


def _is_one_camera_s(folder: Path, names: Sequence[str]) -> bool:
    """Whether only the folder's name can say whose images it holds."""
    if not cameras_in(folder.name, names) or not _images_folder(folder):
        return False
    return not any(cameras_in(path.stem, names) for path in entries(folder))


def _listing(items: Iterable[str], most: int = 12) -> str:
    names = list(items)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(names[:most]) or "nothing") + more
