"""What the GPU under test can do."""

import os

import pytest
import torch

_FORCED = os.environ.get("QUANTERN_FORCE_PORTABLE") == "1"
_CAPABILITY = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)

only_hopper = pytest.mark.skipif(
    _FORCED or _CAPABILITY != (9, 0), reason="holds only for Hopper's kernels"
)
# The others have 99 KB of shared memory for a CTA.
LARGEST_HADAMARD = 32768 if not _FORCED and _CAPABILITY[1] == 0 and _CAPABILITY[0] < 12 else 24576
