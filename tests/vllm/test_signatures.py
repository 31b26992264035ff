import ast
import inspect
from pathlib import Path

import pytest
from vllm import _custom_ops
from vllm.model_executor.layers.quantization.utils import fp8_utils

from quantern.compat import flash_mla, vllm

# Since 0.26, vLLM has dropped these functions and added these arguments.
DROPPED = {"allspark_repack_weight", "allspark_w8a16_gemm"}
ADDED = {"enable_pdl", "skip_scale"}


def _parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", vllm.__all__)
def test_an_adapter_has_vllms_signature(name):
    module = fp8_utils if name == "per_token_group_quant_fp8" else _custom_ops
    if name in DROPPED and not hasattr(module, name):
        pytest.skip("this vLLM no longer has AllSpark")
    ours, theirs = _parameters(getattr(vllm, name)), _parameters(getattr(module, name))
    assert ours[: len(theirs)] == theirs
    assert {parameter[0] for parameter in ours[len(theirs) :]} <= ADDED


def test_flash_mla_lacks_only_later_optional_arguments():
    # Importing it would need a CUDA driver.
    path = Path(_custom_ops.__file__).parent / "third_party/flashmla/flash_mla_interface.py"
    name = "flash_mla_with_kvcache"
    (theirs,) = (n.args for n in ast.parse(path.read_text()).body if getattr(n, "name", "") == name)
    defaults = [inspect.Parameter.empty] * (len(theirs.args) - len(theirs.defaults))
    defaults += map(ast.literal_eval, theirs.defaults)
    expected = list(zip((argument.arg for argument in theirs.args), defaults, strict=True))
    ours = [(name, default) for name, _, default in _parameters(getattr(flash_mla, name))]
    assert ours == expected[: len(ours)]
    assert inspect.Parameter.empty not in defaults[len(ours) :]
