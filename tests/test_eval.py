"""`kbisect eval`, and the hunts that use its suites and timing."""

import json
import re
import sqlite3
from contextlib import closing

import pytest
from support import culprits, wait_until

from kbisect import hunts
from kbisect.session.store import Store
from kbisect.workloads.kernelbench.parent import Solutions
from kbisect.workloads.kernelbench.profiles import read_database

PROBLEM = """
    import time
    class Model(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.norm, self.drop, self.out = nn.LayerNorm(width), nn.Dropout(), nn.Linear(width, 6)
        def forward(self, x, rows):
            time.sleep(0.004)
            return self.out(self.drop(self.norm(x.relu_())))[rows]
    width = 32
    def get_inputs(): return [torch.rand(16, width).bfloat16(), torch.arange(8)]
    def get_init_inputs(): return [width]
"""
SOLUTION = """
    import ctypes, time
    class ModelNew(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.w, self.b = nn.Parameter(torch.randn(6, width)), nn.Parameter(torch.randn(6))
            self.norm = nn.LayerNorm(width)
        def forward(self, x, rows):
            {first}
            return nn.functional.linear(self.norm({x}), self.w, self.b)[rows]
"""
KEYS = {
    *("problem", "code_path", "compile_success", "accuracy_pass", "max_diff", "mean_diff", "has_nan", "has_inf"),
    *("ref_time_ms", "new_time_ms", "speedup", "perf_analysis", "error", "status", "suites"),
}


def solution(first="pass", x="x.relu()"):
    return SOLUTION.format(first=first, x=x)


def test_a_right_solution_with_other_names_for_its_weights(project):
    project.write("p.py", PROBLEM)
    project.write("c.py", solution("assert x.shape[0] == 16"))
    result = project.json("eval", "--problem", "p.py", "--code", "c.py", "--output", "r.json", "--profile")
    assert json.loads((project.folder / "r.json").read_text()).items() <= result.items()
    assert result.keys() >= KEYS
    assert (result["status"], result["accuracy_pass"], result["error"], result["max_diff"]) in [
        (status, True, None, 0) for status in ("pass", "slow")
    ]
    assert result["exit"] == (result["speedup"] < 1)
    assert "w from out.weight, b from out.bias" in result["notes"][0]
    statuses = {suite["suite"]: suite["status"] for suite in result["suites"]}
    assert (
        statuses.items()
        >= {"random parameters": "pass", "size 16 as 15": "warning", "size 32 as 31": "dropped"}.items()
    )
    assert {"aten::linear", "aten::layer_norm"} <= {kernel["name"] for kernel in result["kernels"]}
    assert "no custom kernel ran" in result["perf_analysis"]
    strict = project.json("eval", "--problem", "p.py", "--code", "c.py", "--strict")
    assert (strict["exit"], strict["accuracy_pass"], "size 16 as 15" in strict["error"]) == (2, False, True)


@pytest.mark.slow
def test_a_folder_is_a_resumable_session(project):
    project.write("problems/level1/7_Norm.py", PROBLEM)
    project.write("problems/level2/7_Broken.py", "class Model: pass")
    samples = [
        solution("time.sleep(0.05)"),
        solution(x="x"),
        solution("ctypes.string_at(0)"),
        solution("time.sleep(1000)"),
        "def broken(:",
        solution(x="x.relu() / 0 * 0"),
        solution("if x.shape[0] != 16: ctypes.string_at(0)"),
    ]
    for number, text in enumerate(samples):
        project.write(f"run/level_1_problem_7_sample_{number}_kernel.py", text)
    project.write("run/level_2_problem_7_sample_0_kernel.py", solution())
    first = project.json("eval", "--problem", "problems", "--code", "run", "--timeout", 8, "--max-trials", 2)
    assert (first["outcome"], first["exit"], len(first["evaluations"])) == ("stopped", 2, 2)
    slow, negative, crash, hang, syntax, nan, fragile, broken = project.json("resume", "--jobs", 2)["evaluations"]
    assert (slow["status"], slow["accuracy_pass"]) == ("slow", True)
    assert (negative["status"], "'negated'" in negative["error"], negative["speedup"]) == ("wrong_result", True, None)
    assert (crash["status"], crash["compile_success"], hang["status"]) == ("crash", True, "timeout")
    assert (syntax["status"], syntax["compile_success"]) == ("compile_error", False)
    assert (nan["has_nan"], nan["max_diff"]) == (True, None)
    assert (fragile["accuracy_pass"], fragile["suites"][-1]["status"]) == (True, "warning")
    assert (broken["status"], "defines no get_inputs" in broken["error"]) == ("invalid", True)
    shown = project.run("show").stdout
    assert "2 of 8 solutions right" in shown and "fast_0 25%" in shown and "1 compile error" in shown
    assert "level_1_problem_7_sample_0" in first["stderr"] and not re.search("found:|exact|1 on", first["stderr"])


