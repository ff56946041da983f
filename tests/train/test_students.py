import json

import pytest
import torch
from nn.deployable import distance
from train.students import KINDS, batch_for, rig_of, student_of, teacher_of

from fastbev import Error
from fastbev.export import export_bundle
from fastbev.nn.checkpoint import save_model
from fastbev.nn.deploy import weights_digest
from fastbev.nn.models import build_model, open_model
from fastbev.train.batches import run_on
from fastbev.train.slim import pca
from fastbev.train.slim.student import describe, make_student

SMALLER = {"conv": 16, "reduced": 16, "imported": None}


def test_the_plain_curve_is_that_of_the_singular_values(device):
    teacher = teacher_of("conv", device)
    batches = [batch_for(teacher, device, seed) for seed in (1, 2)]
    analysis = pca.analyse(teacher, batches)
    with torch.no_grad():
        cells = torch.cat([run_on(b, teacher).bev for b in batches]).movedim(1, -1).flatten(0, 2)
    variances = torch.linalg.svdvals((cells - cells.mean(0)).cpu()).square()
    assert analysis.plain == pytest.approx(
        (variances.cumsum(0) / variances.sum()).tolist(), abs=2e-3
    )
    assert all(g <= p + 1e-9 for p, g in zip(analysis.plain, analysis.grouped, strict=True))
    assert analysis.at(64) == pytest.approx((1, 1), abs=1e-3)
    assert json.loads(json.dumps(analysis.summary()))["width"] == 32


def test_the_width_follows_the_variance_to_keep():
    teacher = teacher_of("conv", encoder={"widths": (48,), "out_width": 96})
    batches = [batch_for(teacher)]
    grouped = pca.analyse(teacher, batches).grouped
    assert pca.analyse(teacher, batches, keep=grouped[40]).width == 48
    assert pca.analyse(teacher, batches, keep=1, max_width=85).width == 80
    with pytest.raises(Error, match="keep is 95"):
        pca.analyse(teacher, batches, keep=95)
    with pytest.raises(Error, match="no frames"):
        pca.analyse(teacher, [])


def test_groups_do_not_repeat_each_others_components():
    """Every group holds the same four signals, so a PCA of each would keep only the strongest."""
    signals = torch.diag(torch.tensor([8.0, 4, 2, 1], dtype=torch.float64)).repeat(4, 1)
    rows = pca.bases(signals @ signals.T, 4, groups=4)
    assert torch.equal(rows != 0, (rows != 0) & torch.block_diag(*[torch.ones(4)] * 4).bool())
    assert (rows @ signals).abs().argmax(1).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("replace", ["heads", "all"])
@torch.no_grad()
def test_a_student_starts_near_its_teacher(replace, device):
    teacher = teacher_of("conv", device, encoder={"widths": (64, 96, 128, 128), "out_width": 32})
    student, batch = student_of(teacher, device, 32, replace=replace), batch_for(teacher, device)
    wanted, found = run_on(batch, teacher).heads, run_on(batch, student).heads
    for name in ("centres", "codes", "segmentation"):
        mean = wanted[name].mean((0, 2, 3), keepdim=True)
        assert distance(found[name] - mean, wanted[name] - mean) < 0.9
    reduced = student.decoder(run_on(batch, student).bev).reduced
    assert (reduced == 0).float().mean() < 0.02
    in_training = student.train().predict(run_on(batch, student.eval(), student.encode))
    assert distance(student.train().predict(in_training).heads["codes"], found["codes"]) < 0.02


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_new_heads_keep_the_trunk_and_save_and_export(kind, tmp_path):
    teacher = teacher_of(kind)
    student = student_of(teacher, cells=SMALLER[kind])
    batch = batch_for(student)
    outputs = run_on(batch, student)
    assert distance(outputs.history, run_on(batch, teacher).history) < 1e-5
    assert outputs.bev.shape[2:] == student.grid.shape[1:]
    assert student.grid.shape[2] == (SMALLER[kind] or teacher.grid.shape[2])

    save_model(student.fold(), tmp_path / "student.safetensors")
    opened = open_model(tmp_path / "student.safetensors")
    assert type(opened) is type(student)
    assert (
        distance(opened.decode(run_on(batch, opened)).scores, student.decode(outputs).scores) < 1e-4
    )
    export_bundle(opened, tmp_path / "student.bev", "float32", rig_of(student))  # which verifies
    assert (tmp_path / "student.bev").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_replacing_all_keeps_the_backbone(kind):
    teacher = teacher_of(kind)
    if kind == "imported":
        backbone = teacher.config.backbone.replace(width=64)
        teacher = type(teacher)(type(teacher.network)(teacher.config.replace(backbone=backbone)))
    student = student_of(teacher.eval(), replace="all")
    theirs = getattr(teacher, "network", teacher).backbone.state_dict()
    shared = [(w, theirs[n]) for n, w in student.backbone.state_dict().items() if n in theirs]
    assert len(shared) > 20
    assert all(torch.equal(*pair) for pair in shared)
    assert (student.config.kind, student.classes) == ("conv", teacher.classes)
    assert ("offsets and masks are lost" in describe(teacher, student)) == (kind == "imported")


def test_bad_choices_are_refused():
    teacher = teacher_of("conv")
    analysis = pca.analyse(teacher, [batch_for(teacher)])
    for settings, message in [
        ({"replace": "neck"}, "expected heads or all"),
        ({"cells": 25}, "cells is 25"),
        ({"cells": 17}, "the student"),
        ({"width": 20}, "multiple of 8"),
    ]:
        with pytest.raises(Error, match=message):
            make_student(teacher, analysis, **settings)
    with pytest.raises(Error, match="another model"):
        make_student(teacher_of("reduced"), analysis)


def test_the_digest_covers_the_encoder_s_grid():
    config = teacher_of("conv").config
    plain, smaller = build_model(config), build_model(config.replace(encoder_cells=24))
    smaller.load_state_dict(plain.state_dict())
    assert weights_digest(plain) != weights_digest(smaller)
