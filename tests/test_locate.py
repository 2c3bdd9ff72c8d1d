"""--locate on real compilations: public miscompiles, and faults planted in lowerings, passes and backends."""

import shutil
import sys

import pytest
from support import ROOT, variants

sys.path.insert(0, str(CASES_FOLDER := ROOT / "tests/cases"))

import compiler_bugs
import more_compiler_bugs

CASES = compiler_bugs.CASES | {"splice_and_reset": more_compiler_bugs.CASES["splice_and_reset"]}
PLANTED = """
    import os, signal, time, torch
    from torch._inductor import config, lowering
    right = lowering.lowerings[torch.ops.aten.tanh.default]
    def tanh(x):
        {fault}
        return right(x)
    lowering.lowerings[torch.ops.aten.tanh.default] = tanh
    def f(x):
        y = x.sin()
        return y.tanh()
"""
AS_A_HUNT = """
    import kbisect
    hunt = kbisect.Hunt(lambda: f, lambda: torch.randn(8), compile=True)
"""


def named(result):
    location = result["location"]
    return location["stage"], location["kind"], location["name"], (location["source"] or {}).get("text")


TANH = ("inductor", "lowering", "aten.tanh.default", "return y.tanh()")


def hunt_of(project, name):
    for file in ("compiler_bugs.py", "more_compiler_bugs.py"):
        shutil.copy(CASES_FOLDER / file, project.folder)
    project.hunt(f"""
        import compiler_bugs, more_compiler_bugs
        hunt = compiler_bugs.hunt_for((compiler_bugs.CASES | more_compiler_bugs.CASES)[{name!r}])
    """)


@pytest.mark.parametrize("name", variants(CASES, in_ci=["double_and_peek"]))
@pytest.mark.slow
def test_a_public_miscompile_is_named_and_reproduced(project, name):
    case = CASES[name]
    hunt_of(project, name)
    # An earlier stage gets its line from the smallest graph, and a NaN among the inputs takes steps to single out.
    shrink = ["--shrink=8"] * (case.stage == "inductor" and name != "projection")
    result = (project.anew() if case.needs_graph_caches else project).json("run", "hunt.py", "--locate", *shrink)
    stage, _, decision, line = named(result)
    assert (result["outcome"], stage) == ("found", case.stage)
    assert any(each in decision.lower() for each in case.blame)
    assert case.line in line
    repro = project.json("repro", "--format", "markdown", "-o", "bug.md")
    assert (repro["reproduces"], repro["needs"], repro["files"]) == (True, "torch alone", ["bug.md", "bug.py"])
    script, report = ((project.folder / file).read_text() for file in ("bug.py", "bug.md"))
    assert len(script.splitlines()) <= 60
    assert str(project.folder) not in script + report
    assert decision in report.partition("\n")[0]
    assert "## Workaround" in report


@pytest.mark.variant
def test_a_repro_whose_values_are_not_yet_made_up_brings_their_file(project):
    hunt_of(project, "projection")
    project.json("run", "hunt.py", "--locate", "--shrink=8")
    repro = project.json("repro", "-o", "bug.py")
    assert (repro["reproduces"], repro["needs"], repro["files"]) == (True, "torch alone", ["bug.py", "bug.tensors.pt"])


@pytest.mark.parametrize(
    ("fault", "status"), [("os.kill(os.getpid(), signal.SIGSEGV)", "crash"), ("raise KeyError('no')", "compile_error")]
)
def test_a_compiler_that_dies_is_followed_to_the_decision(project, fault, status):
    project.write("hunt.py", PLANTED.format(fault=fault) + AS_A_HUNT)
    assert "--locate" in project.json("run", "hunt.py")["reason"]
    result = project.json("resume", "--locate", "--shrink", 0)
    assert (named(result), result["location"]["status"]) == (TANH, status)


