"""Operands of the scaled and unquantized GEMMs, and their contract in float64."""

from dataclasses import dataclass

import torch

import quantern
from reference import FP8, assert_near_product

LIMITS = {FP8: 0.0022, torch.int8: 0.0019, torch.bfloat16: 0.0019, torch.float16: 0.0019}
# The code dtype, and whether the input's scale is static and has a zero point.
SCHEMES = {
    "fp8": (FP8, False, False),
    "fp8 static": (FP8, True, False),
    "int8": (torch.int8, False, False),
    "int8 static": (torch.int8, True, False),
    "int8 zero points": (torch.int8, False, True),
    "int8 static zero point": (torch.int8, True, True),
}


def codes(shape, dtype, device):
    if dtype == torch.int8:
        return torch.randint(-128, 128, shape, dtype=dtype, device=device)
    return (100 * torch.randn(shape, device=device)).clamp(-448, 448).to(FP8)


def scales(shape, device):
    """They vary, so that a misplaced one shows."""
    return 1e-3 * 2 ** (2 * torch.rand(shape, device=device))


@dataclass
class Gemm:
    a: torch.Tensor
    a_scale: torch.Tensor
    weight: torch.Tensor
    weight_scale: torch.Tensor
    a_zero_point: torch.Tensor | None = None

    def run(self, bias=None, **options):
        if self.a_zero_point is not None:
            options |= {
                "a_zero_point": self.a_zero_point,
                "weight_sums": quantern.weight_sums(self.weight),
            }
        return quantern.scaled_gemm(
            self.a, self.a_scale, self.weight, self.weight_scale, bias, **options
        )

    def check(self, out, bias=None):
        centered = self.a.double() - (
            0 if self.a_zero_point is None else self.a_zero_point.double()
        )
        weight = self.weight.double() * self.weight_scale.double().reshape(-1, 1)
        return assert_product(out, centered * self.a_scale.double(), weight, bias, self.a.dtype)


def random_gemm(
    tokens, channels, width, device, dtype=FP8, per_token=True, per_channel=True, zero_points=False
):
    shape = (tokens, 1) if per_token else (1,)
    zeros = torch.randint(-128, 128, shape, dtype=torch.int32, device=device)
    return Gemm(
        codes((tokens, width), dtype, device),
        scales(shape, device),
        codes((channels, width), dtype, device),
        scales((channels, 1) if per_channel else (1,), device),
        zeros if zero_points and dtype == torch.int8 else None,
    )


def random_layer(channels, width, device, scheme, bias_dtype=None):
    dtype, static, zero_points = SCHEMES[scheme]
    return quantern.nn.ScaledLinear.from_quantized(
        codes((channels, width), dtype, device),
        0.1 * scales((channels, 1), device),
        bias_dtype and torch.randn(channels, dtype=bias_dtype, device=device),
        input_scale=torch.tensor([0.03 if dtype == FP8 else 0.07], device=device)
        if static
        else None,
        input_zero_point=torch.tensor([-9], device=device) if static and zero_points else None,
        zero_points=zero_points,
    )


def as_gemm(layer, x):
    """The layer's work, with the quantizer as an op of its own."""
    quantizer = quantern.PerToken(layer.code_dtype, zero_points=layer.zero_points)
    if layer.static:
        quantizer = quantern.Static(
            layer.input_scale, layer.code_dtype, zero_points=layer.input_zero_point
        )
    a, scale, *zero_points = quantern.quantize_rows(x, quantizer)
    return Gemm(a, scale, layer.weight, layer.weight_scale, *zero_points)


def assert_product(out, x, weight, bias=None, kind=None):
    """Only FP8 sums lose more than FP32's rounding. Returns the relative L2 error."""
    kind = kind or x.dtype
    relative = assert_near_product(out, x, weight, bias, 2 ** (-10 if kind == FP8 else -19))
    assert relative < LIMITS[kind] or out.numel() < 4000
    return relative
