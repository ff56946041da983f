"""Networks and their checkpoints. Needs PyTorch."""

from importlib.util import find_spec

from fastbev.errors import Error

if find_spec("torch") is None:
    raise Error("models need PyTorch: pip install 'fastbev[train]'")
