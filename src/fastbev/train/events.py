"""Figures for TensorBoard. Its own writer has a thread, where a full disk ends in a traceback."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

from fastbev.errors import Error


class Events:
    """Appends to a new file in `folder`. With no folder it writes nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._path = folder and folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"

    def add(self, figures: Mapping[str, float], step: int) -> None:
        if self._path is None:
            return
        values = [Summary.Value(tag=name, simple_value=value) for name, value in figures.items()]
        events = [Event(wall_time=time.time(), step=step, summary=Summary(value=values))]
        try:
            with open(self._path, "ab") as file:
                if not file.tell():
                    events.insert(0, Event(wall_time=time.time(), file_version="brain.Event:2"))
                for event in events:
                    RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            raise Error(f"cannot write {self._path}: {error.strerror}") from None
