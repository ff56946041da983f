"""Scoring a result against the float64 twin."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

MIN_PSNR_DB = 45.0
MAX_ERROR = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 4e-3}
# Where positions are worked out on each call, in float32.
MAX_LIVE_ERROR = MAX_ERROR | {torch.float32: 1e-4}


@dataclass(frozen=True)
class Score:
    error: float  # relative L2 norm
    psnr_db: float


@dataclass(frozen=True)
class Tolerance:
    error: float = math.inf
    psnr_db: float = -math.inf

    def admits(self, score: Score) -> bool:
        return score.error <= self.error and score.psnr_db > self.psnr_db


@dataclass(frozen=True)
class Reference:
    values: torch.Tensor  # float64
    ambiguous: torch.Tensor | None = None  # broadcasts to values; left out of the score

    def score(self, result: torch.Tensor) -> Score:
        if result.shape != self.values.shape:
            return Score(math.nan, math.nan)
        difference = result.to(self.values.device) - self.values
        if self.ambiguous is not None:
            # A product, so that a NaN counts wherever it is.
            difference *= ~self.ambiguous
        distance = torch.linalg.vector_norm(difference)
        peak = torch.linalg.vector_norm(self.values, math.inf)
        return Score(
            error=float(distance / torch.linalg.vector_norm(self.values)),
            psnr_db=float(20 * torch.log10(peak * math.sqrt(difference.numel()) / distance)),
        )


@dataclass(frozen=True)
class References:
    """For several results, such as gradients. The worst counts: a large one hides no small one."""

    parts: Sequence[Reference]

    def score(self, results: Sequence[torch.Tensor]) -> Score:
        scores = [part.score(result) for part, result in zip(self.parts, results, strict=True)]
        return max(scores, key=lambda score: math.inf if math.isnan(score.error) else score.error)
