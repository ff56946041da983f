"""Each operator against its twin, and its gradients against float64 autograd."""

import itertools

import numpy as np
import pytest
import torch
from ops import plain
from ops.examples import (
    GEOMETRY,
    NAMES,
    UNWEIGHTED,
    WITH_OUT,
    Example,
    example,
    placed,
    signed,
    whole,
)
from ops.support import COMMON_LAYOUTS, FLOATS, LAYOUTS, SAMPLINGS, Fenced, as_float64, noise

from fastbev import ops
from fastbev.ops import twins

pytestmark = pytest.mark.usefixtures("one_torch_thread")
every_operator = pytest.mark.parametrize("name", NAMES)
HALVES = [torch.float16, torch.bfloat16]
CHANNELS = [1, 7, 9, 32, 64, 80, 81, 256, 1100]


@every_operator
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_type_and_layout(device, name, dtype):
    for layout in LAYOUTS:
        example(name, channels=32, dtype=dtype).exercise(device, layout)


@every_operator
@pytest.mark.parametrize("channels", CHANNELS)
def test_every_channel_count(device, name, channels):
    for dtype, layout in itertools.product(FLOATS[:2], COMMON_LAYOUTS):
        example(name, channels=channels, dtype=dtype, batch=1).exercise(device, layout)
    example.cache_clear()


@pytest.mark.parametrize("name", [name for name in NAMES if name not in UNWEIGHTED])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_data_with_float32_weights(device, name, dtype):
    for layout in COMMON_LAYOUTS:
        example(name, channels=32, dtype=dtype, weight_dtype=torch.float32).exercise(device, layout)


@pytest.mark.parametrize("name", ["splat", "resample", "deform", "pool"])
def test_weights_of_another_type_get_gradients_of_that_type(device, name):
    example(name, weight_dtype=torch.bfloat16).exercise(device)


@pytest.mark.parametrize("name", NAMES[:-1])
@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (6, 1), (2, 2)], ids=str)
def test_maps_one_pixel_wide(device, name, shape):
    for layout in COMMON_LAYOUTS:
        example(name, map=shape).exercise(device, layout)


@pytest.mark.parametrize("name", NAMES[:-1])
def test_a_batch_of_five(device, name):
    example(name, batch=5, dtype=torch.float16).exercise(device, "channels-last")


@pytest.mark.parametrize("name", UNWEIGHTED)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nearest(device, name, dtype):
    for layout, channels in itertools.product(COMMON_LAYOUTS, (7, 64)):
        example(name, channels=channels, dtype=dtype, sampling="nearest").exercise(device, layout)


@pytest.mark.parametrize("shape", [(5, 9), (4, 8), (1, 3)], ids=str)
@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("outside", ["zeros", "border"])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_rule_of_resample(device, sampling, outside, corners, shape):
    chosen = example("resample", map=shape, sampling=sampling, outside=outside, corners=corners)
    for layout in COMMON_LAYOUTS:
        chosen.exercise(device, layout)


@pytest.mark.parametrize(("heads", "points"), [(1, 1), (8, 4), (8, 8), (2, 33)])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["deform", "deform_cameras"])
def test_heads_and_points(device, name, dtype, heads, points):
    example(name, channels=32, dtype=dtype, heads=heads, points=points).exercise(device)


@pytest.mark.parametrize(("cameras", "anchors"), [(1, 1), (6, 4), (64, 7)])
def test_cameras_and_anchors(device, cameras, anchors):
    example("deform_cameras", cameras=cameras, anchors=anchors).exercise(device)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("weighing", ["none", "each", "indexed"])
