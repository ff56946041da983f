"""Scoring a checkpoint, a bundle or a set of labels. A bundle on stored frames needs no PyTorch."""
