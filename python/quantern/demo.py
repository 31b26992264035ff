"""`quantern demo`: Fp8BlockLinear beside torch's BF16 layer, on the shapes of Qwen3-8B."""

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor

from quantern.bench.measure import device_name, relative_error
from quantern.bench.timing import Contender, microseconds
from quantern.nn import Fp8BlockLinear

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_PROMPT = "Why is the sky blue?"
_LAYERS = {"q, k, v": (6144, 4096), "output": (4096, 4096), "down": (4096, 12288)}


def _time(layer: torch.nn.Module, x: Tensor) -> tuple[float, float]:
    """Microseconds per call, and the gigabytes of weights per second that this means."""
    state = layer.state_dict()

    def run(*weights: Tensor) -> Tensor:
        out: Tensor = torch.func.functional_call(layer, dict(zip(state, weights, strict=True)), x)
        return out

    time = microseconds(Contender(run, list(state.values())), len(x))
    return time, sum(weight.nbytes for weight in state.values()) / time / 1e3


@torch.no_grad()
def run_demo(device: torch.device, console: Console) -> None:
    on_gpu = device.type == "cuda"
    if not on_gpu:
        console.print("No GPU: this runs the CPU backend, which is for testing and not for speed.")
    table = Table("layer", "N x K", title=f"Fp8BlockLinear on {device_name(device)}", box=None)
    for heading in ("tokens", "error", "µs", "GB/s", "BF16 µs", "BF16 GB/s"):
        table.add_column(heading, justify="right")

    torch.manual_seed(0)
    for name, (channels, features) in _LAYERS.items():
        plain = torch.nn.Linear(features, channels, bias=False, device=device, dtype=torch.bfloat16)
        quantized = Fp8BlockLinear.from_linear(plain)
        for tokens in (1, 16, 256, 4096) if on_gpu else (1, 16):
            x = torch.randn(tokens, features, device=device, dtype=torch.bfloat16)
            error = relative_error(quantized(x), plain(x).float())
            figures = (f"{figure:,.1f}" for figure in (*_time(quantized, x), *_time(plain, x)))
            table.add_row(name, f"{channels} x {features}", str(tokens), f"{error:.3f}", *figures)
    console.print(table)
    console.print(
        "The error is the relative L2 distance from the BF16 layer: what FP8 itself costs."
    )