@pytest.mark.variant
def test_a_scripts_culprit_is_located_with_its_flag_on(project):
    fault = "x = lowering.mul(x, 2) if config.max_fusion_size == 9 else x"
    ending = """
    config.max_fusion_size = 9
    x = torch.randn(8)
    assert torch.allclose(torch.compile(f)(x), f(x), atol=1e-4), "they differ"
    """
    project.write("train.py", PLANTED.format(fault=fault) + ending)
    result = project.json("run", "--locate", "--shrink", 0, "--", "python", "train.py")
    assert named(result) == TANH
    assert result["location"]["changes"] == result["findings"][0]["changes"]
    assert not any(trial.verdict.idle for trial in project.trials("train-1"))


@pytest.mark.slow
def test_a_custom_backend_is_kept_and_its_hang_has_a_stage(project):
    project.hunt("""
        def sleepy(graph, inputs): return lambda *args: time.sleep(600)
        hunt = kbisect.Hunt(nn.Tanh, lambda: torch.randn(8), compile={"backend": sleepy}, timeout=2)
    """)
    result = project.json("run", "hunt.py", "--locate", "--shrink", 0)
    assert (*named(result)[:3], result["location"]["status"]) == ("backend", "pass", "sleepy", "timeout")


def test_a_missing_guard_shows_on_a_later_call(project):
    project.hunt("""
        state = {"scale": 1.0}
        @torch.compiler.assume_constant_result
        def scale(): return state["scale"]
        @torch.compiler.disable
        def remember(x): state["scale"] = float(x[0])
        def scaled(x): return x * scale()
        def f(x):
            remember(x)
            return scaled(x)
        hunt = kbisect.Hunt(lambda: f, lambda: torch.full((4,), 2.0), later_inputs=[lambda: torch.full((4,), 3.0)],
                            compile={"backend": "eager"})
    """)
    result = project.json("run", "hunt.py", "--locate")
    assert "call 2" in result["location"]["detail"]
    assert named(result)[:2] == ("dynamo", "guard")


@pytest.mark.slow
def test_a_stale_graph_cache_forbids_no_failure(project):
    shutil.copy(CASES_FOLDER / "compiler_bugs.py", project.folder)
    project.hunt("""
        from compiler_bugs import limit
        hunt = kbisect.Hunt(lambda: limit, lambda: (torch.randn(5, 7), 0.25), compile={"dynamic": True},
                            later_inputs=[lambda: (torch.randn(5, 7), 1.5)])
    """)
    result = project.anew().json("run", "hunt.py")
    assert result["outcome"] == "inconclusive"
    assert "graph caches" in result["reason"]
    assert named(project.json("resume", "--locate", "--shrink", 0))[:3] == ("aot", "cache", "AOTAutogradCache")


@pytest.mark.variant
def test_a_cure_that_only_hides_the_fault_says_so(project):
    project.write(
        "hunt.py", PLANTED.format(fault="x = x if config.cpp.simdlen == 1 else lowering.mul(x, 2)") + AS_A_HUNT
    )
    result = project.json("run", "hunt.py", "--cure", "--shrink", 0)
    (cure,) = result["findings"]
    assert (cure["changes"], cure["only_covers"]) == (["torch._inductor.config.cpp.simdlen=1"], True)
    assert named(result) == TANH


def test_static_shapes_are_among_the_cures(project):
    project.hunt("""
        def backend(graph, inputs):
            is_dynamic = any(isinstance(each, torch.SymInt) for each in inputs)
            return lambda *args: [each + is_dynamic for each in graph(*args)]
        hunt = kbisect.Hunt(nn.Tanh, lambda: torch.randn(3), later_inputs=[lambda: torch.randn(5)],
                            compile={"backend": backend}, backward=True)
    """)
    (cure,) = project.json("run", "hunt.py", "--cure", "--shrink", 0)["findings"]
    assert "dynamic" in cure["changes"][0]


@pytest.mark.variant
def test_a_fault_in_one_layer_of_twelve_is_traced_to_it(project):
    shutil.copy(CASES_FOLDER / "planted_lowering.py", project.folder)
    result = project.json("run", "planted_lowering.py", "--locate", "--shrink", 0)
    assert named(result) == ("inductor", "lowering", "aten.sigmoid.default", "gate = torch.sigmoid(gate)")
    assert result["location"]["source"]["module"] == "layers.7"
