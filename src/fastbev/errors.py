"""What stops work: the one exception that fastbev raises for bad input, and signals."""

import time
from collections.abc import Callable


class Error(ValueError):
    """Bad input. The message is one line that names the cause."""


def signal_handler(action: Callable[[int], object]) -> Callable[[int, object], None]:
    """Signals within a second count as one, since `timeout` and some wrappers send each twice."""
    quiet_until = 0.0

    def handle(number: int, _: object) -> None:
        nonlocal quiet_until
        if (now := time.monotonic()) >= quiet_until:
            quiet_until = now + 1
            action(number)

    return handle
