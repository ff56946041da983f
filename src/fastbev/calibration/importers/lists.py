"""A plain list of cameras in JSON, YAML or CSV, or a rig file of our own."""

import contextlib
import itertools
import re
from functools import partial
from pathlib import Path

import numpy as np

from fastbev.calibration import spreadsheets
from fastbev.calibration.importers import calibrators, documents, drafts, list_entries
from fastbev.calibration.importers.documents import Item
from fastbev.calibration.importers.drafts import (
    EGO,
    Answers,
    Contents,
    Draft,
    attempted,
    fixed,
    known,
    listed,
)
from fastbev.calibration.importers.list_entries import PIXELS, POSE_KEYS, Entry, Poses, key_of
from fastbev.errors import Error
from fastbev.geometry import Lens, checks, rig_file
from fastbev.geometry.lenses import LENSES, lens_from_entry

MAX_ENTRIES = 256

_LISTS = "cameras", "cams", "sensors"
_TEXTS = "", "name", "id", "model", "distortion_model", "parent", "type", "units"  # no numbers
_MODELS = {
    "pinhole": "pinhole|plumbbob|radtan|opencv|rationalpolynomial|brownconrady|perspective|none",
    "fisheye": "(opencv)?fisheye|equi(distant)?|kannalabrandt|kb4",
    "unified": "unified|omni|mei",
    "double_sphere": "doublesphere|ds",
    "polynomial": "polynomial",
}


def is_rig_file(document: Item) -> bool:
    return "format" in document and "cameras" in document


def read_rig_file(path: Path) -> Contents:
    cameras, footprint, masks = rig_file.read(path)
    drafts = [
        Draft(
            camera.name,
            path,
            known(camera.lens),
            (camera.width, camera.height),
            None if camera.ego_from_camera is None else fixed(EGO, camera.ego_from_camera),
            whole=camera,
        )
        for camera in cameras
    ]
    return Contents(drafts, footprint=footprint, companions=masks)


def is_list(document: Item) -> bool:
    if is_rig_file(document):
        return False
    found = [Entry.keys_of(node) for _, node in itertools.islice(_entries(document), MAX_ENTRIES)]
    if calibrators.is_kalibr(document):
        return any("fx" in keys for keys in found)
    return any(map(_is_camera, found))


def table_in(text: str, path: Path) -> Item | None:
    """A CSV file as the list that JSON would hold."""
    if path.suffix.lower() in (".yaml", ".yml", ".json") or text.lstrip()[:1] in "[{<%":
        return None
    start = text[: documents.MAX_DOCUMENT_CHARACTERS]
    header = None
    with contextlib.suppress(Error):  # as any other format may raise
        header = spreadsheets.find_header(start, _is_header)
    if header is None:
        return None
    documents.require_short(text)
    rows: list[object] = []
    titles = header.titles
    for line, cells in spreadsheets.rows_below(text, header):
        pairs = list(itertools.zip_longest(titles, cells, fillvalue=""))
        if not rows and not re.search(r"\d", "".join(cells)):  # a row of units
            units = (cell.strip("-[]()") for _, cell in pairs)
            titles = [f"{t} ({u})" if t and u else t for t, u in zip(titles, units, strict=True)]
            continue
        if cells[0].lower() in ("total", "sum", "average"):
            continue
        with checks.about(f"line {line}"):
            row = [(title, _cell(title, cell)) for title, cell in pairs if title]
            if any(key_of(title)[0] in (*PIXELS, "K", *POSE_KEYS) and cell for title, cell in row):
                rows.append(documents.unique(row))
    if not rows:
        raise Error(f"there are no cameras below the header in line {header.line}")
    return Item(rows)


def read_list(document: Item, path: Path, answers: Answers) -> Contents:
    named = [each for each in _entries(document) if _is_camera(Entry.keys_of(each[1]))]
    if len(named) > MAX_ENTRIES:
        raise Error(f"it lists more than {MAX_ENTRIES} cameras")
    placing, shared = Poses(path, answers), _shared(document)

    def draft(name: str, node: Item) -> Draft:
        with checks.about(name):
            entry = Entry(node, shared)
            made = Draft(name, path, size=entry.size(), lone=len(named) == 1)
            if entry.values.keys() & {*PIXELS, "K"}:
                made.lens = partial(_lens, entry, answers)
            if entry.values.keys() & POSE_KEYS:
                made.mount = placing.add(entry)
        if unread := entry.unread + entry.unread_shared:
            answers.note(f"{path}: not read: {listed(unread)}")
        return made

    nodes = [(_name(key, node, number), node) for number, (key, node) in enumerate(named)]
    return Contents([attempted(name, path, partial(draft, name, node)) for name, node in nodes])


def _entries(document: Item) -> list[tuple[str, Item]]:
    """A list or a mapping by name, at the top or under one key; or else one camera."""
    inner = document.get(*_LISTS) or document
    if inner.items():
        return [("", item) for item in inner.items()]
    if _is_camera({key_of(key)[0] for key, _ in inner.entries()}):
        return [("", inner)]
    return list(inner.entries())


