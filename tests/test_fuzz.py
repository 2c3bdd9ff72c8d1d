"""The config fuzzer."""

import json
from itertools import combinations, product

import pytest
from support import culprits

import kbisect
from benchmarks.simulation import all_of, first_of, simulate
from kbisect.bits import singles
from kbisect.changes.config_space import space_flags
from kbisect.search import configurations
from kbisect.search.model import Problem

CONFIG = """
    import sys
    from typing import Literal
    from torch.utils._config_module import install_config_module

    fuse = False
    tile: int = 8
    order: Literal["rows", "columns", "blocks"] = "rows"
    limit: bool | None = None
    passes: list[Literal["cse", "dce"]] = ["cse"]
    use_plugin = False
    eager_bug = False
    remote_cache = False
    output_dir = "here"
    class gpu:
        graphs = False

    install_config_module(sys.modules[__name__])
"""
HUNT = """
    import knobs
    def backend(graph, inputs):
        assert not knobs.remote_cache
        if knobs.use_plugin: import nonesuch
        if knobs.fuse and knobs.order == "blocks": raise KeyError("cannot fuse blocks")
        def run(*args):
            if knobs.limit: raise IndexError("over the limit")
            return [each + (knobs.gpu.graphs and knobs.tile < 8) for each in graph(*args)]
        return run
    def model(x):
        if knobs.eager_bug: raise OverflowError
        return x * 2
    hunt = kbisect.Hunt(lambda: model, lambda: torch.ones(3), compile={"backend": backend})
"""


def test_a_covering_array_meets_every_pair_of_values_in_tens_of_sets():
    factors = [1 << place for place in range(150)] + [0b111 << place for place in range(150, 180, 3)]
    rows = configurations.covering_array(factors, seed=0)
    assert len(rows) < 50
    for first, second in combinations(factors, 2):
        wanted = {a | b for a, b in product([0, *singles(first)], [0, *singles(second)])}
        assert {row & (first | second) for row in rows} == wanted


def test_tuples_and_random_sets():
    factors = [0b1, 0b110, 0b1000]
    assert sorted(configurations.tuples(factors, 2, 100, 0)) == [0b11, 0b101, 0b1001, 0b1010, 0b1100]
    assert len(set(configurations.tuples([1 << place for place in range(300)], 3, 50, 0))) == 50
    assert configurations.random_sets(factors, 20, 0.5, 1) == configurations.random_sets(factors, 20, 0.5, 1)
    assert all((on & 0b110) != 0b110 for on in configurations.random_sets(factors, 50, 1.0, 0))


@pytest.mark.parametrize("jobs", [1, 3])
def test_a_common_failure_does_not_hide_the_rare_ones(jobs):
    causes = [[3], [10], [20, 70], [20, 41], [55, 90]]
    formula = first_of(*(all_of(*cause, outcome=f"bug {index}") for index, cause in enumerate(causes)))
    sets = configurations.covering_array([1 << place for place in range(100)], seed=0)
    assert simulate(Problem(100, sets=sets), formula, jobs).sets() == sorted(causes)


@pytest.mark.parametrize("sampling", ["toggle", "random"])
def test_never_samples_a_flag_that_reaches_outside(sampling):
    settings = {"configs": ["inductor", "dynamo", "functorch"], "include": ["*"], "sampling": sampling}
    names = {flag.dotted_name.partition(".config.")[2] for flag in space_flags(settings, seed=0)}
    assert {
        "freezing",
        "enable_linear_binary_folding",
        "cpp_wrapper",
        "triton.debug_sync_graph",
        "selective_decompose",
    } <= names
    assert not {"trace.enabled", "save_args", "cprofile", "compile_threads", "cpp.threads", "nan_asserts"} & names
    assert not [name for name in names if any(word in name for word in ("remote", "upload", "TESTING_ONLY", "_dir_"))]


def test_a_fuzz_tells_failures_apart_resumes_and_replays(project):
    project.write("knobs.py", CONFIG)
    project.hunt(HUNT)
    assert project.json("fuzz", "hunt.py", "--config", "knobs", "--max-trials", 10)["outcome"] == "stopped"
    result = project.json("resume")
    assert {tuple(finding["changes"]): (finding["status"], finding["phase"]) for finding in result["findings"]} == {
        ("knobs.eager_bug=True",): ("exception", "reference"),
        ("knobs.fuse=True", "knobs.order='blocks'"): ("compile_error", "compile"),
        ("knobs.limit=True",): ("exception", "run"),
        ("knobs.tile=4", "knobs.gpu.graphs=True"): ("wrong_result", "compare"),
    }
    assert [finding["changes"] for finding in result["missing_tools"]] == [["knobs.use_plugin=True"]]
    project.run("report", "-o", "report.html")
    assert (
        'title="knobs.gpu.graphs=True and knobs.tile=4: wrong_result"' in (project.folder / "report.html").read_text()
    )
    project.write("saved.json", json.dumps([{"knobs.fuse": True}, {"knobs.limit": True}]))
    replayed = project.json("run", "hunt.py", "--replay", "saved.json")
    assert (replayed["trials"], culprits(replayed)) == (2, [["knobs.limit=True"]])


def test_fuzzing_a_test_from_python_with_pins_overrides_and_exclusions(project):
    project.write("knobs.py", CONFIG)
    project.hunt("""
        import knobs
        def test():
            return torch.ones(2) * 2
        def backend(graph, inputs):
            assert knobs.fuse and not knobs.gpu.graphs
            return lambda: [each + (knobs.tile == 3) for each in graph()]
        hunt = kbisect.Hunt(test=test, compile={"backend": backend})
    """)
    result = kbisect.fuzz(
        "hunt.py",
        config="knobs",
        attempts=6,
        p=0.7,
        pin={"knobs.fuse": True},
        override=["knobs.tile=3"],
        exclude="gpu.*",
    )
    assert [(finding.changes, finding.status) for finding in result.findings] == [(["knobs.tile=3"], "wrong_result")]
