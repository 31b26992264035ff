"""The bits of the ops' `flags` argument. They mirror bindings/torch/options.h."""

import torch

POWER_OF_TWO_SCALES = 1 << 0
BATCH_INVARIANT = 1 << 1
EARLY_WEIGHTS = 1 << 2
EARLY_SUCCESSOR = 1 << 3
FLOAT16_OUTPUT = 1 << 4
FLOAT32_OUTPUT = 1 << 5
FP8_CODES = 1 << 6
INT8_CODES = 1 << 7
ZERO_POINTS = 1 << 8
STATIC_SCALES = 1 << 9
COLUMN_MAJOR_SCALES = 1 << 10
PADDED_SCALES = 1 << 11
PACKED_SCALES = 1 << 12
RMS_NORM = 1 << 13
UNIT_OFFSET = 1 << 14
SILU_MUL = 1 << 15
GELU_MUL = 1 << 16
GELU_TANH_MUL = 1 << 17
HADAMARD = 1 << 18
KEEP_VALUES = 1 << 19
ROUND_ONCE = 1 << 20
SIGMOID = 1 << 21
RENORMALIZE = 1 << 22
MASKED = 1 << 23
CAUSAL = 1 << 24
TRANSPOSED_WEIGHT = 1 << 25

OVERLAP = EARLY_WEIGHTS | EARLY_SUCCESSOR
GATED = SILU_MUL | GELU_MUL | GELU_TANH_MUL
PROLOGUE = RMS_NORM | GATED | HADAMARD
CODES = FP8_CODES | INT8_CODES

OUTPUT_DTYPES = {torch.bfloat16: 0, torch.float16: FLOAT16_OUTPUT, torch.float32: FLOAT32_OUTPUT}


def of_overlap(overlap: int) -> int:
    if overlap & ~OVERLAP:
        raise ValueError(f"overlap is {overlap}, expected a quantern.Overlap")
    return overlap + 0  # A plain integer, which is all that traced code may hold.


def output_dtype(flags: int) -> torch.dtype:
    if flags & FLOAT32_OUTPUT:
        return torch.float32
    return torch.float16 if flags & FLOAT16_OUTPUT else torch.bfloat16
