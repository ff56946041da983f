"""Overlapping the stages of a stream."""

import contextlib
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

DEPTH = 2  # items made before they are asked for


def ahead(items: Iterable[T]) -> Generator[T, None, None]:
    """The same items and the same failure, made in a thread of their own."""
    boxed = ((item,) for item in items)
    with ThreadPoolExecutor(1) as thread:
        pending = deque(thread.submit(next, boxed, None) for _ in range(DEPTH))
        try:
            while box := pending.popleft().result():
                pending.append(thread.submit(next, boxed, None))
                yield box[0]
        finally:
            for future in pending:
                future.cancel()
            # What was opened in that thread is closed there, unless Python is already exiting.
            with contextlib.suppress(RuntimeError):
                thread.submit(getattr(items, "close", boxed.close))
