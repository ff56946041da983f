"""The processes that read batches. They outlast a signal to the job, and never hang it."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset, get_worker_info

from fastbev.errors import Error
from fastbev.train.replay import Tensors

_SMALL_SHM = (
    "/dev/shm has no room for the workers' batches: enlarge it (docker run --shm-size=8g), "
    "or lower machine.workers (0 needs none)"
)
_KILLED = (
    "a worker was killed, as happens when memory or /dev/shm runs out: lower machine.workers or "
    "machine.cache_megabytes, and run it again to resume"
)


@contextlib.contextmanager
def from_workers(
    batches: Dataset[Tensors | Error], steps: range, count: int
) -> Iterator[Iterator[Tensors | Error]]:
    """Forked workers share a cache, and take a data set that cannot be pickled."""
    forked: Any = {"multiprocessing_context": "fork", "worker_init_fn": _ignore_stops}
    try:
        draws: Any = iter(DataLoader(batches, None, sampler=steps, num_workers=count, **forked))
    except OSError as error:  # even the queues' semaphores live in /dev/shm
        raise Error(f"cannot start the workers ({error.strerror}). If {_SMALL_SHM}") from None
    try:
        yield draws
    except (ConnectionError, EOFError, FileNotFoundError) as error:
        if "in DataLoader worker" in str(error):  # the data set's own
            raise
        raise Error(_KILLED) from None  # with batches of its own still in the queue
    finally:
        draws._shutdown_workers()


def shared(draw: Tensors) -> Tensors | Error:
    """In a worker, moves a draw to shared memory. A failure in the queue's thread would hang."""
    try:
        for tensor in draw.values() if get_worker_info() else ():
            tensor.share_memory_()  # type: ignore[no-untyped-call]
    except RuntimeError:
        return Error(_SMALL_SHM)
    return draw


@contextlib.contextmanager
def naming_killed_workers() -> Iterator[None]:
    """PyTorch raises for them from a signal handler, and so anywhere in a step."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker"):
            raise
        raise Error(_KILLED) from None


def _ignore_stops(worker: int) -> None:
    """A scheduler signals every process of a job. The trainer saves, and then ends its workers."""

    def obey_the_trainer() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != trainer:
            pass
        os._exit(0)

    trainer = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    threading.Thread(target=obey_the_trainer, daemon=True).start()
