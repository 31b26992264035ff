"""`quantern info`: the build, the cards, and what will run on them."""

import os
from importlib import metadata

import torch

import quantern
from quantern._library import ops


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _verdict(device: torch.device) -> str:
    """From a real call, which makes every check that a model's calls will."""
    try:
        quantern.quantize_group_fp8(torch.ones(1, 128, device=device))[1].item()
    except RuntimeError as error:
        return f"cannot run: {str(error).splitlines()[0]}"
    forced = os.environ.get("QUANTERN_FORCE_PORTABLE") == "1"
    is_hopper = torch.cuda.get_device_capability(device) == (9, 0) and not forced
    return f"runs the {'Hopper' if is_hopper else 'portable'} kernels"


def print_info() -> None:
    architectures = ops.gpu_architectures()
    backends = f"kernels for {architectures} and " * bool(architectures) + "the CPU backend"
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    print(f"Quantern    {_version('quantern')}, built with {backends}")
    print(f"torch       {torch.__version__}, with {cuda}")
    print(f"Optional    transformers {_version('transformers')}, vllm {_version('vllm')}")
    print(f"cpu         {torch.get_num_threads()} threads: runs the CPU backend, for small models")
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        facts = f"{card.name}, {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GiB"
        print(f"{f'cuda:{index}':12}{facts}: {_verdict(torch.device('cuda', index))}")
    if not torch.cuda.device_count():
        print("cuda        torch finds no GPU")
