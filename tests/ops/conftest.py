import pytest

pytest.register_assert_rewrite("ops.support")


@pytest.fixture(scope="session")
def case():
    from ops.support import lopsided_case

    return lopsided_case()


@pytest.fixture
def one_torch_thread():
    """For many small references, which torch's threads slow tenfold on a busy machine."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
