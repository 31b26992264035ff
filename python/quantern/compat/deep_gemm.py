"""DeepGEMM's FP8 GEMMs. An operand is a pair of codes and FP32 scales."""

from collections.abc import Sequence

from torch import Tensor

import quantern

__all__ = [
    "fp8_gemm_nt",
    "fp8_m_grouped_gemm_nt_masked",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
]

Operand = tuple[Tensor, Tensor]


def _check_recipe(recipe: Sequence[int] | None) -> None:
    if recipe is not None and tuple(recipe) != (1, 128, 128):
        raise ValueError(f"recipe is {recipe}, expected None or (1, 128, 128)")


def fp8_gemm_nt(
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    *,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    if c is not None:
        raise ValueError("c is given, expected None: the product is not accumulated")
    _check_recipe(recipe)
    quantern.block_fp8_gemm(*a, *b, out=d)


def m_grouped_fp8_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Sequence[int] | None = None,
    *,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    _check_recipe(recipe)
    quantern.grouped_gemm(*a, *b, grouped_layout, out=d)


def m_grouped_fp8_gemm_nt_masked(
    a: Operand,
    b: Operand,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Sequence[int] | None = None,
    *,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    _check_recipe(recipe)
    quantern.masked_grouped_gemm(*a, *b, masked_m, expected_m=expected_m, out=d)


# Its earlier name, which vLLM uses.
fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
