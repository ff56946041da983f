"""One-to-one assignment on the device, by an auction of a fixed length."""

import torch
from torch import Tensor

ROUNDS = 48
STEP = 0.05  # the least bid; a finished auction costs at most this much too much for each row


# An operator, so that torch.compile does not unroll the rounds.
@torch.library.custom_op("fastbev::assign", mutates_args=())
def assign(costs: Tensor, wanted: Tensor) -> Tensor:
    """A column (B, K) for each `wanted` row of costs (B, K, Q), with no column used twice.

    Other rows get -1, as does one that is still outbid after the last round.
    """
    batch, rows, columns = costs.shape
    row = torch.arange(rows, device=costs.device).expand(batch, -1)
    values, prices = -costs.float().nan_to_num(1e4, 1e4, -1e4), costs.new_zeros(batch, columns)
    prices = prices.float()
    owners, chosen = torch.full_like(prices, -1, dtype=torch.long), torch.zeros_like(row)
    for _ in range(ROUNDS):
        bidding = wanted & (owners.gather(1, chosen) != row)
        worth = values - prices[:, None]
        best, column = worth.max(-1)
        second = worth.scatter_(2, column[..., None], -2e4).amax(-1)
        bids = torch.where(bidding, best - second + STEP, 0)
        rise = torch.zeros_like(prices).scatter_reduce_(1, column, bids, "amax")
        winners = torch.where(bidding & (bids == rise.gather(1, column)), row, -1)
        new_owners = torch.full_like(owners, -1).scatter_reduce_(1, column, winners, "amax")
        owners, prices = torch.where(new_owners >= 0, new_owners, owners), prices + rise
        chosen = torch.where(bidding, column, chosen)
    return torch.where(owners.gather(1, chosen) == row, chosen, -1)


@assign.register_fake
def _(costs: Tensor, wanted: Tensor) -> Tensor:
    return costs.new_empty(costs.shape[:2], dtype=torch.long)
