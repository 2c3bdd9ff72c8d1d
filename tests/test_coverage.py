"""A pass says what it covers, and what was not compared does not pass: whole hunts on ordinary scripts."""

import json
import textwrap

import pytest
from support import culprits

from kbisect.oracle import limits

KERNELS = """
    import sys, torch, torch.nn.functional as F
    from torch import nn
    RIGHT = "right" in sys.argv

    class Silu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x.sigmoid()
        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            return gradient * x.sigmoid() * (1 + RIGHT * x * (1 - x.sigmoid()))

    def fast_silu(x, inplace=False): return Silu.apply(x)
    def fast_gelu(self, x): return x * torch.special.ndtr(x)
    def build(*more): return nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.GELU(), *more, nn.Linear(16, 2))
    def loss_of(model): return (model(torch.randn(4, 8)) - 1).square().mean()

    def train(model, steps=30, kind=None, after=lambda step: None):
        optimizer = (kind or torch.optim.AdamW)(model.parameters())
        for step in range(steps):
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()
            after(step)
"""
SILU = "fast_silu@torch.nn.functional.silu"


def hunt(project, text, *options, command=("python", "train.py")):
    project.write("kernels.py", KERNELS)
    project.write("train.py", "from kernels import *\n" + textwrap.dedent(text))
    return project.json("run", "--shrink=0", "--repeat=1", *options, "--", *command)


def against(result):
    return {each["id"]: each["against"] for each in result["coverage"]["kernels"]}


def test_every_kind_of_kernel_is_listed_and_a_right_patch_beside_them_clears_none(project):
    text = """
        @torch.library.custom_op("ours::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor: return x * 2
        double.register_autograd(lambda _, gradient: gradient * 2)
        class Own(nn.Module):
            def forward(self, x): return double(Silu.apply(x))
        class Packed(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                with torch._C.DisableTorchFunctionSubclass(): return func(*args, **(kwargs or {}))
        class Scale(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("scale", torch.ones(16).as_subclass(Packed))
            def forward(self, x): return x * self.scale
        class Relay(nn.Module):
            def forward(self, x): return self._forward_method(x)
            def forward_native(self, x): return x.tanh()
            def forward_cpu(self, x): return self.forward_native(x)
        class Hook(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, other=None): return x
            @staticmethod
            def backward(ctx, gradient): return gradient, None
        class Penalty(Hook): pass
        class Hooks(nn.Module):
            def forward(self, x): return Penalty.apply(Hook.apply(x), x + 1)
        class Sign(torch.optim.Optimizer):
            def __init__(self, weights): super().__init__(weights, {})
            def step(self):
                for weight in self.param_groups[0]["params"]: weight.data -= weight.grad / 100
        nn.GELU.forward, F.mish = fast_gelu, lambda x: x
        model = build(Own(), Scale(), Relay(), Hooks())
        model[5]._forward_method = model[5].forward_cpu
        with torch.no_grad(): [loss_of(model) for _ in range(16)]
        train(model, kind=Sign)
    """
    result = hunt(project, text, "--no-shadow")
    unjudged = dict.fromkeys(["Silu@3", "ours::double@3", "Packed@4", "forward_cpu@5", "Sign@optimizer"])
    unjudged["Penalty@6"] = None  # it has a gradient to make up, where a mere hook hands each one on
    assert (result["outcome"], against(result)) == ("inconclusive", {"fast_gelu@2": "original"} | unjudged)
    assert [result["coverage"][key] for key in ("forward", "backward", "update")] == [26, 10, 10]
    assert result["coverage"]["never_ran"] == ["lambda@torch.nn.functional.mish"]
    done = project.run("resume", *(f"--trust={each.partition('@')[0]}" for each in unjudged))
    assert done.returncode == 0
    assert "in the first 10 steps" in done.stdout and "Silu@3, 26 calls: trusted" in done.stdout


WHEN = {
    "after an evaluation": (
        "F.silu, model = fast_silu, build()\nfor _ in range(16): torch.no_grad()(loss_of)(model)\ntrain(model)",
        "wrong_gradient",
    ),
    "after the last step": (
        """
        def late(x, inplace=False): return x * x.sigmoid() if torch.is_grad_enabled() else 1 / 0
        F.silu, model = late, build()
        train(model, after=lambda step: step == 20 and torch.no_grad()(loss_of)(model))
        """,
        "exception",
    ),
    "in the first call": ("import ctypes\nF.silu = lambda x, inplace: ctypes.string_at(0)\ntrain(build())", "crash"),
}