def test_a_missing_file_replaces_an_earlier_result(project):
    project.write("r.json", '{"accuracy_pass": true}')
    assert project.run("eval", "--problem", "p.py", "--code", "c.py", "-o", "r.json").returncode == 2
    assert json.loads((project.folder / "r.json").read_text())["accuracy_pass"] is False


INLINE = """
    from torch.utils.cpp_extension import load_inline
    source = 'extern "C" void twice(float* x, float* y, int n) {{ while (n--) y[n] = {value}; }}'
    library = load_inline("twice", source, is_python_module=False, no_implicit_headers=True)
    class ModelNew(nn.Module):
        def forward(self, x):
            import ctypes
            x, y = x.contiguous(), torch.empty(x.shape)
            ctypes.CDLL(library).twice(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), x.numel())
            return y
"""


def test_load_inline_solutions_with_one_name_and_a_compile_error(project):
    project.write(
        "twice.py",
        "class Model(nn.Module):\n    def forward(self, x): return 2 * x\ndef get_inputs(): return [torch.rand(64)]",
    )
    for name, value in (("a", "2 * x[n]"), ("b", "3 * x[n]"), ("c", "nonesuch")):
        project.write(f"run/{name}.py", INLINE.format(value=value))
    right, wrong, broken = project.json("eval", "--problem", "twice.py", "--code", "run")["evaluations"]
    assert (right["accuracy_pass"], "a constant factor of 1.5" in wrong["error"]) == (True, True)
    assert (broken["compile_success"], broken["status"]) == (False, "compile_error")
    assert "nonesuch" in broken["error"].splitlines()[0]


def test_a_killed_build_leaves_no_lock_that_hangs_the_next(project):
    project.hunt("""
        from torch.utils.cpp_extension import load_inline
        def test(): load_inline("slow", "int one() { return 1; }", is_python_module=False, no_implicit_headers=True)
        hunt = kbisect.Hunt(test=test, changes=toggles(1), timeout=60)
    """)
    project.write(
        "bin/c++",
        '#!/bin/sh\ncase "$*" in *-c*) [ -e ~/go ] || { touch ~/building; sleep 1000; };; esac\nexec g++ "$@"',
    ).chmod(0o755)
    project.environment |= {
        "CXX": str(project.folder / "bin/c++"),
        "HOME": str(project.folder),
        "XDG_CACHE_HOME": str(project.folder),
    }
    process = project.start("run", "hunt.py")
    wait_until((project.folder / "building").exists)
    process.kill()
    process.communicate()
    project.write("go", "")
    assert project.json("resume")["outcome"] == "no_failure"


def test_suites_in_a_hunt(project):
    project.hunt("""
        hunt = kbisect.Hunt(
            model=lambda: nn.Sequential(nn.ReLU(), nn.LayerNorm(8), nn.Tanh()), inputs=lambda: torch.rand(6, 8),
            changes=[kbisect.Replace("1", lambda m, x: nn.functional.layer_norm(x, (8,)), name="no weight"),
                     kbisect.Replace("2", lambda m, x: x.tanh().view(6, 8), name="one shape")])
    """)
    assert project.json("run", "hunt.py")["outcome"] == "no_failure"
    result = project.json("run", "hunt.py", "--suites")
    assert (culprits(result), "size 6 as 5" in result["notes"][0]) == ([["no weight@1"]], True)
    assert culprits(project.json("run", "hunt.py", "--strict")) == [["no weight@1"], ["one shape@2"]]


def test_says_so_where_float64_cannot_run(project):
    project.hunt("""
        def model(x):
            assert x.dtype == torch.float32
            return x.exp() * (1.001 if 1 in ON else 1) + 1e-7 * (0 in ON)
        hunt = kbisect.Hunt(lambda: model, lambda: torch.randn(9), toggles(2))
    """)
    result = project.json("run", "hunt.py")
    assert (culprits(result), "does not run in float64" in result["notes"][0]) == ([["t1"]], True)


