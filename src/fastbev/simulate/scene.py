"""What the renderer is shown, whether it was made from a seed or read from a log."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

DRIVE_SECONDS = 10.0
FIRST_SCORING_SEED = 2**31  # training draws its seeds from below this

Stage = TypeVar("Stage", bound=Callable[..., Any])


class Compiler(Protocol):
    def __call__(self, stage: Stage, /, light: bool = False) -> Stage:
        """A `light` stage has many steps, each on little data."""


class Surface(NamedTuple):
    """Signed distances in metres, negative inside."""

    road: Tensor
    crossing: Tensor
    white: Tensor
    yellow: Tensor


class Ground(Protocol):
    """The flat ground of several drives. Points (B, ...) are in the scene's coordinates."""

    def surface(self, x: Tensor, y: Tensor) -> Surface: ...

    def known(self, x: Tensor, y: Tensor) -> Tensor: ...

    def of(self, drives: Tensor) -> "Ground":
        """The ground of the drives with these indices."""


class Scene(NamedTuple):
    """B drives at T times. A row is the same thing throughout its drive."""

    ground: Ground
    ego: Tensor  # (B, T, 4): x, y, yaw, forward acceleration
    things: Tensor  # (B, T, rows, 8): x, y, length, width, height, yaw, vx, vy
    kinds: Tensor  # (B, T, rows), -1 for none
    origin: tuple[float, float] = (0.0, 0.0)  # of the scene's coordinates, in the world


def turned(x: Tensor, y: Tensor, yaw: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = yaw.cos(), yaw.sin()
    return cos * x - sin * y, sin * x + cos * y


def wrapped(angle: Tensor) -> Tensor:
    return angle - 2 * torch.pi * torch.round(angle / (2 * torch.pi))


def spread(values: Tensor, like: Tensor) -> Tensor:
    """Values (B,) shaped to broadcast against (B, ...)."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def overlapping(first: Tensor, second: Tensor) -> Tensor:
    """Which of the rectangles (..., n, 5) meet which of (..., m, 5): x, y, length, width, yaw."""
    x, y, length, width, yaw = first[..., :, None, :].unbind(-1)
    x2, y2, length2, width2, yaw2 = second[..., None, :, :].unbind(-1)
    cos, sin, cos2, sin2 = yaw.cos(), yaw.sin(), yaw2.cos(), yaw2.sin()
    along, across = (cos * cos2 + sin * sin2).abs(), (cos * sin2 - sin * cos2).abs()
    dx, dy = 2 * (x2 - x), 2 * (y2 - y)
    return (
        ((dx * cos + dy * sin).abs() < length + length2 * along + width2 * across)
        & ((dy * cos - dx * sin).abs() < width + length2 * across + width2 * along)
        & ((dx * cos2 + dy * sin2).abs() < length2 + length * along + width * across)
        & ((dy * cos2 - dx * sin2).abs() < width2 + length * across + width * along)
    )
