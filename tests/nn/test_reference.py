"""Every array that BEVFormer's own code recorded, within the bound that comes with it."""

import numpy as np
import pytest
import torch
from nn.recorded import Case, synthetic_weights

from fastbev.geometry.boxes import from_old_mmdet3d, transform_boxes
from fastbev.nn.backends import use_backend
from fastbev.nn.bevformer import Anchors, Detector, can_bus_vector, transformer
from fastbev.nn.bevformer.queries import project_anchors
from fastbev.nn.bevformer.transformer import best_boxes

BOUNDS = {
    1e-3: ("image", "stage", "first_dcn", "fpn"),
    2e-4: ("dec_ref", "scores", "can_bus_embed"),
    2e-3: ("enc", "prev_bev_rotated", "bev_embed", "dec", "cls_logits"),
    1e-2: ("box_preds",),
    1e-6: ("shift", "can_bus_used", "bev_pos"),
    0: ("rotation_source", "visible"),
}
DECODED = ("boxes", "scores", "labels")


@pytest.fixture(scope="module", autouse=True)
def release_weights():
    yield
    synthetic_weights.cache_clear()


def assert_matches(found, stored):
    """Nothing that is stored goes unchecked."""
    for name in stored:
        bound = next(bound for bound, starts in BOUNDS.items() if name.startswith(starts))
        np.testing.assert_allclose(found[name], stored[name], rtol=0, atol=bound, err_msg=name)


class Recorder(dict):
    """The latest values inside a model, under the names of the recorded arrays."""

    def __init__(self, case, model):
        self.case, self.model = case, model
        for stage in range(1, 5):
            self.watch(f"stage{stage}", getattr(model.backbone, f"layer{stage}"))
        self.watch("first_dcn", model.backbone.layer3[0].conv2)
        for level, output in enumerate(model.neck.outputs):
            self.watch(f"fpn{level}", output)
        self.watch("can_bus_embed", model.encoder.can_bus_norm, lambda _, out: out[0])
        first = model.encoder.layers[0]
        self.watch("prev_bev_rotated", first.temporal, lambda given, _: given[1][0, 0])
        self.watch("enc0_tsa", first.norms[0], lambda given, _: given[0][0])
        self.watch("enc0_sca", first.norms[1], lambda given, _: given[0][0])
        for prefix, layers in (("enc", model.encoder.layers), ("dec", model.decoder.layers)):
            for index, layer in enumerate(layers):
                self.watch(f"{prefix}{index}", layer, lambda _, out: out[0])
        self.watch("dec_ref_init", model.decoder.reference_points, lambda _, out: out[0].sigmoid())
        self.watch("bev_embed", model.encoder, lambda _, out: out[0].flatten(1).T)
        self.watch("cls_logits", model.decoder, lambda _, out: out[0][-1, 0])
        self.watch("box_preds", model.decoder, lambda _, out: out[1][-1, 0])
        self.watch("dec_ref", model.decoder, lambda _, out: self.references(out[1]))
        model.encoder.register_forward_pre_hook(lambda _, given: self.keep_motion(given[2]))

    def keep(self, name, value):
        if name in self.case.meta["arrays"]:
            self[name] = self.case.sampled(name, value)

    def watch(self, name, module, pick=lambda _, out: out):
        module.register_forward_hook(lambda _, given, out: self.keep(name, pick(given, out)))

    def references(self, codes):
        low, high = torch.tensor(self.case.meta["pc_range"]).view(2, 3)
        return (codes[:, 0, :, [0, 1, 4]].cpu() - low) / (high - low)

    def keep_motion(self, can_bus):
        config = self.model.config
        self.keep("shift", transformer.ego_shift(config, can_bus)[0])
        source = transformer.rotation_source(config, can_bus)
        self.keep("rotation_source", source.view(config.rows, config.columns))


def check_frame(case, recorder, file):
    stored = case.stored(file)
    assert_matches(recorder, {name: stored[name] for name in stored if name not in DECODED})
    if "boxes" in stored:
        # From the stored predictions, since nearly equal scores could otherwise swap places.
        device = recorder.model.encoder.queries.device
        given = (
            torch.tensor(stored[name][None]).to(device) for name in ("cls_logits", "box_preds")
        )
        for name, found in zip(DECODED, best_boxes(*given, 300), strict=True):
            np.testing.assert_allclose(found[0].cpu(), stored[name], rtol=0, atol=1e-5)


