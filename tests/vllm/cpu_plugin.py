"""vLLM's CUDA build never selects the CPU. It finds this hook through the dist-info beside it."""

import torch


def select():
    return None if torch.cuda.is_available() else "cpu_platform.TestPlatform"
