"""Times fastbev against the memory floor and the best library calls. Needs PyTorch."""

from importlib.util import find_spec

from fastbev.errors import Error

if find_spec("torch") is None:
    raise Error("the benchmark needs PyTorch: pip install 'fastbev[train]'")
