"""The config fuzzer."""

import json

import pytest
from support import culprits

import kbisect
from kbisect.changes.catalogues import space_flags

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


@pytest.mark.slow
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


@pytest.mark.variant
def test_the_repro_of_a_fuzz_compiles_although_the_hunt_does_not(project):
    project.write("knobs.py", CONFIG)
    project.hunt("""
        import knobs
        def test(): return torch.ones(2) + (knobs.fuse and torch.compiler.is_compiling())
        hunt = kbisect.Hunt(test=test)
    """)
    assert culprits(project.json("fuzz", "hunt.py", "--config=knobs", "--include=fuse")) == [["knobs.fuse=True"]]
    assert project.json("repro", "-o", "repro.py")["reproduces"]
    assert "--compile" in (project.folder / "repro.py").read_text()
