"""Plans and the operators that use them."""

from fastbev.ops.plan import Plan
from fastbev.ops.projection import project, project_backward

__all__ = ["Plan", "project", "project_backward"]
