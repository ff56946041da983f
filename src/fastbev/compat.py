"""Drop-ins for other projects' view transforms, quirks included. Needs PyTorch."""

from fastbev.ops.compat import *  # noqa: F403
from fastbev.ops.compat import __all__ as __all__
