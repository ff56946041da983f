import pytest
import torch
from ops.conftest import one_torch_thread  # noqa: F401

pytest.register_assert_rewrite("nn.recorded")


@pytest.fixture(autouse=True)
def true_float32(one_torch_thread):  # noqa: F811
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(params=["fastbev", "grid_sample"])
def backend(request):
    return request.param
