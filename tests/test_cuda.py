"""Raw CUDA kernels, as far as no GPU is needed: compiling, mutating, the gate's machinery and the scores."""

import pytest
import torch
from support import ROOT

from kbisect import CudaKernel, Launch
from kbisect.analyses.sanitize.child import first_fault, verdict_on
from kbisect.process.gpus import visible_gpus
from kbisect.workloads.cuda.mutants import mutants_of
from kbisect.workloads.cuda.parent import fewest_suites
from kbisect.workloads.cuda.shipped import SHIPPED

SOURCE = """
__global__ void scale(const float* x, float* y, int count, float factor) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        y[i] = x[i] > 0.0f ? x[i] * factor : 0.0f;  // a + b is no code
    }
}
"""
DECLARATION = f"""
    sys.path.append({str(ROOT / "tests")!r})
    from on_cpu import OnCpu
    suites = {{"positive": lambda: torch.rand(64), "signed": lambda: torch.randn(101), "one": lambda: torch.ones(1)}}
    scale = OnCpu("scale.cu", "scale", lambda x, y: kbisect.Launch(2, 16, (x, y, x.numel(), 3)), lambda x: 3 * x.relu(),
                  suites)
"""


def test_the_nine_compile_without_a_gpu(project):
    result = project.json("validate", "--compile-only")
    assert [(row["kernel"], row["passed"]) for row in result["validation"]] == [(name, True) for name in SHIPPED]
    assert (result["exit"], len(SHIPPED)) == (0, 9)
    project.write("gelu.cu", CudaKernel.shipped("gelu").text.replace("erff", "erfff"))
    broken = project.run("validate", "--compile-only", "gelu.cu", "max")
    assert (broken.returncode, 'gelu.cu(7): error: identifier "erfff"' in broken.stdout) == (1, True)
    assert "Did you mean gelu" in project.json("validate", "gleu")["error"]


@pytest.mark.skipif(bool(visible_gpus()), reason="there is a GPU")
def test_the_full_gate_needs_a_gpu(project):
    result = project.json("validate")
    assert (result["exit"], "needs an NVIDIA GPU" in result["error"]) == (2, True)


def test_headers_templates_and_the_types_of_arguments(tmp_path, monkeypatch):
    (tmp_path / "include").mkdir()
    (tmp_path / "two.cuh").write_text("#include <value.cuh>")
    (tmp_path / "include/value.cuh").write_text("#define TWO 2.0f")
    (tmp_path / "k.cu").write_bytes(
        '\ufeff#include <cuda_runtime.h>\r\n#include <cuda_fp16.h>\r\n#include <cstdint>\r\n#include "two.cuh"\r\n'
        "namespace n { template <class T, int B> __global__ void __launch_bounds__(B) "
        "k(T* x, int64_t n) { *x = TWO; } }".encode()
    )

    def kernel(*args):
        return CudaKernel(
            tmp_path / "k.cu",
            "n::k<half, 64>",
            lambda x, y: Launch(1, 64, (y, *args)),
            torch.neg,
            options={"include_path": tmp_path / "include"},
        )

    first = kernel(3).binary
    assert first.parameters == {"n::k<half, 64>": ["__half*", "long long"]}
    kernel(3).check_launches(torch.ones(2).half())
    for args, dtype, message in [((), "half", "takes 2"), ((0.5,), "half", "is a long"), ((3,), "float", "float32")]:
        with pytest.raises(TypeError, match=message):
            kernel(*args).check_launches(torch.ones(2, dtype=getattr(torch, dtype)))
    (tmp_path / "include/value.cuh").write_text("#define TWO 3.0f")
    assert kernel(3).binary.cubin != first.cubin
    monkeypatch.delattr("cuda.core.Program")
    assert kernel(3).binary.cubin != first.cubin  # from the cache


def test_every_family_has_mutants_and_comments_have_none():
    assert {mutant.family for mutant in mutants_of(CudaKernel.shipped("logsoftmax").text)} == {
        "arithmetic",
        "indexing",
        "boundary",
        "synchronisation",
        "precision",
        "semantic",
    }
    assert all(mutant.text != SOURCE and "// a + b is no code" in mutant.text for mutant in mutants_of(SOURCE))


