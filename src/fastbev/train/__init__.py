"""Training and scoring. Needs the `train` extra. docs/training.md is the manual."""

from importlib.util import find_spec

from fastbev.errors import Error

if not all(map(find_spec, ("torch", "lightning"))):
    raise Error("training and scoring need PyTorch and Lightning: pip install 'fastbev[train]'")
