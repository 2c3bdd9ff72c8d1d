"""Hunts through torch.compile, on real failures where there are some."""

import pytest
from support import culprits

from kbisect.model.failures import gist, scrub

INDUCTOR = "torch._inductor.config."
CASE = """
    from benchmarks.compile_cases import CASES
    model, inputs, flags = CASES[{name!r}]
"""


@pytest.mark.slow
def test_a_cure_is_found_unaided_with_its_stage_and_submodule(project):
    project.hunt(
        CASE.format(name="cure-one")
        + """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.ReLU(), nn.ModuleDict({"attend": model()})])
        def forward(self, q, k, v): return self.layers[1].attend(self.layers[0](q), k, v)
    hunt = kbisect.Hunt(Net, inputs, compile=True)
    """
    )
    (home := project.folder / "tmp").mkdir()
    result = project.json("run", "hunt.py", "--cure", TMPDIR=str(home), TORCHINDUCTOR_CACHE_DIR=str(home / "mine"))
    (finding,) = result["findings"]
    assert (finding["kind"], finding["changes"]) == ("cure", [f"{INDUCTOR}pattern_matcher=False"])
    assert finding["lines"] == ["import torch._inductor.config", f"{INDUCTOR}pattern_matcher = False"]
    assert (result["stage"], result["submodule"]) == ("inductor", "layers.1.attend")
    assert not [path for path in home.rglob("*") if path.is_file()]


@pytest.mark.parametrize(("at_import", "imports"), [("pass", 0), ("torch.rand(1)", 1)])
def test_warm_trials_import_the_model_s_library_only_if_that_draws(project, at_import, imports):
    project.write("site-packages/zoo.py", f"import torch; print('importing zoo'); {at_import}")
    project.hunt("""
        import os, sys
        sys.path.append(os.path.abspath("site-packages"))
        def model():
            import zoo
            return nn.Linear(4, 4)
        hunt = kbisect.Hunt(model, lambda: torch.randn(4, 4), toggles(1), compile=True)
    """)
    project.run("run", "hunt.py", "--max-trials", 1)
    (baseline,) = project.trials()
    assert (baseline.verdict.status, baseline.clean) == ("pass", False)
    assert project.run("show", "--trial", 1).stdout.count("importing zoo") == imports


def test_a_pass_that_ran_eagerly_is_invalid(project):
    project.hunt("""
        def wrong_from_the_second_graph(graph, inputs, seen=[]):
            seen.append(graph)
            return graph if len(seen) == 1 else lambda *args: [each + 1 for each in graph(*args)]
        scale = torch.compile(lambda x, word: x * len(word), backend=wrong_from_the_second_graph)
        hunt = kbisect.Hunt(
            test=lambda: all(scale(torch.ones(1), word) == len(word) for word in ("a", "bb")),
            changes=[kbisect.Flag("dynamo.recompile_limit", 1), kbisect.Flag("dynamo.disable", True)],
        )
    """)
    result = project.json("run", "hunt.py", "--cure", "--max-trials", 12)
    assert not result["findings"]
    lost = {trial.verdict.detail.split(": ")[1][:20] for trial in project.trials() if trial.verdict.status == "invalid"}
    assert lost == {"the recompile limit ", "no graph was compile"}


def test_flags_that_the_failing_trial_read_are_searched_first(project):
    project.hunt("""
        import torch._inductor.config as config
        from benchmarks.compile_cases import among_others
        def backend(graph, inputs):
            if config.max_fusion_size == 7 and "b" in config.post_grad_fusion_options: raise KeyError("too small")
            return graph
        flags = among_others({"max_fusion_size": 7, "post_grad_fusion_options": {"a": {}, "b": {}}}, 100)
        hunt = kbisect.Hunt(nn.ReLU, lambda: torch.ones(2), compile={"backend": backend},
                            changes=[kbisect.Flag(f"inductor.{name}", value) for name, value in flags.items()])
    """)
    result = project.json("run", "hunt.py")
    assert culprits(result) == [[f"{INDUCTOR}max_fusion_size=7", f"{INDUCTOR}post_grad_fusion_options['b']={{}}"]]
    (finding,) = result["findings"]
    assert (finding["status"], finding["phase"], finding["detail"]) == (
        "compile_error",
        "compile",
        "KeyError: 'too small'",
    )
    assert sum(trial.purpose == "search" for trial in project.trials()) <= 7


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("/tmp/a1/x.cpp:12:3: error: 'sync' was not declared", "error: 'sync' was not declared"),
        ('/tmp/b/k.cu(40): error: identifier "tmp12" is undefined', 'error: identifier "tmpN" is undefined'),
    ],
)
def test_a_build_log_is_known_by_its_first_error(log, expected):
    message = f"C++ compile error\n\nCommand:\ng++ /tmp/x.cpp -Werror=all\n\nOutput:\n{log}\nx.cpp:99:1: error: later"
    assert scrub(gist(message)) == expected


def test_a_build_that_is_killed_leaves_nothing_for_a_later_trial_to_load(project):
    project.hunt("""
        def test():
            from torch._inductor import cpp_builder
            script = 'echo half > "$1"' + "; kill -9 $$" * bool(ON)
            try: cpp_builder.run_compile_cmd(f"sh -c '{script}' -o kernel-{len(ON)}.so", os.getcwd())
            except Exception: return False
        hunt = kbisect.Hunt(test=test, changes=toggles(1))
    """)
    assert project.json("run", "hunt.py")["outcome"] == "found"
    assert [path.name for path in project.folder.glob("kernel-*")] == ["kernel-0.so"]
