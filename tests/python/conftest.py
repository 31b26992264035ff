import pytest
import torch
from hypothesis import HealthCheck, settings

import quantern

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--stress", type=int, default=24, help="random calls of each op")


def pytest_collection_modifyitems(items):
    fits = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    for item in items:
        if item.get_closest_marker("gpu") and not fits:
            item.add_marker(
                pytest.mark.skip(reason="needs a GPU of compute capability 8.0 or later")
            )


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"])
def any_dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def batch_invariant():
    quantern.set_batch_invariant(True)
    yield
    quantern.set_batch_invariant(False)
