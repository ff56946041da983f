import numpy as np
import pytest

import fastbev
from fastbev.geometry.boxes import from_old_mmdet3d, to_old_mmdet3d, transform_boxes


def test_an_old_mmdet3d_box_stays_in_its_frame():
    row = np.array([1, 2, -1, 2, 4, 1.5, 0.3, 5, 6])
    box = from_old_mmdet3d(row)
    np.testing.assert_allclose(box, [1, 2, -0.25, 4, 2, 1.5, -1.870796, 5, 6], atol=1e-6)
    np.testing.assert_allclose(to_old_mmdet3d(box), row)
    assert row[2] == -1


def test_yaw_is_wrapped():
    assert from_old_mmdet3d([0, 0, 0, 1, 1, 1, 3, 0, 0])[6] == pytest.approx(1.5 * np.pi - 3)


def test_a_transform_turns_heading_and_velocity_and_moves_only_the_centre():
    boxes = np.array([[2, 0, 1, 4, 2, 1.5, 0.3, 5, 1]])
    moved = transform_boxes(boxes, fastbev.pose((4e6, 0.1, 0), [[0, -1, 0], [1, 0, 0], [0, 0, 1]]))
    expected = [[4e6, 2.1, 1, 4, 2, 1.5, 0.3 + np.pi / 2, -1, 5]]
    np.testing.assert_allclose(moved, expected, rtol=0, atol=1e-8)
    assert boxes[0, 0] == 2
    assert transform_boxes(boxes[:0], np.eye(4)).shape == (0, 9)


def test_rows_of_another_length_are_refused():
    with pytest.raises(fastbev.Error, match=r"expected \(\.\.\., 9\)"):
        from_old_mmdet3d(np.zeros((3, 7)))
