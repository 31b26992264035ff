"""The prologues in float64, each with a bound on the error of every element."""

import math

import torch

_FP32_STEP = 2**-23


def assert_within(out, expected, bound):
    assert out.shape == expected.shape
    wrong = ~((out.double() - expected).abs() <= bound)
    assert not wrong.any(), f"{wrong.sum()} elements are off, first {wrong.nonzero()[0].tolist()}"


def _rounding(dtype, values):
    """Half a step at most, also among the subnormals."""
    info = torch.finfo(dtype)
    return 0.501 * info.eps * values.abs().clamp(min=info.tiny)


def rms_norm(x, weight=None, eps=1e-6, unit_offset=False):
    units = x.double() * (x.double().square().mean(-1, keepdim=True) + eps).rsqrt()
    factors = torch.ones_like(units) if weight is None else weight.double() + unit_offset
    expected = units * factors
    bound = _rounding(x.dtype, expected) + 8 * _FP32_STEP * expected.abs()
    if weight is not None and not unit_offset:
        bound += 1.01 * _rounding(x.dtype, units) * factors.abs()
    return expected, bound


def gated(x, activation):
    gate, up = x.double().tensor_split(2, -1)
    if activation == "gelu":
        share = torch.erfc(-gate / math.sqrt(2)) / 2
        share_error = _FP32_STEP  # 1 + erf cancels, as it does in torch.
    else:
        power = gate
        if activation == "gelu_tanh":
            power = math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)
        share = power.sigmoid()
        # The exponential magnifies the rounding of its argument, and flushes to zero.
        share_error = (4 + 3 * (1 - share) * power.abs()) * _FP32_STEP * share + 2**-125
    active = gate * share
    error = gate.abs() * share_error + _rounding(x.dtype, active)
    return active * up, 1.01 * error * up.abs() + _rounding(x.dtype, active * up)


def _paley_12():
    symbol = [0, 1, -1, -1, 1]
    conference = [[0] + [1] * 5] + [[1] + [symbol[(i - j) % 5] for j in range(5)] for i in range(5)]
    off_diagonal = torch.kron(torch.tensor(conference), torch.tensor([[1, 1], [1, -1]]))
    return off_diagonal + torch.kron(torch.eye(6), torch.tensor([[1, -1], [-1, -1]]))


def _williamson(*first_rows):
    signs = [torch.tensor([1 if sign == "+" else -1 for sign in row]) for row in first_rows]
    a, b, c, d = (torch.stack([row.roll(i) for i in range(len(row))]) for row in signs)
    blocks = [[a, b, c, d], [-b, a, -d, c], [-c, d, a, -b], [-d, -c, b, a]]
    return torch.cat([torch.cat(row, 1) for row in blocks])


def _sylvester(order):
    return torch.tensor([[(-1) ** (i & j).bit_count() for j in range(order)] for i in range(order)])


OUTER_MATRICES = {
    1: torch.ones(1, 1),
    12: _paley_12(),
    20: _williamson("+----", "+----", "++--+", "+-++-"),
    28: _williamson("+------", "++----+", "+-+--+-", "+--++--"),
}


def hadamard(x, block, scale=None):
    outer = next(m for m in OUTER_MATRICES if block % m == 0 and (block // m).bit_count() == 1)
    inner = block // outer
    low = min(inner, 128)
    factors = [
        m.to(x.device).double()
        for m in (OUTER_MATRICES[outer], _sylvester(inner // low), _sylvester(low))
    ]
    blocks = x.double().unflatten(-1, (x.shape[-1] // block, outer, inner // low, low))
    scale = block**-0.5 if scale is None else scale
    product = torch.einsum("ai,...ijk->...ajk", factors[0], factors[1] @ blocks @ factors[2])
    expected = scale * product.flatten(-4)
    # The roundings of one level of FP32 sums add up to less than a step of the block's norm.
    norms = blocks.square().sum((-3, -2, -1), keepdim=True).sqrt().expand_as(blocks).flatten(-4)
    sums = (inner.bit_length() + outer) * _FP32_STEP * abs(scale) * norms
    return expected, _rounding(x.dtype, expected) + _FP32_STEP * expected.abs() + sums
