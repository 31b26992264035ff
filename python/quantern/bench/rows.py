"""The contenders of the row-op families: Quantern, and plain torch under Inductor."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import quantern
from quantern._outputs import BLOCK
from quantern.bench import in_torch
from quantern.bench.cases import Case, hadamard_block
from quantern.bench.timing import Contender
from quantern.rows import Outputs

# The columns that a strided input leaves out of each row, as DeepSeek's rope does.
_GAP = 64
_MOST_EXPERTS = 8


class RowProblem:
    """Seeded operands for one case, and its prologue's result in FP32."""

    def __init__(self, case: Case, device: torch.device) -> None:
        tokens, self.width = case.shape
        prologue, _, self.kind = case.family.partition("quant_")
        self.prologue = prologue.rstrip("_")
        self.block = hadamard_block(self.prologue)
        generator = torch.Generator(device).manual_seed(0)
        normal = functools.partial(
            torch.randn, generator=generator, device=device, dtype=torch.bfloat16
        )

        columns = 2 * self.width if self.prologue.endswith(("silu", "gelu")) else self.width
        adds = self.prologue == "add_norm"
        self.operands = [normal(tokens, columns + (_GAP if self.prologue == "strided" else 0))]
        self.operands += [normal(tokens, columns)] * adds
        self.weight = normal(self.width)
        self.matrix = in_torch.hadamard_matrix(self.block or 1, device).bfloat16()
        # The experts are half full, so the masked op has the work of the plain one.
        experts = math.gcd(tokens, _MOST_EXPERTS)
        self.counts = torch.full((experts,), tokens // experts, dtype=torch.int32, device=device)
        self.expected = self._prologue_in_torch(
            *(operand.clone() for operand in self.operands)
        ).float()
        # FP8 rounds by 0.027, and BF16 by at most 0.004 each time.
        self.max_error = 0.04 if self.kind else 0.01
        self.bytes = tokens * (2 * columns * (1 + 2 * adds) + self.width * (1 if self.kind else 2))

    def values(self, out: Outputs) -> Tensor:
        if isinstance(out, Tensor):
            return out
        codes, scales = (
            part[:, : part.shape[1] // 2].flatten(0, 1) if part.dim() == 3 else part for part in out
        )
        if self.kind == "group":
            return in_torch.dequantize(codes, scales, 1, BLOCK)
        return codes.float() * scales

    def ours(self, overlap: quantern.Overlap) -> Contender:
        quantizer = {
            "group": quantern.PerGroup(),
            "token": quantern.PerToken(),
            "int8": quantern.PerToken(torch.int8),
            "tensor": quantern.PerTensor(),
            "static": quantern.Static(self.expected.new_tensor(in_torch.STATIC_SCALE)),
        }.get(self.kind)
        options: dict[str, Any] = {"quantizer": quantizer, "overlap": overlap}
        norm: Callable[..., Outputs] = functools.partial(
            quantern.rms_norm, weight=self.weight, **options
        )
        runs: dict[str, Callable[..., Outputs]] = {
            "": functools.partial(quantern.quantize_rows, **options),
            "strided": lambda x: quantern.quantize_rows(x[:, : self.width], **options),
            "norm": norm,
            "gemma_norm": functools.partial(norm, unit_offset=True),
            "add_norm": lambda x, residual: norm(x, residual=residual),
            "silu": functools.partial(quantern.silu_mul, **options),
            "masked_silu": functools.partial(quantern.silu_mul, counts=self.counts, **options),
            "gelu": functools.partial(quantern.gelu_mul, **options),
            f"hadamard{self.block}": lambda x: quantern.hadamard(
                x, self.block, out=None if self.kind else x, **options
            ),
        }
        operands = self.operands
        if self.prologue == "masked_silu":
            by_expert = operands[0].unflatten(0, (len(self.counts), -1))
            operands = [torch.cat([by_expert, torch.empty_like(by_expert)], 1)]
        return Contender(runs[self.prologue], operands, is_row_op=True)

    def peers(self) -> dict[str, Callable[[], Contender]]:
        def run(*operands: Tensor) -> Outputs:
            values = self._prologue_in_torch(*operands)
            return in_torch.quantize(values, self.kind) if self.kind else values

        if self.weight.is_cuda:
            return {"inductor": lambda: Contender(in_torch.compiled(run), self.operands, True)}
        return {"torch_eager": lambda: Contender(run, self.operands, True)}

    def _prologue_in_torch(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.prologue.endswith("norm"):
            weight = 1 + self.weight if self.prologue == "gemma_norm" else self.weight
            return in_torch.rms_norm(x if residual is None else residual.add_(x), weight)
        if self.prologue.endswith(("silu", "gelu")):
            return in_torch.gated(x, F.gelu if self.prologue == "gelu" else F.silu)
        return in_torch.rotate(x, self.matrix) if self.block else x[:, : self.width]
