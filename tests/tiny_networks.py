"""Folders that hold a tiny random detector and a tiny random DINOv2, for tests with no hub."""

import torch
import transformers

LABELS = ("N/A", "Person", "bicycle", "CAR", "traffic light", "truck")


def tiny_detector(folder, labels=LABELS, kind="Detr"):
    """A DETR of 8 queries, which finds cars wherever its random weights put them."""
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = getattr(transformers, f"{kind}Config")(
        backbone_config=backbone,
        d_model=16,
        num_queries=8,
        id2label=dict(enumerate(labels)),
        **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()},
    )
    model = transformers.AutoModelForObjectDetection.from_config(config)
    with torch.no_grad():
        model.model.query_position_embeddings.weight.normal_()
        model.class_labels_classifier.bias.fill_(-4)[min(3, len(labels) - 1)] = 4
    model.save_pretrained(folder)
    size = {"shortest_edge": 64, "longest_edge": 128}
    getattr(transformers, f"{kind}ImageProcessor")(size=size).save_pretrained(folder)
    return folder


def tiny_road_network(folder):
    """A DINOv2 of one narrow layer, whose features follow a patch's colour."""
    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=1, patch_size=2, image_size=8
    )
    model = transformers.Dinov2Model(config)
    with torch.no_grad():
        model.embeddings.patch_embeddings.projection.weight.normal_(std=0.3)
        model.embeddings.patch_embeddings.projection.bias.normal_()
    model.save_pretrained(folder)
    transformers.BitImageProcessor().save_pretrained(folder)
    return folder
