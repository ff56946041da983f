"""The lens models, a family to a file. geometry.lenses lists them."""
