"""Which GPUs there are, without starting CUDA."""

import os
import subprocess
from contextlib import suppress


def visible_gpus() -> list[str]:
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in chosen.split(",") if gpu.strip() not in ("", "-1")]
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=True).stdout
        return [str(index) for index in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]
    return []