@pytest.mark.parametrize("when", WHEN)
def test_a_fault_is_found_whenever_it_comes(project, when):
    text, status = WHEN[when]
    assert [each["status"] for each in hunt(project, text, "--no-shadow")["findings"]] == [status]


def test_a_script_that_cannot_run_without_its_patch_says_so_and_quotes_its_own_failure(project):
    text = """
        nn.Sequential.forward = lambda self, x, mode: self[0](x) if mode == "train" else {}["no loss"]
        model = build()
        for mode in ["train"] * 12 + ["eval"]: model(torch.ones(8), mode)
    """
    result = hunt(project, text)
    assert result["outcome"] == "inconclusive"
    assert "cannot run without its patch" in result["reason"] and "KeyError: 'no loss'" in result["reason"]


def test_a_gradient_that_is_not_finite_is_no_pass_and_the_diff_names_its_op(project):
    text = """
        class Root(nn.Module):
            def forward(self, x): return (x * 0).sqrt() + x
        train(build(Root()))
    """
    result = hunt(project, text)
    assert (result["outcome"], result["coverage"]["not_finite"][:19]) == ("baseline_fails", "step 0: gradient of")
    assert "(step 0, backward)" in project.run("diff").stdout


def test_given_changes_are_compared_and_one_that_alters_the_settings_is_not_blamed(project):
    text = """
        import functools
        if "--fused" in sys.argv: F.silu = fast_silu
        train(build(), 12, functools.partial(torch.optim.AdamW, lr=0.1 if "--hot" in sys.argv else 0.01))
    """
    result = hunt(project, text, "--arg=--fused", "--arg=--hot")
    assert (culprits(result), "the optimizer's settings (lr)" in result["reason"]) == ([["--fused"]], True)


@pytest.mark.parametrize("how", ["--only=inductor.epilogue_fusion=False", "--replay=sets.json"])
def test_an_exact_configuration_sets_its_flag_in_a_command(project, how):
    project.write("sets.json", json.dumps([{"epilogue_fusion": False}]))
    result = hunt(project, "import torch._inductor.config as c; assert c.epilogue_fusion", how, "--no-compare")
    assert [each["status"] for each in result["findings"]] == ["exception"]


def test_an_optimizers_fault_is_one_of_the_update_at_the_line_of_its_assignment(project):
    text = """
        '''torch.optim.SGD.step = halved'''
        def halved(self):
            for weight in self.param_groups[0]["params"]: weight.data -= weight.grad * self.defaults["lr"] / 2
        torch.optim.SGD.step = halved
        train(build(), kind=torch.optim.SGD)
    """
    (finding,) = hunt(project, text)["findings"]
    assert (finding["status"], finding["detail"][:15]) == ("wrong_result", "step 0: updated")
    assert list(finding["made_at"].values()) == ["train.py:6"]


@pytest.mark.slow
@pytest.mark.parametrize(("last", "found"), [pytest.param("right", [], marks=pytest.mark.variant), ("wrong", [[SILU]])])
def test_each_script_of_a_shell_command_has_a_reference_of_its_own(project, last, found):
    text = "F.silu = fast_silu\ntrain(build(*[nn.Linear(16, 16)] * len(sys.argv[2:])), 2)"
    command = ["sh", "-c", f"python train.py right; python train.py {last} 2"]
    result = hunt(project, text, "--no-shadow", f"--only={SILU}", command=command)
    assert (result["outcome"], culprits(result)) == ("found" if found else "no_failure", found)


@pytest.mark.variant
def test_tests_that_xdist_would_deal_out_are_compared(project):
    text = """
        import pytest
        nn.GELU.forward = fast_gelu
        @pytest.mark.parametrize("steps", [1, 2, 3])
        def test_trains(steps): train(build(), steps)
    """
    result = hunt(project, text, command=["python", "-m", "pytest", "-n2", "train.py"])
    assert (result["outcome"], result["coverage"]["update"]) == ("no_failure", 6)


