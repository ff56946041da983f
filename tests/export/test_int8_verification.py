"""`verify` fails an engine that spoils a model's boxes or map, and passes sound ones."""

import functools
import zlib

import numpy as np
import pytest

from fastbev import Bundle
from fastbev.export import bundle_bytes, convert_bundle
from fastbev.export.references import Entries
from fastbev.nn.models import open_model
from fastbev.runtime import OnnxEngine
from fastbev.runtime.bundle import DEMO_BUNDLE

RESULTS = {}  # by graph and inputs, since every test replays the same frames


class Spoiling(OnnxEngine):
    def __init__(self, tensor, channels, change):
        super().__init__()
        self.tensors, self.channels, self.change = (tensor, f"tile_{tensor}"), channels, change

    def load(self, graph):
        loaded = functools.cache(functools.partial(super().load, graph))

        def run():
            inputs = (zlib.crc32(np.asarray(each)) for each in graph.inputs.values())
            key = graph.bundle.precision, graph.name, *inputs
            if key not in RESULTS:
                loaded()()
                RESULTS[key] = {name: np.array(each) for name, each in graph.outputs.items()}
            for name, sound in RESULTS[key].items():
                output = np.asarray(graph.outputs[name])
                output[...] = sound
                if name in self.tensors:
                    output[..., self.channels] = self.change(sound[..., self.channels])

        return run


@functools.cache
def without_peaks():
    manifest, entries = Entries.unzipped(DEMO_BUNDLE.read_bytes())
    for frame in manifest["verification"]["frames"]:
        del frame["peaks"], frame["map_peaks"]
    return Bundle.from_bytes(entries.zipped(manifest))


def test_an_engine_that_spoils_nothing_passes():
    assert Bundle.open("demo").verify(Spoiling("maps", 0, lambda x: x)).ok


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (("maps", 0, lambda x: x - 0.5), "channel 0 (a logit) shifted"),
        (("maps", slice(6, 8), lambda x: 0 * x), "channel 6 (x) out of scale"),
        (("maps", 9, lambda x: x - 0.1), "(log length) shifted"),
        (("maps", slice(14, 16), lambda x: 0.8 * x), "(velocity) out of scale"),
        (("segmentation", 1, lambda x: x - 0.8), "segmentation has channel 1"),
    ],
    ids=["scores", "offsets", "sizes", "speeds", "map"],
)
def test_a_shifted_or_scaled_channel_fails_even_in_a_bundle_with_no_peaks(fault, named):
    found = without_peaks().verify(Spoiling(*fault))
    assert found.first_different == "heads"
    assert named in found.message


@pytest.mark.parametrize("channel", [0, 1])
def test_a_noisy_map_layer_fails_just_past_its_limit(channel):
    found = Bundle.open("demo").verify(Spoiling("segmentation", channel, lambda x: x - 0.36))
    assert f"segmentation has channel {channel} (a logit) shifted" in found.message


@pytest.mark.parametrize(("tensor", "channel"), [("maps", 0), ("segmentation", 1)])
def test_logits_that_saturate_fail_at_the_peaks(tensor, channel):
    found = Bundle.open("demo").verify(Spoiling(tensor, channel, lambda x: np.minimum(x, 0)))
    assert "off at the peaks" in found.message


def test_a_float16_engine_that_clips_its_scores_fails_too():
    model = open_model("demo")
    bundle = Bundle.from_bytes(bundle_bytes(model, "float16", model.rig))
    assert bundle.verify(Spoiling("maps", 0, lambda x: x)).ok
    found = bundle.verify(Spoiling("maps", 0, lambda x: np.minimum(x, -0.9)))
    assert "off at the peaks" in found.message


def test_the_demo_bundle_takes_the_dla_s_form_and_its_heads_keep_their_limits(tmp_path):
    assert convert_bundle(DEMO_BUNDLE, tmp_path / "dla.bev", "dla").ok
    before, after = (
        Bundle.open(path).manifest["verification"]["frames"][0]["allowances"]
        for path in (DEMO_BUNDLE, tmp_path / "dla.bev")
    )
    assert after["depth"] > before["depth"]
    assert (after["maps"], after["segmentation"]) == (before["maps"], before["segmentation"])
