"""What to time, and the peer times recorded for it."""

import csv
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

# (N, K) of layers in Qwen3-8B, Qwen3-30B-A3B and, split 8 ways, DeepSeek-V3.
LAYERS = (
    (6144, 4096),
    (4096, 4096),
    (24576, 4096),
    (4096, 12288),
    (5120, 2048),
    (2048, 4096),
    (2112, 7168),
    (3072, 1536),
    (7168, 2048),
    (576, 7168),
)


Shape = tuple[int, ...]

GEMMS, WEIGHT_ONLY, ROW_OPS, CHAINS = "Block FP8", "Weight-only", "Row ops", "Decoder layer"
SCALED, EXPERTS, ATTENTION = "Scaled and unquantized", "Mixture of experts", "MLA decode"
_SHAPE_FORMS = {
    **dict.fromkeys((GEMMS, SCALED, WEIGHT_ONLY), ("MxNxK",)),
    ROW_OPS: ("MxK",),
    CHAINS: ("M",),
    EXPERTS: ("M", "MxHxI"),
    ATTENTION: ("BxHxL",),
}


@dataclass(frozen=True)
class Family:
    """An op, with its standard cases: each token count at each size."""

    topic: str  # A key of _SHAPE_FORMS.
    label: str  # Families with the same one are charted together. It may quote the shape.
    tokens: tuple[int, ...] = (1, 16, 256, 8192)
    sizes: tuple[Shape, ...] = ()
    further_shapes: tuple[Shape, ...] = ()

    @property
    def shapes(self) -> list[Shape]:
        return [*self.further_shapes, *((m, *size) for m in self.tokens for size in self.sizes)]


_HIDDEN = ((4096,), (7168,))

# A row op's family is named after its prologue and its quantizer. Those with sizes have recorded
# peers.
FAMILIES = {
    "block_linear": Family(GEMMS, "linear", (1, 16, 64), LAYERS),
    "block_gemm": Family(GEMMS, "GEMM", (1, 16, 64, 256, 4096), LAYERS),
    "fp8_gemm": Family(SCALED, "FP8", (1, 16, 64, 256, 4096), LAYERS),
    "int8_gemm": Family(SCALED, "INT8", (1, 16, 64, 256, 4096), LAYERS),
    "bf16_gemm": Family(SCALED, "BF16", (1, 16, 64, 256, 4096), LAYERS),
    **dict.fromkeys(("fp8_linear", "fp8_static_linear", "int8_linear"), Family(SCALED, "linear")),
    "w4a16": Family(WEIGHT_ONLY, "4-bit", (1, 16, 64, 256, 4096), LAYERS[:6]),
    "w8a16": Family(WEIGHT_ONLY, "8-bit", (1, 16, 64, 256, 4096), LAYERS[:6]),
    **dict.fromkeys(
        ("w4a16_fp16", "w4a16_fp16_scales", "w4a16_group32", "w4a16_act_order", "awq_direct"),
        Family(WEIGHT_ONLY, "4-bit"),
    ),
    **dict.fromkeys(
        ("w8a16_group128", "fp8a16_channel", "fp8a16_block"), Family(WEIGHT_ONLY, "8-bit")
    ),
    "moe": Family(EXPERTS, "Qwen3-30B-A3B", (1, 16, 64, 256, 4096), ((),)),
    **dict.fromkeys(
        ("moe_skewed", "moe_deepseek", "moe_channel", "moe_w4a16"), Family(EXPERTS, "layer")
    ),
    "mla": Family(
        ATTENTION,
        "{1} heads",
        (8, 32, 128),
        ((16, 4096), (128, 4096)),
        tuple((1, heads, length) for heads in (16, 128) for length in (1024, 8192, 65536)),
    ),
    **dict.fromkeys(
        (
            "mla_fp8",
            "mla_mixed",
            "mla_2_tokens",
            "mla_4_tokens",
            "mla_page16",
            "mla_page1",
            "mla_long_table",
        ),
        Family(ATTENTION, "{1} heads"),
    ),
    "decoder_chain": Family(CHAINS, "Qwen3-8B", (1, 16, 64, 256), ((),)),
    **dict.fromkeys(
        ("quant_group", "quant_token", "quant_int8"), Family(ROW_OPS, "quantize", sizes=_HIDDEN)
    ),
    **dict.fromkeys(
        ("norm_quant_group", "add_norm_quant_group", "add_norm_quant_token", "silu_quant_group"),
        Family(ROW_OPS, "fused", sizes=_HIDDEN),
    ),
    **dict.fromkeys(("hadamard128", "hadamard4096"), Family(ROW_OPS, "Hadamard", sizes=((4096,),))),
    **dict.fromkeys(
        ("quant_static", "quant_tensor", "strided_quant_group"), Family(ROW_OPS, "quantize")
    ),
    **dict.fromkeys(("norm", "add_norm", "silu"), Family(ROW_OPS, "prologue")),
    **dict.fromkeys(
        (
            "gemma_norm_quant_group",
            "gelu_quant_group",
            "masked_silu_quant_group",
            "hadamard128_quant_group",
        ),
        Family(ROW_OPS, "fused"),
    ),
}