def test_the_gate_runs_every_suite_whatever_happens(project):
    faults = {
        "right": ("", ""),
        "unwritten": (": 0.0f", ": y[i]"),
        "strays": ("i < count", "i <= count"),
        "crashes": ("y[i] =", "y[count == 64 ? 1L << 44 : i] ="),
    }
    project.write("scale.cu", SOURCE)
    edits = (
        f"kernels = [replace(scale.edited(scale.text.replace(*fault)), name=name) for name, fault in {faults}.items()]"
    )
    project.hunt(f"{DECLARATION}\n    from dataclasses import replace\n    {edits}\n    del scale", "kernels.py")
    result = project.json("validate", "kernels.py", "--trials=3", "--sanitize")
    assert result["exit"] == 1
    rows = {row["kernel"]: row["suites"] for row in result["validation"]}
    assert {name: [suite["status"] for suite in suites] for name, suites in rows.items()} == {
        "right": ["pass"] * 3,
        "unwritten": ["pass", "wrong_result", "pass"],
        "strays": ["exception"] * 3,
        "crashes": ["crash", "pass", "pass"],
    }
    assert rows["right"][0]["trials"] == 3
    assert "never written" in rows["unwritten"][1]["detail"]
    assert "wrote past the end of output 0, first at 1 beyond" in rows["strays"][0]["detail"]
    assert all("compute-sanitizer" in finding["sanitizer"]["detail"] for finding in result["findings"])
    assert "FAIL  unwritten   signed" in project.run("show").stdout
    assert project.json("repro", "-o", "repro.py")["reproduces"]
    assert "--only=unwritten" in (project.folder / "repro.py").read_text()


def test_mutants_are_scored_past_crashes_and_hangs_and_resume(project):
    project.write("scale.cu", SOURCE)
    project.hunt(DECLARATION, "kernels.py")
    early = project.json("mutate", "kernels.py", "--max-trials=6", "--timeout=1.5")
    assert (early["outcome"], early["trials"]) == ("stopped", 6)
    result = project.json("resume", "--jobs=2")
    scores = result["mutation"]
    by_line = {mutant["diff"].rpartition("\n+")[2].strip(): mutant for mutant in scores["mutants"]}

    def fate(words):
        return next(mutant for line, mutant in by_line.items() if words in line)

    assert (result["exit"], scores["unjudged"]) == (0, 0)
    assert fate("i = gridDim.x * blockDim.x")["status"] == "timeout"
    assert fate("i -= gridDim")["crashed_or_hung"]
    assert fate("factor : 1.0f")["killed_by"] == ["signed"]
    assert (fate("i <= count")["status"], fate("i <= count")["kernelbench_killed_by"]) == ("exception", [])
    assert any(">= 0.0f" in survivor["diff"] for survivor in scores["survivors"])
    assert (
        scores["killed"] + len(scores["survivors"])
        == scores["total"]
        == sum(each["total"] for each in scores["by_family"].values())
    )
    assert scores["by_kernel"]["scale"]["fewest_suites"] == ["positive", "signed"]
    trials = project.session("mutate-1").history.trials
    assert all(trials[mutant["trial"]].clean for mutant in scores["mutants"] if mutant["crashed_or_hung"])

    project.write("scale.cu", SOURCE.replace("* factor", "+ factor"))
    refused = project.json("mutate", "kernels.py")
    assert (refused["exit"], refused["trials"], refused["mutation"]["total"]) == (1, 1, 0)


def test_the_fewest_suites_are_not_the_greedy_ones():
    killers = [{"a", "big"}, {"a", "big", "x"}, {"b", "big"}, {"b", "big", "x"}, {"a"}, {"b"}, set()]
    assert fewest_suites(["big", "a", "b", "x"], killers) == ["a", "b"]


