"""Which GPUs there are, without starting CUDA or ROCm."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def gpus_variable() -> str:
    """Returns the name of the variable that chooses the GPUs. ROCm obeys CUDA's, unless its own is set."""
    return "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"


def visible_gpus() -> list[str]:
    if (chosen := os.environ.get(gpus_variable())) is not None:
        return _listed(chosen)
    if (chosen := os.environ.get("ROCR_VISIBLE_DEVICES")) is not None:  # HIP numbers these anew, from 0
        return [str(index) for index, _ in enumerate(_listed(chosen))]
    count = 0
    with suppress(OSError):
        count = sum(path.read_text().strip() != "0" for path in AMD_NODES.glob("*/gpu_id"))  # a CPU's is 0
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=True).stdout
        count = sum(line.startswith("GPU ") for line in listing.splitlines())
    return [str(index) for index in range(count)]


def _listed(chosen: str) -> list[str]:
    return [gpu.strip() for gpu in chosen.split(",") if gpu.strip() not in ("", "-1")]