def recorded_anchors(case, config, device):
    matrices = torch.tensor([case.meta["lidar2img"]], device=device)
    return Anchors.from_matrices(config, matrices, case.meta["padded_image_hw"])


def check_static(case, recorder, device):
    stored, config = case.stored("static"), recorder.model.config
    matrices = torch.tensor([case.meta["lidar2img"]], device=device)
    positions, visible = project_anchors(config, matrices, case.meta["padded_image_hw"])
    recorder.keep("visible", visible[0])
    recorder.keep("bev_pos", recorder.model.encoder.position())
    where = case.sampled("ref_cam", visible[0, ..., None].expand(-1, -1, -1, 2))
    found = case.sampled("ref_cam", positions[0])
    np.testing.assert_allclose(found[where], stored.pop("ref_cam")[where], rtol=0, atol=1e-5)
    assert_matches(recorder, stored)


def recorded_can_bus(case, frame):
    previous = case.motion(frame - 1)[0] if case.meta["frames"][frame]["uses_prev_bev"] else None
    world_from_ego, can = case.motion(frame)
    return can_bus_vector(world_from_ego, previous, can)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("tiny_head", "fastbev"),
        ("tiny_head", "grid_sample"),
        pytest.param("base_head", "fastbev", marks=pytest.mark.slow),
    ],
)
def test_heads(shared, device, backend, name):
    case = Case(shared, name)
    recorders = {
        suffix: Recorder(case, use_backend(case.model(revision), backend).to(device))
        for suffix, revision in (("", "rev2022"), ("_rev2023", "rev2023"))
    }
    anchors = recorded_anchors(case, recorders[""].model.config, device)
    bevs = {}
    for frame, described in enumerate(case.meta["frames"]):
        levels = [level.to(device, torch.float32) for level in case.features(frame)]
        vector = recorded_can_bus(case, frame)
        can_bus = torch.tensor(vector[None], dtype=torch.float32, device=device)
        for suffix, recorder in recorders.items():
            if suffix and not described["uses_prev_bev"]:
                bevs[suffix] = bevs[""]  # the revisions agree on a first frame
                continue
            past = bevs[suffix] if described["uses_prev_bev"] else None
            bevs[suffix] = recorder.model.encoder(levels, anchors, can_bus, past)
            recorder.model.decoder(bevs[suffix])
            recorder.keep("can_bus_used", vector)
            check_frame(case, recorder, f"frame{frame}{suffix}")
    check_static(case, recorders[""], device)


@pytest.mark.parametrize("name", ["small_backbone", "base_backbone"])
def test_backbones(shared, device, backend, name):
    case = Case(shared, name)
    model = use_backend(case.model(), backend).to(device)
    recorder = Recorder(case, model)
    images = model.config.preprocessing(torch.tensor(case.bgr_images(0)[None]).to(device), "bgr")
    recorder.keep("image", images[0])
    model.features(images)
    assert_matches(recorder, case.stored("frame0"))


@pytest.mark.slow
def test_tiny_from_a_rig_images_and_poses(shared, device):
    case = Case(shared, "tiny")
    model, rig = case.model().to(device), case.rig()
    recorder = Recorder(case, model)
    model.register_forward_pre_hook(lambda _, given: recorder.keep("image", given[0][0]))
    calls = []
    model.encoder.register_forward_pre_hook(lambda _, given: calls.append(given))
    detector, state = Detector(model, rig, case.meta["lidar2ego"]), None
    for frame in range(2):
        images = dict(zip(rig.names, case.bgr_images(frame), strict=True))
        world_from_ego, can = case.motion(frame)
        found, state = detector.step(images, world_from_ego, state, can, order="bgr")
        recorder.keep("can_bus_used", recorded_can_bus(case, frame))
        check_frame(case, recorder, f"frame{frame}")

        stored = case.stored(f"frame{frame}")
        np.testing.assert_allclose(found.scores, stored["scores"], rtol=0, atol=2e-4)
        expected = transform_boxes(from_old_mmdet3d(stored["boxes"]), case.meta["lidar2ego"])
        for box, label in zip(expected[:250], stored["labels"], strict=False):
            assert np.abs(found.boxes[found.classes == label] - box).max(1).min() < 2e-2
    check_static(case, recorder, device)

    later = Recorder(case, case.model("rev2023").to(device))
    later.model.decoder(later.model.encoder(*calls[1]))
    check_frame(case, later, "frame1_rev2023")
