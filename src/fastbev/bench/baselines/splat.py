"""Depth-weighted pooling in plain PyTorch. Each frame pays for gathering its depth weights."""

import math
from functools import cache

import torch
from torch import Tensor

from fastbev.bench.accuracy import Tolerance
from fastbev.bench.baselines import sparse
from fastbev.bench.gradients import backward_form
from fastbev.bench.results import PLAIN
from fastbev.bench.splatting import Splatting
from fastbev.bench.workload import Call, Form, csr, plain_call, waiting


def forward_forms(problem: Splatting, dtype: torch.dtype) -> list[Form]:
    @cache
    def matrix() -> Tensor:
        ranks = problem.ranks
        shape = math.prod(problem.grid.shape), len(problem.rig) * math.prod(problem.feature_shape)
        return csr(ranks.cells, ranks.pixels, torch.zeros_like(ranks.cells, dtype=dtype), shape)

    def bind_product(inputs: tuple[Tensor, Tensor]) -> Call:
        pixels, depth = problem.pixel_rows(inputs[0]), inputs[1].movedim(2, -1).flatten()
        out, weights = pixels.new_zeros(len(matrix()), problem.channels), matrix().values()

        def product() -> Tensor:
            torch.index_select(depth, 0, problem.ranks.points, out=weights)
            return torch.addmm(out, matrix(), pixels, beta=0, out=out)

        return product

    return [
        plain_call(PLAIN, sparse.EMBEDDING_BAG, problem.by_bags, tolerance(dtype)),
        Form(PLAIN, "CSR product", bind_product, problem.bev_from_rows, tolerance(dtype)),
    ]


def live_forms(problem: Splatting, dtype: torch.dtype) -> list[Form]:
    """With the geometry and the sort on every call, as in training."""
    geometry = [part.float() for part in problem.geometry]

    def splat(features: Tensor, depth: Tensor) -> Tensor:
        cells = problem.cells_of(problem.points(*geometry))
        return problem.by_bags(features, depth, problem.ranks_of(cells))

    return [waiting(plain_call(PLAIN, "sort, embedding_bag", splat, tolerance(dtype)))]


def backward_forms(problem: Splatting, dtype: torch.dtype) -> list[Form]:
    """The bags never form the depth-by-feature product, so theirs is the least scratch memory."""
    return [waiting(backward_form(PLAIN, sparse.EMBEDDING_BAG, problem.by_bags, tolerance(dtype)))]


def tolerance(dtype: torch.dtype) -> Tolerance:
    """Libraries may sum hundreds of terms in the data's type."""
    return Tolerance(1e-5 if dtype == torch.float32 else 2e-2)
