"""Converting the checkpoints of BEVFormer's authors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fastbev.data import nuscenes
from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import checks
from fastbev.nn import torch_file
from fastbev.nn.bevformer.config import VARIANTS, Revision
from fastbev.nn.bevformer.model import BEVFormer
from fastbev.nn.weights import with_weights

_HEAD = r"pts_bbox_head\."
_TRANSFORMER = _HEAD + r"transformer\."
_ENCODER = _TRANSFORMER + r"(encoder\.layers\.\d+)\."
_DECODER = _TRANSFORMER + r"(decoder\.layers\.\d+)\."
_EITHER = _TRANSFORMER + r"((?:en|de)coder\.layers\.\d+)\."

# The start of an official key, and what replaces it. The first match counts.
_RENAMES = (
    (r"img_backbone\.(?=conv1|bn1|layer)", "backbone."),
    (r"img_neck\.lateral_convs\.(\d+)\.conv", r"neck.laterals.\1"),
    (r"img_neck\.fpn_convs\.(\d+)\.conv", r"neck.outputs.\1"),
    (r"img_neck\.", "neck."),
    (_HEAD + r"bev_embedding\.weight", "encoder.queries"),
    (_HEAD + r"positional_encoding\.row_embed\.weight", "encoder.row_embedding"),
    (_HEAD + r"positional_encoding\.col_embed\.weight", "encoder.column_embedding"),
    (_TRANSFORMER + "cams_embeds", "encoder.camera_embedding"),
    (_TRANSFORMER + "level_embeds", "encoder.level_embedding"),
    (_TRANSFORMER + r"can_bus_mlp\.norm", "encoder.can_bus_norm"),
    (_TRANSFORMER + "can_bus_mlp", "encoder.can_bus_mlp"),
    (_ENCODER + r"attentions\.0", r"\1.temporal"),
    (_ENCODER + r"attentions\.1(\.deformable_attention)?", r"\1.spatial"),
    (_DECODER + r"attentions\.0\.attn", r"\1.self_attention"),
    (_DECODER + r"attentions\.1", r"\1.cross_attention"),
    (_EITHER + r"ffns\.0\.layers\.0\.0", r"\1.feedforward.0"),
    (_EITHER + r"ffns\.0\.layers\.1", r"\1.feedforward.3"),
    (_EITHER, r"\1."),
    (_HEAD + r"query_embedding\.weight", "decoder.queries"),
    (_TRANSFORMER + "reference_points", "decoder.reference_points"),
    (_HEAD + "cls_branches", "decoder.classifiers"),
    (_HEAD + "reg_branches", "decoder.regressors"),
)


@dataclass(frozen=True)
class Imported:
    model: BEVFormer
    variant: str
    unused_keys: list[str]


def import_checkpoint(path: PathLike, revision: Revision = "rev2022") -> Imported:
    """The model in an official .pth. No code in the file is run."""
    weights, meta = torch_file.read(path)
    with checks.about(str(path)):
        return convert(weights, revision, meta.get("CLASSES"))


def convert(
    official: Mapping[str, Tensor], revision: Revision = "rev2022", classes: object = None
) -> Imported:
    """From an official state dictionary.

    Extra parts, such as another head, are listed as unused. An extra layer inside a part that is
    used is an error, because the result would differ without it.
    """
    names = {key: our_name(key) for key in official}
    weights = {name: official[key] for key, name in names.items() if name}
    variant = _variant(weights, next(iter(official), ""))
    config = VARIANTS[variant].replace(revision=revision, classes=_classes(weights, classes))
    # The original keeps four of these even when it has one level.
    if (levels := weights.get("encoder.level_embedding")) is not None and levels.ndim == 2:
        weights["encoder.level_embedding"] = levels[: config.levels]
    for name in [name for name in weights if name.endswith(".running_var")]:
        # Weights converted from Caffe have no such counter.
        weights.setdefault(name.replace("running_var", "num_batches_tracked"), torch.tensor(0))
    with checks.about(f"its grid is BEVFormer-{variant}'s, but the rest is not"):
        model = with_weights(lambda: BEVFormer(config), weights)
    return Imported(model, variant, [key for key, name in names.items() if not name])


def our_name(key: str) -> str | None:
    for pattern, replacement in _RENAMES:
        if found := re.match(pattern, key):
            return found.expand(replacement) + key[found.end() :]
    return None


def _variant(weights: Mapping[str, Tensor], first_key: str) -> str:
    queries = weights.get("encoder.queries")
    if queries is None or queries.ndim != 2:
        raise Error(
            "not a BEVFormer checkpoint: it has no pts_bbox_head.bev_embedding.weight "
            f"(its first key is {first_key[:80]!r})"
        )
    for name, config in VARIANTS.items():
        if len(queries) == config.rows * config.columns:
            return name
    known = ", ".join(f"{name} {c.rows} x {c.columns}" for name, c in VARIANTS.items())
    raise Error(f"its grid has {len(queries)} cells, unlike any published BEVFormer ({known})")


def _classes(weights: Mapping[str, Tensor], listed: object) -> tuple[str, ...]:
    """The names that training stored, which a fine-tuned model needs, or else nuScenes's."""
    bias = weights.get("decoder.classifiers.0.6.bias")
    count = len(nuscenes.CLASSES) if bias is None else bias.numel()
    if isinstance(listed, list | tuple) and len(listed) == count:
        return tuple(listed)
    if count != len(nuscenes.CLASSES):
        raise Error(f"it predicts {count} classes, but its meta has no CLASSES to name them")
    return nuscenes.CLASSES