@pytest.mark.variant
def test_the_repro_of_a_window_that_only_the_kernel_reads_passes_once_it_is_mended(project):
    project.write(
        "attention.py",
        """
        import torch
        def attend(x, mask, **others): return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)
        """,
    )
    text = """
        import attention
        def banded(x, mask, window):
            back = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
            return F.scaled_dot_product_attention(x, x, x, (back >= 0) & (back <= window))
        attention.attend, mask = banded, torch.ones(9, 9).tril().triu(-3) > 0
        class Net(nn.Linear):
            def forward(self, x): return attention.attend(super().forward(x), mask, window=4)
        Net(8, 8)(torch.randn(2, 9, 8))
    """
    (finding,) = hunt(project, text, "--shrink=20")["findings"]
    assert not [fact for fact in finding["shrunk"]["facts"] if fact.startswith("Fails when")]
    assert project.json("repro", "-o", "repro.py")["exit"] == 0
    path = project.folder / "train.py"
    path.write_text(path.read_text().replace("back <= window", "back < window"))
    assert project.run_alone("repro.py").returncode == 0


@pytest.mark.slow
def test_a_backward_pass_that_is_compiled_under_autocast_has_a_cure(project):
    text = """
        class Router(nn.Linear):
            def forward(self, x):
                with torch.autocast("cpu", enabled=False): return x.float() @ self.weight.T
        model = torch.compile(Router(48, 8, bias=False), backend="aot_eager")
        with torch.autocast("cpu", torch.bfloat16): scores = model(torch.randn(12, 48).bfloat16())
        scores.logsumexp(-1).square().sum().backward()
    """
    (cure,) = culprits(hunt(project, text, "--cure"))
    assert "backward_pass_autocast" in cure[0]


@pytest.mark.slow
def test_a_kernel_that_takes_no_float64_leaves_the_others_calibrated_and_a_checkpoint_whole(project):
    text = """
        class Narrow(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): return x * {torch.float32: 2}[x.dtype]
            @staticmethod
            def backward(ctx, gradient): return 2 * gradient
        class Attention(nn.Module):
            def forward(self, x): return torch.utils.checkpoint.checkpoint(self.attend, x, use_reentrant=False)
            def attend(self, x):
                heads = Narrow.apply(x).bfloat16().view(1, 1, 4, 16)
                return F.scaled_dot_product_attention(heads, heads, heads, torch.ones(4, 4).tril() > 0)[0, 0].float()
        class Container(torch.optim.Optimizer):
            def __init__(self, weights):
                super().__init__(weights := list(weights), {})
                self.inner = torch.optim.AdamW(weights, fused=True)
            def step(self): self.inner.step()
        import torch.utils.checkpoint
        nn.GELU.forward = fast_gelu
        train(build(Attention()), steps=10, kind=Container)
    """
    result = hunt(project, text, "--trust=Narrow")
    assert (result["outcome"], result["notes"]) == ("no_failure", [])
    kernels = against(result)
    assert kernels["aten::scaled_dot_product_attention@3"] == "float64"
    assert [each for each in kernels if each.endswith("@optimizer")] == ["AdamW@optimizer"]


@pytest.mark.slow
def test_controls_end_at_the_failure_and_libraries_are_imported_ahead_while_that_is_safe(project):
    project.write(
        "site-packages/busy.py", "import threading as t\nt.Thread(target=t.Event().wait, daemon=True).start()"
    )
    project.environment["PYTHONPATH"] += f":{project.folder / 'site-packages'}"
    result = hunt(project, "import busy\nF.silu, nn.GELU.forward = fast_silu, fast_gelu\ntrain(build(), steps=10)")
    assert (culprits(result), result["coverage"]["update"]) == ([[SILU]], 10)
    assert [each.partition(",")[0] for each in result["notes"]] == ["Importing busy started threads"]
    trials = project.trials("train-1")
    assert not trials[1].clean  # torch was still imported ahead
    controls = [each.verdict.judged["updates"] for each in trials if each.purpose == "proof" and not each.on]
    shadows = [each.verdict.sites[-1]["calls"] for each in trials if each.purpose == "shadow"]
    assert (set(controls), shadows) == ({1}, [1, limits.MOST_ALIKE_CALLS])
