"""A model as a pipeline runs it: folded graphs between libfastbev's stages."""

from fastbev.nn.deploy.models import (
    PRECISIONS,
    deploy,
    float32_copy,
    precision_for,
    true_float32,
    weights_digest,
)
from fastbev.nn.deploy.parts import Deployment, Moment, Network, Reference, Spec

__all__ = [
    "PRECISIONS",
    "Deployment",
    "Moment",
    "Network",
    "Reference",
    "Spec",
    "deploy",
    "float32_copy",
    "precision_for",
    "true_float32",
    "weights_digest",
]
