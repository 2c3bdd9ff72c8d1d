"""What Liger and flash-linear-attention need to run in Triton's interpreter, with no GPU. Import it before them."""

import contextlib
import types

import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.autotuner import Autotuner

# The interpreter has no libdevice, and nothing to time a config with: an autotuner takes its first config.
libdevice.rsqrt = lambda x: tl.rsqrt(x)
libdevice.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
Autotuner._bench = lambda *args, **kwargs: [1.0, 1.0, 1.0]

# The libraries look for a device, select it, and ask how many multiprocessors it has.
torch.hip = types.SimpleNamespace(is_available=lambda: False)
torch.cpu.device = lambda index: contextlib.nullcontext()
torch.cuda.get_device_properties = lambda device=None: types.SimpleNamespace(multi_processor_count=1)
