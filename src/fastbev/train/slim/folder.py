"""The folder of a run in steps, such as slimming. A step is done once its record is there."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from fastbev import files
from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.train.loop import LOCK, STATE, alone_in, differences
from fastbev.train.slim.settings import SlimSettings

FORMAT = 1
FLOAT_MODEL, INT8_MODEL = "float.safetensors", "int8.safetensors"
FLOAT_BUNDLE, INT8_BUNDLE, BUNDLE = "float.bev", "int8.bev", "model.bev"
REUSE = "steps/reuse.safetensors"
_MAX_RECORD_BYTES = 16 << 20
_UNFINISHED = ".*.tmp"  # what `files` leaves when it is killed

Record = dict[str, Any]


class RunFolder:
    command, activity = "slim", "slimming"
    # The settings that may change when a run resumes, and those that may until a step uses them.
    always_free: tuple[str, ...] = "machine", "max_loss", "max_objects", "reuse_frames"
    free_before: tuple[tuple[str, tuple[str, ...]], ...] = (
        ("replace", ("replace", "width", "cells")),
        ("distil", ("distil",)),
        ("qat", ("qat",)),
    )
    defaults: Mapping[str, Any] = SlimSettings().as_dict()  # for those newer than a folder

    def __init__(self, path: files.PathLike) -> None:
        self.path = Path(path)
        self.steps = self.path / "steps"
        self._header = self.path / f"{self.command}.json"

    @contextlib.contextmanager
    def claimed(self, run: Mapping[str, Any]) -> Iterator[None]:
        """For this process alone, if the folder is empty or holds the same `run`."""
        header = self._header
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            ours = {self.path / LOCK, *self.path.glob(_UNFINISHED)}
            others = sorted(set(self.path.iterdir()) - ours)
        except OSError as error:
            raise Error(f"cannot make the folder {self.path}: {error.strerror}") from None
        if others and header not in others:
            raise Error(
                f"{self.path} holds {others[0].name}, but no {self.activity} run: change -o"
            )
        if others:
            self._require_same(run)  # before the lock's file could be left in a stranger's folder
        with alone_in(self.path):
            if header.exists():
                self._require_same(run)
            _write(header, {"run": run})
            self.steps.mkdir(exist_ok=True)
            yield

    def has(self, step: str) -> bool:
        return (self.steps / f"{step}.json").exists()

    def read(self, step: str) -> Record:
        return _read(self.steps / f"{step}.json", "record", self.command)

    def write(self, step: str, record: Mapping[str, Any]) -> None:
        _write(self.steps / f"{step}.json", {"record": record})

    def forget(self, step: str) -> None:
        (self.steps / f"{step}.json").unlink(missing_ok=True)

    def remove_training(self, step: str) -> None:
        shutil.rmtree(self.steps / step, ignore_errors=True)

    def _require_same(self, run: Mapping[str, Any]) -> None:
        free = set(self.always_free)
        for step, keys in self.free_before:
            if not (self.has(step) or (self.steps / step / STATE).exists()):
                free.update(keys)
        bound = json.loads(json.dumps({key: run[key] for key in run if key not in free}))
        saved = _read(self._header, "run", self.command)
        if difference := next(differences(saved, bound, self.defaults), None):
            raise Error(f"{self.path} is from another run ({difference}): change -o")


def _write(path: Path, content: Mapping[str, Any]) -> None:
    files.write_atomically(path, to_json({"format": FORMAT, **content}, inf_nan_mode="null"))


def _read(path: Path, key: str, command: str) -> Record:
    text = files.read_text(path, _MAX_RECORD_BYTES)
    try:
        content = json.loads(text)
        found, record = content["format"], dict(content[key])
    except (KeyError, TypeError, ValueError, RecursionError):
        raise Error(f"{path} is damaged, or not from `fastbev {command}`") from None
    if found != FORMAT:
        raise Error(f"{path} has the format {checks.shown(found)}, but this fastbev reads {FORMAT}")
    return record