@pytest.mark.slow
def test_a_slowdown_is_bisected_even_through_the_environment(project):
    # Twenty times the baseline against a limit of five, so that no load on the machine can decide it.
    project.hunt("""
        def test(): time.sleep(0.002 + 0.04 * (1 in ON and "SLOW" in os.environ))
        hunt = kbisect.Hunt(test=test, changes=[*toggles(2), kbisect.Env("SLOW", 1)], slower_than=5)
    """)
    result = project.json("run", "hunt.py", "--jobs", 2)
    assert (culprits(result), result["findings"][0]["status"]) == ([["SLOW=1", "t1"]], "slow")
    assert not any(trial.speculative for trial in project.trials())


@pytest.mark.parametrize(("lds", "vgpr"), [("lds_size", "vgpr_count"), ("lds_block_size", "arch_vgpr_count")])
def test_reads_a_rocprof_database_made_to_the_documented_schema(tmp_path, lds, vgpr):
    columns = f"name, duration, grid_x, grid_y, grid_z, workgroup_x, workgroup_y, workgroup_z, {lds}, scratch_size"
    launches = [("fused", 2_000_000, 4096, 1, 1, 32, 1, 1, 65536, 16)] * 5 + [
        ("at::native::fill", 9, 64, 1, 1, 64, 1, 1, 0, 0)
    ]
    with closing(sqlite3.connect(tmp_path / "x_results.db")) as database, database:
        database.execute(f"CREATE TABLE dispatches ({columns})")
        database.execute(f"CREATE VIEW kernels AS SELECT *, 96 AS {vgpr} FROM dispatches")
        database.executemany(f"INSERT INTO dispatches VALUES ({', '.join('?' * 10)})", launches)
    report = read_database(tmp_path / "x_results.db", runs=5, call_ms=10)
    (kernel,), (metrics,) = report["kernels"], report["rocprof_metrics"]
    assert (kernel["grid"], kernel["calls"], kernel["registers"]) == ([128, 1, 1], 1, 96)
    assert (metrics["kernel_name"], metrics["duration_ms"], metrics["l2_cache_hit_rate"]) == ("fused", 2, None)
    assert metrics["raw_metrics"][lds] == 65536
    for words in ("small blocks", "heavy shared memory", "spill", "80% of the time is spent on the host"):
        assert any(words in hint for hint in report["hints"])


DERIVING = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8).eval()
            nn.init.xavier_normal_(self.linear.weight)
        def forward(self, x): return self.norm(self.linear(x)).sum(1)
    def get_inputs(): return [torch.rand(16, 8)]
"""
DERIVED = """
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            linear, norm = nn.Linear(8, 8), nn.BatchNorm1d(8).eval()
            nn.init.xavier_normal_(linear.weight)
            scale = ({gain} / (norm.running_var + norm.eps).sqrt()).detach()
            shift = ((linear.bias - norm.running_mean) * scale + norm.bias).detach()
            {}
        def forward(self, x): return {}
"""
DERIVATIONS = {
    "summed": (
        "self.register_buffer('w', scale @ linear.weight.detach()); self.b = float(shift.sum())",
        "x @ self.w + self.b",
    ),
    "transposed": (
        "self.w, self.norm, self.b = nn.Parameter(linear.weight.T.contiguous()), norm, linear.bias",
        "self.norm(x @ self.w + self.b).sum(1)",
    ),
    "beside": (
        "self.linear, self.norm, self.w = linear, norm, linear.weight.detach().T.clone()",
        "self.norm(x @ self.w + self.linear.bias).sum(1)",
    ),
    "folded": (
        "self.linear = linear; linear.weight.data *= scale[:, None]; linear.bias.data = shift",
        "self.linear(x).sum(1)",
    ),
}


def test_a_solution_may_derive_its_weights_but_not_ignore_one(project):
    project.write("p.py", DERIVING)
    for name, parts in DERIVATIONS.items():
        project.write(f"run/right_{name}.py", DERIVED.format(*parts, gain="norm.weight"))
    for name in ("summed", "folded"):
        project.write(f"run/wrong_{name}.py", DERIVED.format(*DERIVATIONS[name], gain=1))
    rows = project.json("eval", "--problem", "p.py", "--code", "run", "-j2")["evaluations"]
    suites = [{suite["suite"]: suite["status"] for suite in row["suites"]} for row in rows]
    assert [each.get("random parameters") for each in suites] == ["pass"] * 4 + ["wrong_result"] * 2, rows
    assert [row["accuracy_pass"] for row in rows] == [True] * 4 + [False] * 2


NORMED = """
    class {name}(nn.Module):
        def __init__(self):
            super().__init__()
            self.{norm}, self.frozen, self.drop = nn.BatchNorm1d(8){mode}, nn.BatchNorm1d(8).eval(), nn.Dropout()
            self.register_buffer("{shift}", torch.arange(8.0))
            self.register_buffer("scratch_of_{name}", torch.zeros(len("{name}")))
        def forward(self, x):
            y = self.drop(self.frozen(self.{norm}(x))) + self.{shift}
            {last}
            return y
    def get_inputs(): return [torch.rand(64, 8)]