def _shared(document: Item) -> Item:
    """What stands beside the cameras."""
    others = {key: node.value for key, node in document.entries() if key.lower() not in _LISTS}
    if not document.get(*_LISTS):
        cameras = {key for key, node in _entries(document) if _is_camera(Entry.keys_of(node))}
        others = {} if "" in cameras else {k: v for k, v in others.items() if k not in cameras}
    return Item(others)


def _name(key: str, node: Item, number: int) -> str:
    given = {key_of(title)[0]: node.text(title) for title, _ in node.entries()}
    return key or given.get("name") or given.get("id") or f"camera{number}"


def _is_camera(keys: set[str]) -> bool:
    placed = keys & {"x", "position", "T"} and keys & {*list_entries.ROTATIONS, "yaw", "qw", "r11"}
    return bool(placed or keys & {"fx", "K", "extrinsics", "pose"})


def _is_header(cells: list[str]) -> bool:
    keys = {key_of(cell)[0] for cell in cells if ":" not in cell and "=" not in cell} - {""}
    return len(keys) > 2 and _is_camera(keys)


def _cell(title: str, cell: str) -> object:
    key = key_of(title)[0]
    if not cell or key in _TEXTS:
        return cell or None
    if key == "size":
        return cell
    if cell[0] == "[" or (cell[0] == "(" and ", " in cell):  # a list, as Python prints one
        return re.sub(r"[][(),]", " ", cell)
    pixels = key in (*PIXELS, "width", "height")
    if key in ("width", "height") and re.fullmatch(r"\d\.\d{3}", cell):
        raise Error(f"{title} is {cell}, where the point may mark thousands: drop it")
    words = [cell] if pixels else cell.removesuffix("°").split()
    return [repr(spreadsheets.number(title, word, pixels)) for word in words]


def _lens(entry: Entry, answers: Answers, name: str) -> Lens:
    with checks.about(name):
        for key in PIXELS:
            entry.unit(key, "px")
        focal = entry.pick(PIXELS) if entry.first(*PIXELS) else entry.numbers("K", 4, 9)
        if len(focal) == 9:
            focal = np.array(drafts.focal_and_centre(focal.reshape(3, 3)))
        model, size = _model(entry, answers, name), entry.size()
        if focal[2:].min() < 2 or (size and (focal[2:] >= size).any()):
            raise Error(
                f"its centre is at ({focal[2]:g}, {focal[3]:g}), expected pixels from the top left "
                "corner, inside the image"
            )
        if model != "polynomial" and focal[:2].min() < 0.05 * focal[2]:
            raise Error(
                f"its focal length is {focal[:2].min():g}, expected pixels, not millimetres"
            )
        if stray := [key for key in entry.unread if re.search(r"(?i)dist|coef|skew|^s\d", key)]:
            raise Error(f"{stray[0]} is not read: name it distortion, or k1, k2, p1, p2 and so on")
        names = LENSES[model].coefficients
        for key in list_entries.COEFFICIENTS:
            if key in entry.values and key not in names and entry.numbers(key, 1).any():
                raise Error(f"a {model} lens has no {key}")
        terms = [entry.numbers(key, 1)[0] if key in entry.values else 0.0 for key in names]
        if "distortion" in entry.values:
            whole = list(entry.numbers("distortion"))
            for key, alone, term in zip(names, terms, whole + [0] * len(names), strict=False):
                if key in entry.values and alone != term:
                    raise Error(f"{key} and {entry.values['distortion'].place} differ: keep one")
            terms = whole
        lens = dict(zip(PIXELS, focal, strict=True))
        lens |= {key: entry.numbers(key, 1)[0] for key in ("xi", "alpha") if key in entry.values}
        terms = list(np.trim_zeros(np.array(terms), "b"))
        return lens_from_entry({"model": model, "distortion": terms, **lens})


def _model(entry: Entry, answers: Answers, name: str) -> str:
    stated = []
    for node in filter(None, map(entry.values.get, ("model", "distortion_model"))):
        if (model := list_entries.among(_MODELS, list_entries.squashed(str(node.value)))) is None:
            raise Error(f"{node.place} is {checks.shown(node.value)}, expected {', '.join(LENSES)}")
        stated.append(model)
    if kind := entry.values.get("type"):
        model = list_entries.among(_MODELS, list_entries.squashed(str(kind.value)))
        if model is None:
            answers.note(f"not read: {kind.place}, since {checks.shown(kind.value)} is no lens")
        elif model != "pinhole":  # which may still have a fisheye's distortion
            stated.append(model)
    if stated:  # as in Kalibr, a pinhole may have a fisheye's distortion
        return max(stated, key=lambda model: model != "pinhole")
    if "distortion" in entry.values:
        doubtful = len(terms := entry.numbers("distortion")) == 4 and bool(terms.any())
    else:
        doubtful = "k4" in entry.values and not entry.first("p1", "p2")
    return answers.lens_model(name) if doubtful else "pinhole"