@pytest.mark.parametrize("given", [("sum_of",), ("row_of",), ("sum_of", "row_of")], ids=str)
def test_every_form_of_pool(device, given, weighing, ordered):
    terms = 3000
    # Squares leave some sums empty and give one a long run.
    sum_of = whole(0, 8, (terms,)) ** 2 // 3
    indices = {
        "sum_of": sum_of.sort().values if ordered else sum_of,
        "row_of": whole(0, 50, (terms,), 1),
    }
    indices = {name: indices[name] for name in given}
    learned = {"rows": signed((50 if "row_of" in given else terms, 9))}
    if weighing != "none":
        learned["weights"] = signed((terms if weighing == "each" else 70,), seed=2)
    if weighing == "indexed":
        indices["weight_of"] = whole(0, 70, (terms,), 3)

    def form(function, **options):
        count, names = 19 if "sum_of" in given else terms, [*learned, *indices]
        return lambda *a: function(count=count, **dict(zip(names, a, strict=True)), **options)

    forms = form(ops.pool, ordered=ordered), form(twins.pool), form(plain.pool)
    Example(*forms, tuple(learned.values()), tuple(indices.values())).exercise(device)


@pytest.mark.parametrize("name", [*UNWEIGHTED, "resample"])
@pytest.mark.parametrize("channels", [3, 16])
def test_bytes(device, name, channels):
    chosen = example(name, channels=channels)
    data, others = noise(chosen.learned[0].shape, torch.uint8), [*chosen.learned[1:], *chosen.fixed]
    expected = chosen.twin(data.numpy(), *(tensor.numpy() for tensor in others))
    for layout in COMMON_LAYOUTS:
        result = chosen.run(placed(data, device, layout), *(t.to(device) for t in others))
        assert result.dtype == torch.uint8
        error = np.abs(as_float64(result) - expected) * chosen.clear
        assert error.max() <= 0.5 + 255 * GEOMETRY


@pytest.mark.parametrize("name", WITH_OUT)
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_out_is_all_written_and_nothing_else_is(device, name, dtype):
    chosen = example(name, channels=32, dtype=dtype)
    for layout, out_layout in itertools.product(COMMON_LAYOUTS, LAYOUTS):
        out = Fenced(chosen.expected.shape, dtype, out_layout, device)
        with torch.no_grad():
            assert chosen.run(*chosen.arguments(device, layout), out=out.tensor) is out.tensor
        assert out.intact()
        chosen.check_result(out.tensor)


@pytest.mark.parametrize("name", [*WITH_OUT, "splat_cells", "resample"])
def test_the_result_is_channels_last_if_the_input_is(device, name):
    chosen = example(name)
    assert chosen.run(*chosen.arguments(device, "planar")).is_contiguous()
    assert chosen.run(*chosen.arguments(device, "channels-last")).stride(1) == 1


@every_operator
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_numpy_in_gives_numpy_out(name, dtype):
    chosen = example(name, dtype=dtype)
    arrays = [tensor.numpy() for tensor in (*chosen.learned, *chosen.fixed)]
    backwards = [np.flip(np.flip(array).copy()) for array in arrays]
    for given in arrays, backwards:
        result = chosen.run(*given)
        assert isinstance(result, np.ndarray)
        chosen.check_result(result)


@every_operator
def test_the_broadcast_gradient_of_a_sum(device, name):
    chosen = example(name)
    arguments = chosen.arguments(device)
    ones = torch.ones((), device=device).expand(chosen.expected.shape)
    broadcast, dense = (chosen.both_ways(arguments, g) for g in (ones, ones.contiguous()))
    torch.testing.assert_close(broadcast, dense)


@every_operator
def test_each_gradient_alone(device, name):
    chosen = example(name)
    together = chosen.both_ways(chosen.arguments(device), chosen.gradient.to(device))[1:]
    for index, expected in enumerate(together):
        arguments = [tensor.detach() for tensor in chosen.arguments(device)]
        wanted = arguments[index].requires_grad_()
        chosen.run(*arguments).backward(chosen.gradient.to(device))
        torch.testing.assert_close(wanted.grad, expected)


@every_operator
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_same_bits_on_every_run(device, name, dtype):
    chosen = example(name, channels=32, dtype=dtype)
    for layout in COMMON_LAYOUTS:
        given = chosen.arguments(device, layout), placed(chosen.gradient, device, layout)
        first = chosen.both_ways(*given)
        assert all(all(map(torch.equal, first, chosen.both_ways(*given))) for _ in range(5))
