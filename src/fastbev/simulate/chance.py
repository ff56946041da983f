"""Random numbers as a hash of the seed and a counter: no state, the same on every device."""

import torch
from torch import Tensor

_LOW = 0xFFFFFFFF

# Each use of a seed has its own stream.
STREETS, LANES, CAST, PAINT, WEATHER, SENSOR, TEXTURE, BODY, CAR_PARKS, BAYS = range(1, 11)


def mix(value: Tensor) -> Tensor:
    """Scrambles the low 32 bits of an int64. No product reaches the sign bit."""
    value = value & _LOW
    value = ((value ^ (value >> 16)) * 0x21F0AAAD) & _LOW
    value = ((value ^ (value >> 15)) * 0x735A2D97) & _LOW
    return value ^ (value >> 15)


def key(seeds: Tensor, stream: int) -> Tensor:
    return mix(mix(seeds) + (seeds >> 32) * 977 + stream * 7919)


def uniform(keys: Tensor, counters: Tensor) -> Tensor:
    """A float32 in [0, 1) for each pair of key and counter."""
    return (mix(mix(keys + counters) ^ keys) >> 8).float() / 2**24


def draw(seeds: Tensor, stream: int, values: int, rows: int) -> tuple[Tensor, ...]:
    """`values` independent uniform tensors (B, rows) for seeds (B,)."""
    counters = torch.arange(values * rows, device=seeds.device).view(values, 1, rows)
    return uniform(key(seeds, stream)[:, None], counters).unbind()


def between(chance: Tensor, low: float | Tensor, high: float | Tensor) -> Tensor:
    return low + chance * (high - low)


def sign(positive: Tensor) -> Tensor:
    return positive.float() * 2 - 1
