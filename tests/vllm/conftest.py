"""These tests need vLLM: `make test-vllm`. They run on a Hopper GPU if there is one."""

import os
import tempfile
from pathlib import Path

import pytest

_TESTS = Path(__file__).parents[1]
_CACHE = tempfile.TemporaryDirectory()
# Before vLLM is imported, here and in the processes that the tests start.
os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "TORCHINDUCTOR_VEC_ISA_OK": "0",  # Scalar C++ compiles several times as fast.
    "HF_HUB_OFFLINE": "1",
    "VLLM_CACHE_ROOT": _CACHE.name,
    "PYTHONPATH": os.pathsep.join(
        [str(_TESTS / "vllm"), str(_TESTS / "python"), *filter(None, [os.getenv("PYTHONPATH")])]
    ),
}


def pytest_configure():
    pytest.MonkeyPatch().syspath_prepend(_TESTS / "python")


def pytest_runtest_setup(item):
    import torch

    torch.manual_seed(0)
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    import harness

    with harness.ranks(0, 1, tmp_path_factory.mktemp("ranks") / "store"):
        yield
