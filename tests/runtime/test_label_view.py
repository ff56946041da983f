import numpy as np
import pytest
from rigs import lopsided_rig

from fastbev import Error, Grid, SurroundView

RIG, GRID = lopsided_rig(), Grid(x=(-5.03, 9.97), y=(-6.01, 4.99), cell=0.1)


@pytest.mark.parametrize("dropped", [(), ("front",), RIG.names])
def test_each_label_is_the_nearest_pixel_of_the_camera_that_weighs_most(dropped, device):
    view = SurroundView(RIG, GRID, antialias=True, device=device)
    live = [camera for camera in RIG if camera.name not in dropped]

    def each(make):
        return dict.fromkeys(RIG.names) | {c.name: make(c) for c in live}

    random = np.random.default_rng(0)
    images = each(lambda c: random.integers(0, 255, (c.height, c.width), np.uint8))
    owners = view.labels(each(lambda c: np.full((c.height, c.width), live.index(c), np.uint8)))
    labels = view.labels(images)
    np.testing.assert_array_equal(labels != 255, view.seen_by(c.name for c in live))
    for index, camera in enumerate(live):
        rows, columns = np.nonzero(owners == index)
        points = np.stack([9.92 - rows / 10, 4.94 - columns / 10, 0 * rows], axis=-1)
        pixels, visible = camera.project(points)
        assert visible.all()
        u, v = np.floor(pixels + 0.5).astype(int).T
        np.testing.assert_array_equal(labels[rows, columns], images[camera.name][v, u])
        lit = each(lambda c, me=camera: np.full((c.height, c.width, 3), 200 * (c is me), np.uint8))
        assert (owners[SurroundView(RIG, GRID, balance=False)(lit)[..., 0] > 102] == index).all()


def test_labels_of_another_type_or_shape_are_refused():
    view, none = SurroundView(RIG, GRID), dict.fromkeys(RIG.names)
    with pytest.raises(Error, match="uint8"):
        view.labels(none | {"front": np.zeros((180, 320), np.int64)})
    with pytest.raises(Error, match=r"needs \(180, 320\)"):
        view.labels(none | {"front": np.zeros((180, 320, 3), np.uint8)})
