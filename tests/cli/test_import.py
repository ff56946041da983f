"""`fastbev import`, on files laid out as mmcv writes them."""

import json
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

from fastbev.nn.bevformer import VARIANTS
from fastbev.nn.checkpoint import load_model

HEAD = "pts_bbox_head."
CASES = {"tiny": "tiny", "small": "small_backbone", "base": "base_head"}


@pytest.fixture
def official(shared):
    """Every official key, each holding one value of its own so that the file stays small."""

    def official(variant="tiny"):
        keys = (shared / "reference" / f"bevformer_{CASES[variant]}" / "keys.json").read_text()
        return OrderedDict(
            (key, torch.tensor(index, dtype=getattr(torch, rule["dtype"])).expand(rule["shape"]))
            for index, (key, rule) in enumerate(json.loads(keys).items())
        )

    return official


def write(weights, legacy=False, **meta):
    meta |= {"epoch": 24, "hook_msgs": {"best_score": np.float64(0.35), "all": np.arange(3)}}
    meta["torch"] = torch.__version__  # not a plain string
    optimizer = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"betas": (0.9, 0.99)}]}
    contents = {"meta": meta, "state_dict": weights, "optimizer": optimizer}
    torch.save(contents, "in.pth", _use_new_zipfile_serialization=not legacy)
    return "in.pth"


@pytest.mark.parametrize(
    ("variant", "legacy", "prefix"),
    [("tiny", False, ""), ("small", True, ""), ("base", False, "module.")],
)
def test_each_variant_is_recognised(run, official, variant, legacy, prefix):
    weights = official(variant)
    file = write({prefix + key: value for key, value in weights.items()}, legacy)
    result = run("import", file, "-o", "model", "--json")
    assert (result.status, result.err) == (0, "")
    report = json.loads(result.out)
    assert (report["variant"], report["unused_keys"]) == (variant, [HEAD + "code_weights"])
    model = load_model("model")
    assert model.config == VARIANTS[variant]
    assert torch.equal(model.decoder.queries, weights[HEAD + "query_embedding.weight"])
    Path("model").unlink()


def test_a_fine_tuned_model_with_another_head(run, official):
    weights = {key: value for key, value in official().items() if "num_batches" not in key}
    for key in weights:
        if "cls_branches" in key and key.endswith((".6.weight", ".6.bias")):
            weights[key] = weights[key][:2].half()
    weights["seg_head.weight"] = torch.ones(3)
    file = write(weights, CLASSES=("tractor", "cow"))
    result = run("import", file, "-o", "model", "--revision", "rev2023")
    assert result.out.splitlines() == [
        "wrote model: BEVFormer-tiny (rev2023), 33.5 million parameters",
        "unused: pts_bbox_head.code_weights",
        "unused: seg_head.weight",
    ]
    assert load_model("model").config.classes == ("tractor", "cow")
    Path("model").unlink()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("bev_embedding.weight", None, "not a BEVFormer checkpoint"),
        ("bev_embedding.weight", torch.ones(900, 256), "900 cells, unlike any published"),
        ("transformer.cams_embeds", None, "it lacks encoder.camera_embedding"),
        ("transformer.cams_embeds", torch.ones(7, 256), "(7, 256), expected (6, 256)"),
        ("transformer.encoder.layers.3.norms.0.bias", torch.ones(256), "no place for encoder"),
        ("cls_branches.0.6.bias", torch.ones(3), "3 classes, but its meta has no CLASSES"),
        ("query_embedding.weight", torch.tensor(np.nan).expand(900, 512), "not finite"),
    ],
)
def test_another_model_is_refused(refusal, official, key, value, message):
    weights = official() | {HEAD + key: value}
    file = write({key: value for key, value in weights.items() if value is not None})
    assert message in refusal("import", file, "-o", "model")
    assert not Path("model").exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"conv1.weight": torch.ones(3)}, "its first key is 'conv1.weight'"),
        ({"model": {"weight": torch.ones(3)}}, "it has an entry 'model'"),
        ({"state_dict": {}}, "holds no weights"),
        (torch.ones(3), "holds a Tensor"),
    ],
)
def test_other_contents_are_refused(refusal, contents, message):
    torch.save(contents, "in.pth")
    assert message in refusal("import", "in.pth", "-o", "model")


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_refused(refusal, legacy, kept):
    file = Path(write({"weight": torch.ones(5000)}, legacy))
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    assert "in.pth is truncated, damaged" in refusal("import", file, "-o", "model")


class Touches:
    def __reduce__(self):
        return exec, ("open('touched', 'w').close()",)


@pytest.mark.parametrize("form", ["zip", "legacy", "pickle"])
def test_a_pickle_that_wants_code_is_refused_and_not_run(refusal, form):
    if form == "pickle":
        Path("in.pth").write_bytes(pickle.dumps(Touches(), protocol=2))
    else:
        write({"weight": torch.ones(3)}, form == "legacy", hook=Touches())
    assert "wants to run code (exec)" in refusal("import", "in.pth", "-o", "model")
    assert not Path("touched").exists()


def test_files_that_are_no_checkpoint_are_refused(refusal):
    assert "No such file" in refusal("import", "in.pth", "-o", "model")
    Path("in.pth").write_text("<html>Not Found</html>")
    assert "not a PyTorch checkpoint" in refusal("import", "in.pth", "-o", "model")
    with zipfile.ZipFile("in.pth", "w") as archive:
        archive.writestr("readme", "text")
    assert "not a PyTorch checkpoint" in refusal("import", "in.pth", "-o", "model")


def test_the_checkpoint_is_not_overwritten(refusal):
    file = write({"weight": torch.ones(3)})
    assert "is the input" in refusal("import", file, "-o", f"./{file}")


def test_a_pytorch_that_cannot_read_safely_is_refused(refusal, monkeypatch):
    file = write({"weight": torch.ones(3)})
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    assert "needs PyTorch 2.6" in refusal("import", file, "-o", "model")
