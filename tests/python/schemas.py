import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tensors import bits


class Recorder(TorchDispatchMode):
    """Notes the calls of Quantern's ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "quantern":
            self.calls.append((op, arguments))
        return op(*arguments, **keywords or {})


def assert_schema_and_fake_hold(op, arguments):
    """The fake gives the real shapes and strides, and exactly the declared arguments change."""
    # opcheck's own schema test cannot compare FP8 tensors.
    torch.library.opcheck(op, arguments, test_utils="test_faketensor")
    before = [value.clone() if torch.is_tensor(value) else None for value in arguments]
    op(*arguments)
    for declared, old, new in zip(op._schema.arguments, before, arguments, strict=True):
        if old is not None:
            assert torch.equal(bits(old), bits(new)) == (declared.alias_info is None)


def assert_passes_opcheck(op, arguments):
    """Its schema test cannot compare FP8 tensors or NaN, so inputs are compared here, as bits."""
    checks = ("test_faketensor", "test_autograd_registration", "test_aot_dispatch_dynamic")
    torch.library.opcheck(op, arguments, test_utils=checks)
    inputs = [
        value
        for declared, value in zip(op._schema.arguments, arguments, strict=True)
        if torch.is_tensor(value) and not declared.is_write
    ]
    before = [bits(value).clone() for value in inputs]
    op(*arguments)
    assert all(map(torch.equal, before, map(bits, inputs)))
