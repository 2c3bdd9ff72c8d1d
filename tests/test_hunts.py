"""Hunt files, end to end: each kind of change and each keyword."""

import pytest
from support import ROOT, by_change, culprits, variants

import kbisect


def test_python_api_finds_the_starter_bug(project):
    assert project.run("init").returncode == 0
    result = kbisect.run("hunt.py", name="mine")
    (finding,) = result.findings
    assert (result.session, result.outcome, result.exit_code) == ("mine", "found", 1)
    assert (finding.kind, finding.changes, finding.status) == ("culprit", ["ln@1.1"], kbisect.Status.WRONG_RESULT)
    assert result.to_json().items() <= project.json("show", "mine").items()
    with pytest.raises(kbisect.UsageError, match="max_trials"):
        kbisect.run("hunt.py", max_trial=3)


@pytest.mark.parametrize("name", variants(["kernels", "compile"], in_ci=["kernels"]))
def test_demos_name_their_culprits(project, name):
    result = project.json("demo", name)
    assert (result["exit"], result["outcome"]) == (0, "found")
    assert len(result["findings"][0]["changes"]) == 2


def test_distilgpt2_example_names_its_site(project):
    result = project.json("run", ROOT / "examples/distilgpt2.py")
    assert culprits(result) == [["layernorm@transformer.h.3.ln_2"]]


def test_patch_flag_and_mutated_inputs(project):
    project.write("settings.py", "scale = 1.0\nverbose = False")
    project.hunt("""
        import settings
        def model(x, state):
            state += 1
            return {"y": [nn.functional.gelu(x) * settings.scale], "n": 3}
        def skips_update(self, other): return self
        hunt = kbisect.Hunt(
            model=lambda: model, inputs=lambda: {"x": torch.randn(8, 8), "state": torch.zeros(3)},
            changes=[
                kbisect.Patch("torch.nn.functional.gelu", torch.relu, name="gelu"),
                kbisect.Patch("torch.Tensor.__iadd__", skips_update),
                kbisect.Flag("settings.scale", float("nan")),
                kbisect.Flag("settings.verbose", True),
            ],
        )
    """)
    found = by_change(project.json("run", "hunt.py"))
    assert set(found) == {"gelu", "torch.Tensor.__iadd__", "settings.scale=nan"}
    assert found["gelu"]["detail"].startswith("output.y[0]:")
    assert found["torch.Tensor.__iadd__"]["detail"].startswith("input.state:")
    assert "NaN" in found["settings.scale=nan"]["signature"]


def test_a_backward_only_fault_names_its_gradient(project):
    project.hunt("""
        class Mean(torch.autograd.Function):
            forward = staticmethod(lambda context, y: y.clone())
            backward = staticmethod(lambda context, grad: grad.mean().expand_as(grad))  # right under a plain sum
        def bad(module, x): return nn.functional.linear(x, module.weight) + Mean.apply(module.bias)
        hunt = kbisect.Hunt(
            model=lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.BatchNorm1d(8), nn.Linear(8, 8)),
            inputs=lambda: torch.randn(16, 8), train=True, backward=True,
            changes=[kbisect.Replace("3", bad), kbisect.Replace("0", lambda m, x: x @ m.weight.T + m.bias)],
        )
    """)
    result = project.json("run", "hunt.py")
    assert culprits(result) == [["bad@3"]]
    assert result["findings"][0]["status"] == "wrong_gradient"
    assert result["findings"][0]["detail"].startswith("gradient of 3.bias")
    assert not result["notes"]


def test_a_change_that_a_later_one_overrides_is_tried_too(project):
    project.hunt("""
        hunt = kbisect.Hunt(
            model=lambda: nn.Sequential(nn.ReLU()), inputs=lambda: torch.randn(9),
            changes=[kbisect.Replace(nn.ReLU, lambda m, x: x, name="bad"),
                     kbisect.Replace(nn.ReLU, lambda m, x: x.clamp(min=0), name="good")],
        )
    """)
    (finding,) = project.json("run", "hunt.py")["findings"]
    assert (finding["changes"], finding["hidden_by"]) == (["bad@0"], ["good@0"])


