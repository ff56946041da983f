"""Bad arguments to project: a one-line error that names the cause, and nothing written."""

import numpy as np
import pytest
import torch

import fastbev

FEATURES, BEV = (2, 5, 4, 13, 22), (2, 12, 37, 53)


@pytest.fixture(params=["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ones(request):
    def ones(shape, dtype="float32"):
        if request.param == "numpy":
            return np.ones(shape, dtype)
        return torch.ones(shape, dtype=getattr(torch, dtype), device=request.param)

    return ones


def assert_refused(cause, features, plan, out=None):
    with pytest.raises(fastbev.Error, match=cause) as caught:
        fastbev.project(features, plan, out=out)
    assert "\n" not in str(caught.value)
    assert out is None or (out == 1).all()


@pytest.mark.parametrize(
    "shape",
    [(5, 4, 13, 22), (1, *FEATURES), (2, 6, 4, 13, 22), (2, 5, 4, 22, 13), (2, 5, 13, 22, 4), ()],
)
def test_features_of_the_wrong_shape(case, ones, shape):
    assert_refused("features", ones(shape), case.plan)
    assert_refused("features", ones(shape), case.plan, ones(BEV))


@pytest.mark.parametrize("dtype", ["float64", "int32", "int8", "bool", "complex64"])
def test_features_of_the_wrong_type(case, ones, dtype):
    assert_refused(dtype, ones(FEATURES, dtype), case.plan)


@pytest.mark.parametrize(
    "shape", [(1, 12, 37, 53), (2, 4, 37, 53), (2, 12, 53, 37), (2, 12, 37, 54), (2, 3, 4, 37, 53)]
)
def test_out_of_the_wrong_shape(case, ones, shape):
    assert_refused("out|bev", ones(FEATURES), case.plan, ones(shape))


@pytest.mark.parametrize("dtype", ["float16", "uint8", "float64", "int32"])
def test_out_of_the_wrong_type(case, ones, dtype):
    assert_refused(dtype, ones(FEATURES), case.plan, ones(BEV, dtype))


def test_out_that_overlaps_the_features(case, ones):
    memory = ones(np.prod(BEV).item() + 100)
    features = memory[: np.prod(FEATURES)].reshape(FEATURES)
    assert_refused("overlap", features, case.plan, memory[100:].reshape(BEV))


def test_out_that_overlaps_itself(case, device):
    out = torch.ones(1, *BEV[1:], device=device).expand(BEV)
    assert_refused("overlap", torch.ones(FEATURES, device=device), case.plan, out)


def test_read_only_out(case):
    out = np.ones(BEV, np.float32)
    out.flags.writeable = False
    assert_refused("read-only|writ", np.zeros(FEATURES, np.float32), case.plan, out)


def test_numpy_and_torch_do_not_mix(case):
    assert_refused("out", np.ones(FEATURES, np.float32), case.plan, torch.ones(BEV))
    assert_refused("out", torch.ones(FEATURES), case.plan, np.ones(BEV, np.float32))


def test_out_cannot_carry_a_gradient(case, device):
    features, out = torch.ones(FEATURES, device=device), torch.ones(BEV, device=device)
    assert_refused("grad", features.clone().requires_grad_(), case.plan, out)
    assert_refused("grad", features, case.plan, out.clone().requires_grad_())


def test_arguments_of_the_wrong_kind(case, ones):
    assert_refused("list", [[1.0]], case.plan)
    assert_refused("Plan", ones(FEATURES), case.rig)


def test_out_without_memory(case):
    with pytest.raises(fastbev.Error, match="meta"):
        fastbev.project(torch.ones(FEATURES), case.plan, out=torch.ones(BEV, device="meta"))


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_out_on_another_device(case, source, target):
    features, out = torch.ones(FEATURES, device=source), torch.ones(BEV, device=target)
    assert_refused("(?i)cuda|device", features, case.plan, out)