def parse_shape(text: str) -> Shape:
    plain = text.strip().lower()
    if not re.fullmatch(r"[1-9][0-9]*(x[1-9][0-9]*){0,2}", plain):
        raise ValueError(
            f"shape is {text!r}, expected positive MxNxK, MxK or M, such as 16x4096x4096"
        )
    shape = tuple(map(int, plain.split("x")))
    if len(shape) == 3 and shape[2] % 16:
        raise ValueError(f"shape is {text!r}, expected K to be a multiple of 16")
    return shape


@dataclass(frozen=True)
class Case:
    family: str
    shape: Shape

    def recorded_peer(self) -> tuple[float, str] | None:
        """The microseconds and name of the fastest peer on an H100, if this case was recorded."""
        rows = [row for row in _recorded() if (row["family"], row["case"]) == self.key]
        return min(((float(row["us"]), row["peer"]) for row in rows), default=None)

    @property
    def rows(self) -> int:
        """Of the case's products: its tokens, or in attention all its heads."""
        return self.shape[0] * (self.shape[1] if FAMILIES[self.family].topic == ATTENTION else 1)

    @property
    def key(self) -> tuple[str, str]:
        if FAMILIES[self.family].topic == ATTENTION:
            return self.family, "h{1}_b{0}_l{2}".format(*self.shape)
        return self.family, "x".join(map(str, self.shape))


def select_cases(names: Sequence[str], shapes: Sequence[Shape]) -> list[Case]:
    """By default every family that has standard cases, at those. A shape goes to those it fits."""
    for name in names:
        if name not in FAMILIES:
            raise ValueError(f"family is {name!r}, expected one of {', '.join(FAMILIES)}")
    cases = []
    for name in names or [name for name, family in FAMILIES.items() if family.sizes]:
        family = FAMILIES[name]
        fitting = [
            shape
            for shape in shapes or family.shapes
            if _fits(name, shape, bool(names) or not shapes)
        ]
        if names and not fitting:
            form = _SHAPE_FORMS[family.topic][0] + " of whole blocks" * bool(hadamard_block(name))
            raise ValueError(f"{name} has no case, expected --shapes such as {form}")
        cases += [Case(name, shape) for shape in fitting]
    return cases


def hadamard_block(name: str) -> int | None:
    match = re.match(r"hadamard([0-9]+)", name)
    return int(match[1]) if match else None


def _fits(name: str, shape: Shape, in_any_form: bool) -> bool:
    """Unless a family is named, a shape is MxNxK, MxK or M."""
    forms = _SHAPE_FORMS[FAMILIES[name].topic]
    dimensions = [
        len(form.split("x")) for form in forms if in_any_form or form in ("MxNxK", "MxK", "M")
    ]
    return len(shape) in dimensions and shape[-1] % (hadamard_block(name) or 1) == 0


@functools.cache
def _recorded() -> list[dict[str, str]]:
    table = resources.files("quantern.bench") / "peers-h100.csv"
    return list(csv.DictReader(table.read_text(encoding="utf-8").splitlines()))