@pytest.mark.parametrize("compiles", [False, {"backend": "eager", "fullgraph": True}])
def test_a_replacement_that_never_ran_is_no_pass(project, compiles):
    project.hunt(f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.used, self.unused = nn.ReLU(), nn.ReLU()
            def forward(self, x): return self.used(x)
        hunt = kbisect.Hunt(model=Net, inputs=lambda: torch.randn(9), compile={compiles}, changes=[
            kbisect.Replace(nn.ReLU, lambda m, x: x.clamp(min=0), name="relu"),
            kbisect.Patch("torch.nn.functional.silu", lambda x: x, name="silu")])
    """)
    result = project.json("run", "hunt.py")
    assert (result["outcome"], result["exit"], result["never_ran"]) == ("inconclusive", 3, ["relu@unused", "silu"])
    assert "never ran" in result["reason"]


@pytest.mark.parametrize(
    ("model", "inputs", "reason"),
    [
        ("nn.ReLU", "lambda: torch.tensor(list(os.urandom(8))).float()", "input[0] differs from the reference's"),
        ("lambda: lambda x: x + torch.tensor(list(os.urandom(3)))", "lambda: torch.zeros(3)", "disagrees with itself"),
    ],
)
def test_an_unrepeatable_workload_is_invalid(project, model, inputs, reason):
    project.hunt(f"hunt = kbisect.Hunt(model={model}, inputs={inputs}, changes=toggles(2))")
    result = project.json("run", "hunt.py")
    assert result["outcome"] == "inconclusive"
    assert reason in result["reason"]


def test_a_model_that_fails_untouched_is_a_failing_baseline(project):
    project.hunt("hunt = kbisect.Hunt(model=lambda: nn.Linear(3, 3), inputs=lambda: torch.ones(4), changes=toggles(2))")
    result = project.json("run", "hunt.py")
    assert (result["outcome"], result["exit"]) == ("baseline_fails", 3)
    assert "cannot be multiplied" in result["reason"]


def test_a_cure_and_each_kind_of_boolean(project):
    project.hunt("""
        import numpy
        hunt = kbisect.Hunt(test=lambda: torch.tensor(1 in ON) if 0 in ON else numpy.bool_(1 in ON), changes=toggles(4))
    """)
    (finding,) = project.json("run", "hunt.py")["findings"]
    assert (finding["kind"], finding["changes"], finding["status"]) == ("cure", ["t1"], "wrong_result")


def test_a_loss_curve_is_judged_against_the_spread_of_the_baseline(project):
    project.hunt("""
        def test():
            run = open("runs", "a").tell()
            open("runs", "a").write("x")
            noise = 0.01 * (run * 7 % 5 - 2)
            return [1 / step + noise + 0.01 * (0 in ON) + (step > 2) * (3 in ON) for step in range(1, 6)]
        hunt = kbisect.Hunt(test=test, changes=toggles(5))
    """)
    result = project.json("run", "hunt.py")
    assert culprits(result) == [["t3"]]
    assert result["findings"][0]["detail"].startswith("step 2")
    assert result["trials"] == len((project.folder / "runs").read_text())


def test_small_errors_that_add_up_are_cumulative(project):
    project.hunt("""
        hunt = kbisect.Hunt(
            model=lambda: nn.Sequential(*(nn.Identity() for _ in range(30))), inputs=lambda: torch.zeros(4), atol=0.1,
            changes=[kbisect.Replace(nn.Identity, lambda m, x: x + 0.011, name="drift")],
        )
    """)
    (finding,) = project.json("run", "hunt.py")["findings"]
    assert finding["kind"] == "cumulative"
    assert finding["contributors"][0]["margin"] == pytest.approx(0.11)


def test_a_dtype_from_python_and_a_variable_of_torchs_bisector_both_arrive(project):
    project.hunt("""
        def model(x):
            assert x.dtype != torch.bfloat16 or "TORCH_BISECT_BACKEND" not in os.environ
            return x
        hunt = kbisect.Hunt(lambda: model, lambda: torch.ones(2), [kbisect.Env("TORCH_BISECT_BACKEND", "eager")])
    """)
    (finding,) = kbisect.run("hunt.py", dtype="bfloat16").findings
    assert finding.changes == ["TORCH_BISECT_BACKEND=eager"]
