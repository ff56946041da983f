import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from rigs import lopsided_grid

from fastbev import Error
from fastbev.geometry import Grid

pytestmark = pytest.mark.filterwarnings("error")


def test_rows_run_along_y_and_columns_along_x():
    grid = lopsided_grid()
    assert grid.shape == (3, 37, 53)
    assert_allclose(grid.points()[2, 1, 10], [-7.3 + 10.5 * 0.4, -6.1 + 1.5 * 0.4, 0.85])


def test_cell_of_floors():
    grid = Grid((0, 4), (0, 1), 1)
    _, column, inside = grid.cell_of([[-0.4, 0.5], [3.99, 0.5], [4.0, 0.5], [0, 0]])
    assert inside.tolist() == [False, True, False, True]
    assert column[inside].tolist() == [3, 0]


def test_cell_of_undoes_points():
    grid = lopsided_grid()
    row, column, inside = grid.cell_of(grid.points()[0, ..., :2])
    assert inside.all()
    assert np.array_equal([row, column], np.indices((37, 53)))


def test_a_point_just_inside_the_far_edge_is_in_the_last_cell():
    edge = np.nextafter(50, 0)
    assert Grid((-50, 50), (-50, 50), 0.5).cell_of([edge, edge]) == (199, 199, True)


def test_non_finite_points_are_outside():
    row, column, inside = lopsided_grid().cell_of([[np.nan, 0], [0, np.inf], [3e38, 0]])
    assert not np.any([row, column, inside])


def test_cells_need_not_be_exact_in_binary():
    assert Grid((-50, 50), (-25.6, 25.6 + 2 / 15), 2 / 3).shape == (1, 77, 150)


def test_a_grid_is_a_value():
    grid = Grid([0, 2], np.array([0, 1]), 1, np.array([0, 1]))
    same = Grid((0.0, 2.0), (0.0, 1.0), 1.0, (0.0, 1.0))
    assert {grid, pickle.loads(pickle.dumps(grid))} == {same}
    with pytest.raises(AttributeError):
        grid.cell = 2


def test_the_largest_grid_costs_nothing_to_make():
    assert Grid((0, 32768), (0, 2048), 1).shape == (1, 2048, 32768)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((0, 10), (0, 3), 0.3), r"x from 0 to 10 .* use \(0, 9.9\) or \(0, 10.2\)"),
        (((0, 1), (0, 1e-9), 1), r"y from .* use \(0, 1\)$"),
        (((5, -5), (0, 1), 1), r"x is \(5, -5\)"),
        (((0, 1), (0, np.nan), 1), "y holds nan"),
        (((0, 3e38), (0, 1), 1), "x holds 3e.38"),
        (((0, 1, 2), (0, 1), 1), "x has shape"),
        (((0, 1), (0, 1), 0), "cell is 0"),
        (((0, 1), (0, 1), 1e-320), "past the limit of 32768"),
        (((0, 32769), (0, 1), 1), "past the limit of 32768"),
        (((0, 8192), (0, 8192), 1, (0, 1)), "2 x 8192 x 8192 cells is past the limit of 67108864"),
        (((0, 1), (0, 1), 1, ()), "heights is empty"),
        (((0, 1), (0, 1), 1, (0, np.inf)), "heights holds inf"),
        (((0, 1), (0, 1), 1, range(1025)), "1025 values, expected at most 1024"),
    ],
)
def test_bad_grids_are_named(arguments, message):
    with pytest.raises(Error, match=f"^grid: .*{message}"):
        Grid(*arguments)
