import pytest
import torch

pytest.register_assert_rewrite("nn.recorded")


@pytest.fixture(autouse=True)
def true_float32():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(params=["fastbev", "grid_sample"])
def backend(request):
    return request.param
