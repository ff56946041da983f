"""Pictures for people to look at. Colours are RGB."""

from fastbev.draw.framing import fit_grid
from fastbev.draw.marks import mark_unseen
from fastbev.draw.road import photograph_road
from fastbev.draw.sheet import contact_sheet

__all__ = ["contact_sheet", "fit_grid", "mark_unseen", "photograph_road"]
