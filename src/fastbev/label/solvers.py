"""The processes that solve drives while the networks run. They need no PyTorch."""

import os
import threading
import time

import loky

_MOST_WORKERS = 3


def solvers(processes: int) -> tuple[loky.ProcessPoolExecutor, int]:
    """A pool for one of this machine's `processes`, and its size."""
    size = min(max(loky.cpu_count() // (4 * processes), 1), _MOST_WORKERS)
    return loky.ProcessPoolExecutor(size, initializer=end_with, initargs=(os.getpid(),)), size


def end_with(parent: int) -> None:
    """Ends this process once its parent is killed, or it would write into the next run's files."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
