"""The options and results of temporal reuse. The native tests hold it to its rules."""

import numpy as np
import pytest
import tiny_model
from runtime.pipelines import same

import fastbev


@pytest.fixture(scope="module")
def bundle():
    return fastbev.Bundle.from_bytes(tiny_model.reusing_bundle_bytes())


def results(pipeline, count=3):
    with pipeline:
        return [pipeline.step(*frame) for frame in tiny_model.standing_frames(count)]


def test_what_did_not_change_is_not_computed(load, bundle, device):
    first, second, _ = results(load(cuda_graph=device == "cuda"))
    assert bundle.reuses
    assert first.tiles_computed == first.tile_count > 0
    assert (first.work_share, second.work_share, second.tiles_computed) == (1, 0, 0)
    assert np.array_equal(first.scores, second.scores)
    assert np.abs(first.boxes - second.boxes).max() < 1e-4


def test_each_option_brings_the_work_back(load):
    whole = results(load(reuse=False))
    assert [result.work_share for result in whole] == [1, 1, 1]
    assert not same(*whole[:2])
    assert results(load(reuse="all_tiles"), 1)[0].work_share > 1
    assert results(load(reuse_threshold_scale=1e-9))[1].tiles_computed > 0
    assert [result.work_share for result in results(load(reuse_max_age=0.07))] == [1, 0, 1]


@pytest.mark.parametrize(
    "option",
    [{"reuse": "off"}, {"reuse": None}, {"reuse_threshold_scale": 0}, {"reuse_max_age": 100}],
)
def test_bad_options_are_named(bundle, option):
    with pytest.raises(fastbev.Error, match=next(iter(option))):
        fastbev.Pipeline.load(bundle, **option)