@pytest.mark.parametrize(
    ("output", "error"),
    [
        (
            "========= Invalid __global__ write of size 4 bytes\n"
            "=========     at void k<float>(T1 *)+0x70 in /a b/k.cu:12\n",
            "Invalid",
        ),
        (
            "========= Error: Race reported between Write access at void k<float>(T1 *)+0x90 in /a b/k.cu:12\n",
            "Race",
        ),
        *(
            (
                f"========= {word}: Race reported between Read access at void k<float>(T1 *)+0x9 in /a b/k.cu:12\n",
                "Race",
            )
            for word in ("Warning", "WARNING", "ERROR")
        ),
    ],
)
def test_the_sanitizer_names_a_kernel_and_a_line(output, error):
    fault = first_fault(f"========= COMPUTE-SANITIZER\n{output}=========     by thread (3,0,0)\n")
    assert (fault["kernel"], fault["file"], fault["line"]) == ("void k<float>(T1 *)", "/a b/k.cu", 12)
    assert fault["error"].startswith(error)


@pytest.mark.parametrize(
    ("said", "code", "status"),
    [
        ("", 0, "pass"),
        ("========= Error: process didn't terminate successfully", 0, "invalid"),
        ("========= Target application returned an error", 0, "invalid"),
        ("", 1, "invalid"),
    ],
)
def test_the_sanitizer_is_not_clean_when_its_target_died(said, code, status):
    assert verdict_on(f"{said}\n========= ERROR SUMMARY: 0 errors\n", code, "memcheck").status == status


HEADERS = {
    "cuda/std/cmath cuda/std/limits cuda/std/cstdint": "*x = cuda::std::numeric_limits<int64_t>::max() + INFINITY;",
    "cooperative_groups.h cooperative_groups/reduce.h": "cooperative_groups::this_thread_block().sync();",
    "cuda_pipeline.h": "__shared__ float s; __pipeline_memcpy_async(&s, x, 4); __pipeline_commit();",
    "cub/block/block_reduce.cuh": "using R = cub::BlockReduce<float, 32>; "
    "__shared__ R::TempStorage s; *x = R(s).Sum(*x);",
    "cub/cub.cuh": "using R = cub::WarpReduce<float>; __shared__ R::TempStorage s; *x = R(s).Sum(*x);",
    "mma.h": "using namespace nvcuda::wmma; fragment<accumulator, 16, 16, 16, float> c; fill_fragment(c, 0.f);",
    "math.h limits.h stdint.h": "constexpr float low = -INFINITY, no = NAN; "
    "*x = low + no + M_LOG2E * UINT_MAX + INT64_MAX;",
    "cstdint cfloat": "std::uint32_t n = UINT32_MAX; std::size_t m = 2; "
    "*x = n * m * FLT_EPSILON + DBL_MIN + LLONG_MIN;",
    "float.h cuda/std/limits": "using F = cuda::std::numeric_limits<float>; "
    "using D = cuda::std::numeric_limits<double>; "
    "static_assert(FLT_MAX == F::max() && FLT_MIN == F::min() && FLT_EPSILON == F::epsilon()); "
    "static_assert(DBL_MAX == D::max() && DBL_MIN == D::min() && DBL_EPSILON == D::epsilon());",
    "array cstring tuple utility": "std::array<float, 2> a{}; memcpy(&a, x, 8); "
    "*x = std::get<0>(std::make_tuple(std::move(a[1])));",
    "cmath limits type_traits algorithm": "static_assert(std::is_same_v<std::int64_t, int64_t>); constexpr float y = "
    "-INFINITY; *x = std::max(std::exp(*x) + y, std::numeric_limits<float>::lowest());",
}


def compiled(folder, text):
    (folder / "k.cu").write_text(text)
    return CudaKernel(folder / "k.cu", "k", lambda x, y: Launch(1, 32, (y,)), torch.neg).binary


@pytest.mark.parametrize("headers", HEADERS)
def test_what_nvcc_compiles(tmp_path, headers):
    includes = "".join(f"#include <{name}>\n" for name in headers.split())
    assert compiled(tmp_path, f"{includes}__global__ void k(float* x) {{ {HEADERS[headers]} }}").cubin


def test_a_compilers_log_ends_with_its_last_word(tmp_path):
    with pytest.raises(Exception, match=r'detected in the compilation of ".*k.cu".\Z'):
        compiled(tmp_path, "__global__ void k(float* x) { nonesuch; }")
