import tracemalloc

import numpy as np
import pytest
from ops.support import COMMON_LAYOUTS, LAYOUTS, Fenced, laid_out, run_python
from torch import float16, float32, uint8

import fastbev

dtypes = pytest.mark.parametrize("dtype", [float32, float16, uint8], ids=str)


@dtypes
@pytest.mark.parametrize("layout", COMMON_LAYOUTS)
def test_numpy_in_gives_numpy_out_in_the_same_layout(case, dtype, layout):
    features = laid_out(case.features(9, dtype), layout, "cpu").numpy()
    features.flags.writeable = False
    bev = fastbev.project(features, case.plan)
    assert type(bev) is np.ndarray
    assert (bev if layout == "planar" else bev.transpose(0, 2, 3, 1)).flags.c_contiguous
    case.check(bev, features)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_out_is_filled_in_place(case, layout):
    features = laid_out(case.features(9), layout, "cpu").numpy()
    fenced = Fenced(case.bev_shape(features), float32, layout, "cpu")
    out = fenced.tensor.numpy()
    assert fastbev.project(features, case.plan, out=out) is out
    assert fenced.intact()
    case.check(out, features)


@dtypes
@pytest.mark.parametrize("layout", COMMON_LAYOUTS)
@pytest.mark.parametrize("axis", [0, -4, -3, -2, -1, None])
def test_negative_strides(case, axis, layout, dtype):
    features = np.flip(laid_out(case.features(9, dtype), layout, "cpu").numpy(), axis)
    case.check(fastbev.project(features, case.plan), features)
    fenced = Fenced(case.bev_shape(features), dtype, layout, "cpu")
    out = np.flip(fenced.tensor.numpy(), axis)
    case.check(fastbev.project(features, case.plan, out=out), features)
    assert fenced.intact()


def test_an_empty_batch(case):
    assert fastbev.project(case.features(2, batch=0).numpy(), case.plan).shape == (0, 6, 37, 53)


def between_elements(features):
    memory = np.empty(features.nbytes + 1, np.uint8)
    return memory[1:].view(np.float32).reshape(features.shape)


def in_packed_records(features):
    return np.empty(features.shape, [("value", np.float32), ("flag", np.uint8)])["value"]


def byte_swapped(features):
    return np.empty(features.shape, features.dtype.newbyteorder())


@pytest.mark.parametrize("allocate", [between_elements, in_packed_records, byte_swapped])
def test_memory_that_kernels_cannot_read_is_refused(case, allocate):
    with pytest.raises(fastbev.Error, match=r"align|stride|byte|>f4"):
        fastbev.project(allocate(case.features(2).numpy()), case.plan)


@pytest.mark.parametrize("layout", ["planar", "channels-last", "pitched planar"])
def test_a_frame_allocates_no_array_but_its_output(case, layout):
    features = laid_out(case.features(32), layout, "cpu").numpy()
    out = fastbev.project(features, case.plan)
    tracemalloc.start()
    try:
        for _ in range(20):
            fastbev.project(features, case.plan, out=out)
        in_place = tracemalloc.get_traced_memory()[1]
        fastbev.project(features, case.plan)
        allocating = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert in_place < 16_384
    assert out.nbytes <= allocating < out.nbytes + 16_384


def test_numpy_use_does_not_import_torch():
    script = """
        import sys
        import numpy as np
        import fastbev
        from rigs import lopsided_grid, lopsided_rig

        plan = fastbev.Plan.build(lopsided_rig(), lopsided_grid(), (4, 6))
        fastbev.project(np.ones((1, 5, 2, 4, 6), np.float32), plan)
        print(sorted({"torch", "pydantic"} & sys.modules.keys()))
    """
    assert run_python(script) == "[]"
