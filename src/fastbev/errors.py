"""The one exception that fastbev raises for bad input."""


class Error(ValueError):
    """Bad input. The message is one line that names the cause."""
