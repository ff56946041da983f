"""A SurroundView under pickle, autograd and PyTorch's compilers."""

import pickle

import pytest
import torch

from fastbev import Error, Grid, SurroundView, builtin_rig

RIG = builtin_rig().map(lambda camera: camera.resize(64, 36))
GRID = Grid(x=(-10, 12), y=(-8, 7), cell=0.5)


def frames(device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randint(99 + 9 * index, (36, 64, 3), generator=generator).byte().to(device)
        for index, name in enumerate(RIG.names)
    }


def test_a_pickled_view_keeps_its_options(device):
    view = SurroundView(RIG, GRID, balance=False, antialias=True, unseen_color=(1, 2, 3))
    assert pickle.loads(pickle.dumps(view))(frames(device)).equal(view(frames(device)))


def test_a_compiled_function_may_call_a_view(device):
    view = SurroundView(RIG, GRID)
    compiled = torch.compile(lambda images: view(images).float() / 2, backend="aot_eager")
    for seed in range(2):
        assert compiled(frames(device, seed)).equal(view(frames(device, seed)) / 2)


@pytest.mark.filterwarnings("ignore")
def test_tracing_is_refused_and_does_not_replay_an_empty_picture(device):
    with pytest.raises(Error, match="cannot be traced"):
        torch.jit.trace(SurroundView(RIG, GRID).__call__, (frames(device),))


def test_autograd_notices_that_out_overwrote_a_saved_picture(device):
    view = SurroundView(RIG, GRID)
    picture = view(frames(device))
    loss = (torch.ones((), device=device, requires_grad=True) * picture).sum()
    view(frames(device, seed=1), out=picture)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