"""


def test_batch_norms_keep_their_mode_and_a_solution_may_write_to_buffers_of_its_own(project):
    usual = {"name": "ModelNew", "norm": "norm", "mode": "", "shift": "shift", "last": "pass"}
    project.write("p.py", NORMED.format(**usual | {"name": "Model"}))
    solutions = {
        "1_same": {},
        "2_renamed": {"norm": "fused", "shift": "offset", "last": "self.scratch_of_ModelNew += 1"},
        "3_ignores_the_batch": {"mode": ".eval()"},
        "4_spoils_a_constant": {"shift": "offset", "last": "self.offset += 1"},
    }
    for name, parts in solutions.items():
        project.write(f"run/{name}.py", NORMED.format(**usual | parts))
    rows = project.json("eval", "--problem", "p.py", "--code", "run", "-j2")["evaluations"]
    assert [row["accuracy_pass"] for row in rows] == [True, True, False, False], rows
    assert rows[3]["error"] == "the call overwrote buffer offset"


def test_inputs_are_cast_and_the_json_can_be_hipkittens(project):
    project.write(
        "1_Add.py",
        "class Model(nn.Module):\n    def forward(self, x, y, n): return x + y + n\n"
        "def get_inputs(): return [torch.rand(99).half(), torch.rand(99).double(), torch.arange(99)]",
    )
    code = "class ModelNew(nn.Module):\n    def forward(self, x, y, n):\n"
    code += (
        "        assert (x.dtype, y.dtype, n.dtype) == (torch.{0}, torch.{0}, torch.int64)\n        return x + y + n"
    )
    for dtype, options in (("half", []), ("bfloat16", ["--oracle=kernelbench", "--precision=bf16"]), ("float", [])):
        project.write("c.py", code.format(dtype))
        row = project.json("eval", "--problem=1_Add.py", "--code=c.py", "--profile", "--format=hipkittens", *options)
        assert row["accuracy_pass"] and ("in float32" in str(row["notes"])) == (dtype == "float"), row
    assert (row["problem"], row["rocprof_metrics"]["kernel_name"]) == ("1_Add", "aten::add")
    assert {"duration_ms", "l2_cache_hit_rate", "mfma_utilization_pct", "optimization_hints", "raw_metrics"} < set(
        row["rocprof_metrics"]
    )


def test_a_time_limit_ends_the_trials_in_flight(project):
    project.write("p.py", PROBLEM)
    project.write("run/a.py", solution("time.sleep(1000)"))
    result = project.json("eval", "--problem", "p.py", "--code", "run", "--time-limit", 4)
    assert (result["outcome"], result["evaluations"]) == ("stopped", [])


def test_a_call_that_hangs_does_not_get_the_time_of_a_build(project, monkeypatch):
    monkeypatch.setattr("kbisect.workloads.kernelbench.parent._SECONDS_A_CALL", 3)
    project.write("run/hangs.py", solution("time.sleep(1000)"))
    project.write("run/slow_to_build.py", solution() + "\n    time.sleep(4)")
    workload = Solutions.at(project.write("p.py", PROBLEM), project.folder / "run")
    hangs, slow = hunts.hunt_to_the_end(hunts.start_session(workload, {}, Store()), lambda _: None).evaluations
    assert (hangs["status"], "3 s" in hangs["error"], slow["accuracy_pass"]) == ("timeout", True, True)
