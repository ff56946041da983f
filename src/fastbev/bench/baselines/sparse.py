"""The projection as a product with a ready sparse matrix. Batch 1, channels-last."""

from dataclasses import replace
from functools import cache, partial

import torch
from torch.nn import functional

from fastbev.bench.accuracy import MAX_ERROR, Tolerance
from fastbev.bench.projection import Projection
from fastbev.bench.workload import Call, Form

CUSPARSE = "cuSPARSE"
EMBEDDING_BAG = "embedding_bag"


def bags(
    rows: torch.Tensor, indices: torch.Tensor, starts: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Sum i takes the weighted rows that `indices[starts[i] : starts[i + 1]]` name."""
    return functional.embedding_bag(
        indices, rows, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


def csr_forms(projection: Projection, dtype: torch.dtype, device: torch.device) -> list[Form]:
    matrix = cache(partial(projection.matrix, dtype, device))

    def bind_in_place(features: torch.Tensor) -> Call:
        out = features.new_zeros(len(matrix()), projection.channels)
        pixels = projection.pixel_rows(features[0])
        # Unlike mm(out=), this does not clear the output first.
        return partial(torch.addmm, out, matrix(), pixels, beta=0, out=out)

    def bind_allocating(features: torch.Tensor) -> Call:
        return partial(torch.mm, matrix(), projection.pixel_rows(features[0]))

    method = CUSPARSE if device.type == "cuda" else "CSR product"
    return [
        Form(method, label, bind, projection.bev_from_rows, tolerance(dtype))
        for label, bind in [("addmm, in place", bind_in_place), ("mm", bind_allocating)]
    ]


def embedding_bag_forms(
    projection: Projection, dtype: torch.dtype, device: torch.device
) -> list[Form]:
    matrix = cache(partial(projection.matrix, dtype, device))

    def bind(features: torch.Tensor) -> Call:
        entries = matrix().col_indices(), matrix().crow_indices(), matrix().values()
        return partial(bags, projection.pixel_rows(features[0]), *entries)

    best = Form(EMBEDDING_BAG, "32-bit indices", bind, projection.bev_from_rows, tolerance(dtype))
    return [best, replace(best, method=f"{EMBEDDING_BAG}, glibc malloc", default_malloc=True)]


def tolerance(dtype: torch.dtype) -> Tolerance:
    # Its weights are rounded to the data's type as well.
    return Tolerance(error=2 * MAX_ERROR[dtype])
