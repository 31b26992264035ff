"""Checks, then times, every contender of a case."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from quantern.bench.attention import AttentionProblem
from quantern.bench.block_fp8 import GemmProblem
from quantern.bench.cases import (
    ATTENTION,
    CHAINS,
    EXPERTS,
    FAMILIES,
    GEMMS,
    ROW_OPS,
    SCALED,
    WEIGHT_ONLY,
    Case,
)
from quantern.bench.decoder import DecoderProblem
from quantern.bench.experts import ExpertProblem
from quantern.bench.rows import RowProblem
from quantern.bench.scaled import ScaledProblem
from quantern.bench.timing import Contender, microseconds
from quantern.bench.weight_only import WeightOnlyProblem
from quantern.options import Overlap


class Problem(Protocol):
    """Seeded operands for one case, and its result in FP32."""

    max_error: float
    expected: Tensor
    bytes: int

    def values(self, out: Any) -> Tensor: ...
    def ours(self, overlap: Overlap) -> Contender: ...
    def peers(self) -> dict[str, Callable[[], Contender]]: ...


_PROBLEMS: dict[str, Callable[[Case, torch.device], Problem]] = {
    GEMMS: GemmProblem,
    SCALED: ScaledProblem,
    WEIGHT_ONLY: WeightOnlyProblem,
    ROW_OPS: RowProblem,
    EXPERTS: ExpertProblem,
    ATTENTION: AttentionProblem,
    CHAINS: DecoderProblem,
}


class WrongResultError(RuntimeError):
    pass


@dataclass
class Result:
    case: Case
    bytes: int  # That the op must read and write.
    us_default: float
    us_chained: float
    us_peers: dict[str, float] = field(default_factory=dict)
    # Why a peer has no time.
    failures: dict[str, str] = field(default_factory=dict)


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def relative_error(out: Tensor, expected: Tensor) -> float:
    return float((out.float() - expected).norm() / expected.norm())


@torch.no_grad()
def measure(case: Case, device: torch.device, with_peers: bool = True) -> Result:
    problem = _PROBLEMS[FAMILIES[case.family].topic](case, device)

    def checked_time(contender: Contender) -> float:
        # Some ops work in place.
        contender = replace(contender, operands=[operand.clone() for operand in contender.operands])
        if device.type == "cuda":
            torch.cuda.synchronize()  # A chained call takes the weights as final.
        out = contender.run(*contender.operands)
        if device.type == "cuda":
            torch.cuda.synchronize()  # And it expects no foreign kernel right behind it.
        error = relative_error(problem.values(out), problem.expected)
        if not error < problem.max_error:
            raise WrongResultError(f"{' '.join(case.key)} is wrong, with an error of {error:.3g}")
        return microseconds(contender, case.rows) / contender.repeats

    default, chained = (
        checked_time(problem.ours(mode)) for mode in (Overlap.NONE, Overlap.CHAINED)
    )
    result = Result(case, problem.bytes, default, chained)
    for name, make_contender in problem.peers().items() if with_peers else ():
        try:
            result.us_peers[name] = checked_time(make_contender())
        except (RuntimeError, ValueError, ImportError, AssertionError) as error:
            result.failures[name] = str(error).partition("\n")[0]
    return result
