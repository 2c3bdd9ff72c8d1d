"""A CudaKernel whose threads run one after another on the CPU, so that the gate and its mutants are tested in CI.

NVRTC still compiles it. It suits only kernels without shared memory, barriers or shuffles.
"""

import ctypes
import dataclasses
import functools
import subprocess
import tempfile

import numpy as np

from kbisect import CudaKernel
from kbisect.workloads.cuda.launch import typed_arguments

HOST = """
#define __global__
struct { unsigned x, y; } threadIdx, blockIdx, blockDim, gridDim;
float rounded(float x, int lost) { union { float f; int i; } u = {x}; u.i = u.i >> lost << lost; return u.f; }
#define as_tf32(x) rounded(x, 13)
#define as_bf16(x) rounded(x, 16)
%s
extern "C" void run(unsigned grid, unsigned block, %s) {
    gridDim = {grid, 1}, blockDim = {block, 1};
    for (blockIdx.x = 0; blockIdx.x < grid; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < block; ++threadIdx.x) %s(%s);
}
"""


@dataclasses.dataclass(frozen=True, eq=False)
class OnCpu(CudaKernel):
    device_type = "cpu"

    @functools.cached_property
    def library(self):
        types = self.binary.parameters[self.entry]
        names = [f"p{place}" for place in range(len(types))]
        text = HOST % (self.text, ", ".join(map("{} {}".format, types, names)), self.entry, ", ".join(names))
        with tempfile.TemporaryDirectory() as folder:
            command = ["g++", "-shared", "-fPIC", "-nostdlib", "-x", "c++", "-", "-o", f"{folder}/kernel.so"]
            subprocess.run(command, input=text, text=True, check=True)
            return ctypes.CDLL(f"{folder}/kernel.so")

    def start(self, entry, launch):
        typed = typed_arguments(entry, self.binary.parameters[entry], launch.args)
        arguments = [
            np.ctypeslib.as_ctypes_type(each.dtype)(each) if isinstance(each, np.generic) else ctypes.c_void_p(each)
            for each in typed
        ]
        self.library.run(launch.grid, launch.block, *arguments)
