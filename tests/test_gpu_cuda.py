"""Raw CUDA kernels on a real NVIDIA GPU."""

import pytest
from support import culprits

from kbisect import CudaKernel
from kbisect.analyses.sanitize.child import find_sanitizer

pytestmark = pytest.mark.gpu

FAULTS = {
    "leakyrelu": ("i < count", "i <= count"),
    "gelu": ("0.70710678f", "0.707f"),
    "sigmoid": ("i < count", "i < count - 1"),
    "logsoftmax": ("peak = -INFINITY", "peak = 0.0f"),
    "matmul_mk": ("first + x < k", "true"),
    "matmul_ta": ("tile * TILE < k", "(tile + 1) * TILE <= k"),
    "mean": ("sum / columns", "sum / (columns + 1)"),
    "max": (" || a != a", ""),
    "rmsnorm": (" + eps", ""),
}


def test_the_gate_passes_all_nine_and_fails_each_with_a_fault(project):
    result = project.json("validate")
    assert [row["detail"] for row in result["validation"]] == [""] * 9
    assert result["exit"] == 0
    files = [
        project.write(f"{name}.cu", CudaKernel.shipped(name).text.replace(*fault)) for name, fault in FAULTS.items()
    ]
    result = project.json("validate", *files)
    assert (result["exit"], [row["passed"] for row in result["validation"]]) == (1, [False] * 9)
    assert "compile_error" not in [row["status"] for row in result["validation"]]


def test_the_gate_fails_a_kernel_that_multiplies_unwritten_shared_memory_by_zero(project):
    stale = CudaKernel.shipped("matmul_ta").text.replace("of_b[down][across] = 0.0f;", "")
    (row,) = project.json("validate", project.write("matmul_ta.cu", stale))["validation"]
    # The other suites are deep enough that their first tile writes all of it.
    assert [suite["suite"] for suite in row["suites"] if suite["status"] != "pass"] == ["thin", "wide"]


@pytest.mark.skipif(not find_sanitizer(), reason="needs compute-sanitizer")
def test_every_suite_runs_after_a_device_fault_and_the_sanitizer_names_the_line(project):
    wild = project.write(
        "gelu.cu", CudaKernel.shipped("gelu").text.replace("y[i] =", "y[count == 1 ? 1LL << 40 : i] =")
    )
    result = project.json("validate", wild, "--sanitize")
    statuses = [suite["status"] for suite in result["validation"][0]["suites"]]
    assert statuses == ["pass", "pass", "exception", "pass", "pass", "pass", "pass"]
    said = result["findings"][0]["sanitizer"]
    assert ("gelu<float>" in said.get("kernel", ""), said.get("file"), said.get("line")) == (True, "gelu.cu", 7), said


def test_in_a_hunt_on_the_current_stream(project):
    project.hunt("""
        rmsnorm, gelu = map(kbisect.CudaKernel.shipped, ("rmsnorm", "gelu"))
        reverse = kbisect.CudaKernel(
            '''extern __shared__ float row[];
            extern "C" __global__ void reverse(const float* x, float* y, int n) {
                for (int i = threadIdx.x; i < n; i += blockDim.x) row[i] = x[blockIdx.x * n + i];
                __syncthreads();
                for (int i = threadIdx.x; i < n; i += blockDim.x) y[blockIdx.x * n + i] = row[n - 1 - i];
            }''', "reverse", lambda x, y: kbisect.Launch(len(x), 128, (x, y, x.shape[1]), shared=100_000),
            lambda x: x.flip(1), guarded=False)
        class Flip(nn.Module):
            def forward(self, x): return x.flip(1)
        hunt = kbisect.Hunt(
            lambda: nn.Sequential(Flip(), nn.RMSNorm(300, 1e-5), nn.GELU(), nn.RMSNorm(300, 0.1), nn.GELU()),
            lambda: torch.randn(9, 300), device="cuda",
            changes=[kbisect.Replace(nn.RMSNorm, rmsnorm), kbisect.Replace(nn.GELU, gelu),
                     kbisect.Replace(Flip, reverse)])
    """)
    assert culprits(project.json("run", "hunt.py", "--shrink=2")) == [["rmsnorm@3"]]
    assert project.json("repro")["needs"] == "the kernel and the model's classes"


def test_a_launch_waits_its_turn_on_a_side_stream_and_a_bad_one_is_an_error(project):
    project.hunt("""
        from dataclasses import replace
        gelu = replace(kbisect.CudaKernel.shipped("gelu"), guarded=False)
        def test():
            with torch.cuda.stream(torch.cuda.Stream()):
                x = torch.zeros(999, device="cuda")
                gelu(x)
                torch.cuda._sleep(200_000_000)
                y = gelu(x.fill_(2))
                if ON: replace(gelu, launch=lambda x, y: kbisect.Launch(1, 512, (x, y, 1)))(x)
                return torch.allclose(y, nn.functional.gelu(x))
        hunt = kbisect.Hunt(test=test, changes=toggles(1))
    """)
    (finding,) = project.json("run", "hunt.py")["findings"]
    assert (finding["kind"], "CUDA_ERROR" in finding["detail"]) == ("culprit", True)
