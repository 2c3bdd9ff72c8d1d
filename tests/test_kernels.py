"""Kernels that have no original, in whole hunts on scripts that are not edited."""

import textwrap

import pytest
from support import culprits

KERNELS = """
    import sys, torch, torch.nn.functional as F
    from torch import nn
    PROJECTS = 0

    def plain(x, weight): return x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt() * weight

    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        rate = x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()
        unit, pull = x * rate, gradient * weight
        return rate * (pull - PROJECTS * unit * (pull * unit).mean(-1, keepdim=True)), (gradient * unit).sum(0)

    class Norm(torch.autograd.Function):
        forward = staticmethod(lambda x, weight: plain(x, weight))
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
        backward = staticmethod(backward)

    class Outside(Norm):
        forward = staticmethod(lambda x, weight: torch.from_numpy(plain(x, weight).numpy()))

    def fused(x, weight): return Outside.apply(x, weight)

    class Layer(nn.RMSNorm):
        def forward(self, x): return self.kernel(x, self.weight)

    def build(*kernels):
        layers = [Layer(16) for _ in kernels]
        for layer, kernel in zip(layers, kernels): layer.kernel = kernel
        return nn.Sequential(nn.Linear(8, 16), *layers, nn.Linear(16, 2))

    def train(model, optimizer=None, call=lambda model, x: model(x)):
        for step in range(3):
            (call(model, torch.randn(4, 8)) - 1).square().mean().backward()
            if optimizer: optimizer.step()
            model.zero_grad()
"""


def hunt(project, text, *options, is_right=False):
    project.write("norms.py", KERNELS.replace("PROJECTS = 0", f"PROJECTS = {int(is_right)}"))
    project.write("train.py", "from norms import *\n" + textwrap.dedent(text))
    return project.json("run", "--repeat=1", *options, "--", "python", "train.py")


def against(result):
    kernels = result["coverage"]["kernels"]
    return {each["id"]: each["against"] for each in kernels if not each["id"].startswith("aten::")}


def checks(result):
    return {each["changes"][0]: each["check"] for each in result["findings"]}


@pytest.mark.slow
def test_a_wrong_backward_is_found_shrunk_reproduced_and_rechecked(project):
    (finding,) = hunt(project, "train(build(Norm.apply, Norm.apply))")["findings"]
    assert (finding["changes"], finding["check"], finding["kernel_wide"]) == (["Norm@1"], "gradient", ["Norm"])
    assert (finding["defined_at"], finding["shrunk"]["elements"] < 8) == ("norms.py:8", True)
    assert "needs the script, up to its first call" in project.run("repro", "-o", "repro.py").stdout
    project.write("norms.py", KERNELS.replace("PROJECTS = 0", "PROJECTS = 1"))
    assert project.run_alone("repro.py").returncode == 0
    result = project.json("recheck")
    assert (result["outcome"], result["findings"][0]["now"]) == ("no_failure", "fixed")
    assert against(result) == {"Norm@1": "autograd", "Norm@2": "autograd"}


@pytest.mark.slow
def test_custom_ops_and_opaque_functions_are_checked_inside_a_checkpoint_too(project):
    text = """
        from torch.utils.checkpoint import checkpoint
        op = torch.library.custom_op("ours::norm", plain, mutates_args=(), schema="(Tensor x, Tensor w) -> Tensor")
        op.register_autograd(backward, setup_context=Norm.setup_context)
        train(build(torch.ops.ours.norm, fused), call=lambda m, x: checkpoint(m[1:], m[0](x), use_reentrant=True))
    """
    found = checks(hunt(project, text, "--shrink=0"))
    assert {name.partition("@")[0]: check for name, check in found.items()} == dict.fromkeys(
        ["ours::norm", "Outside"], "gradient"
    )


@pytest.mark.slow
def test_an_opaque_kernel_passes_only_with_a_reference_which_a_resume_can_give(project):
    result = hunt(project, "train(build(fused))", is_right=True)
    assert (result["outcome"], against(result)) == ("inconclusive", {"Outside@1": "properties"})
    assert "--reference=Outside=DOTTED.NAME" in result["reason"]
    result = project.json("resume", "--reference", "Outside=norms.plain")
    assert (result["outcome"], against(result)) == ("no_failure", {"Outside@1": "reference"})


@pytest.mark.slow
def test_any_function_with_a_reference_is_a_change_at_each_site(project):
    result = hunt(project, "train(build(plain, fused))", "--shrink=0", "--reference=norms.fused=norms.plain")
    assert (culprits(result), checks(result)) == ([["fused@2"]], {"fused@2": None})


def test_a_reference_that_cannot_be_imported_is_an_error_that_names_it(project):
    result = hunt(project, "train(build(fused))", "--reference=Outside=norms.absent")
    assert (result["exit"], "norms.absent cannot be imported" in result["error"]) == (2, True)


OPTIMIZER = """
    class Descent(torch.optim.Optimizer):
        def __init__(self, weights, lr): super().__init__(weights, {"lr": lr})
        def step(self):
            for weight in self.param_groups[0]["params"]: weight.data -= weight.grad * self.defaults["lr"] / 2
    model = build()
"""


@pytest.mark.slow
def test_an_optimizer_that_matches_none_of_torchs_is_blamed_only_with_a_reference(project):
    result = hunt(project, OPTIMIZER + "    train(model, Descent(model.parameters(), 0.1))")
    assert (result["outcome"], against(result)) == ("inconclusive", {"Descent@optimizer": None})
    assert culprits(project.json("resume", "--reference=Descent=torch.optim.SGD")) == [["Descent@optimizer"]]


@pytest.mark.slow
def test_a_class_in_the_place_of_a_librarys_is_a_change(project):
    text = OPTIMIZER + "    torch.optim.SGD = Descent\n    train(model, torch.optim.SGD(model.parameters(), 0.1))"
    assert culprits(hunt(project, text)) == [["Descent@torch.optim.SGD"]]


def test_a_swap_that_misreads_a_strided_incoming_gradient_has_its_site_and_its_strides(project):
    text = """
        class Careless(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x.tanh())
            @staticmethod
            def backward(ctx, g): return g.as_strided(g.shape, (g.shape[1], 1)) / ctx.saved_tensors[0].cosh() ** 2
        nn.Tanh.forward = lambda self, x: Careless.apply(x)
        model = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh())
        train(model, call=lambda model, x: model(x).T.contiguous() * torch.rand(6, 4))
    """
    result = hunt(project, text, "--shrink=6")
    assert (culprits(result), result["sites"][0]["status"]) == ([["lambda@3"]], "wrong_gradient")
    assert "Only with a transposed incoming gradient (strides (1, 4))" in result["findings"][0]["shrunk"]["facts"][0]


@pytest.mark.slow
@pytest.mark.parametrize("reach", ["sliding_window", pytest.param("sliding_window - 1", marks=pytest.mark.variant)])
def test_an_attention_function_that_is_registered_is_a_change_against_the_plain_path(project, reach):
    text = f"""
        from transformers import AttentionInterface, MistralConfig, MistralModel
        def banded(module, query, key, value, mask, scaling, sliding_window, **others):
            back = torch.arange(9)[:, None] - torch.arange(9)
            seen = (back >= 0) & (back <= {reach})
            return F.scaled_dot_product_attention(query, key, value, seen, scale=scaling).transpose(1, 2), None
        AttentionInterface.register("banded", banded)
        sizes = dict(hidden_size=16, intermediate_size=8, num_attention_heads=2, num_key_value_heads=2, vocab_size=9)
        model = MistralModel(MistralConfig(num_hidden_layers=1, sliding_window=4, **sizes))
        model.set_attn_implementation("banded")
        model(torch.arange(9)[None])
    """
    result, site = hunt(project, text, "--shrink=0"), "banded@layers.0.self_attn"
    assert (culprits(result), against(result)) == ([] if "1" in reach else [[site]], {site: "reference"})


@pytest.mark.slow
def test_an_op_of_torchs_that_is_wrong_is_named(project):
    text = "import broken\nnn.Linear(8, 8)(torch.randn(4, 8)).cumsum(-1)"
    project.write(
        "broken.py",
        """
        import torch
        library = torch.library.Library("aten", "IMPL")
        def summed(x, dim, dtype=None): return x @ torch.ones(8, 8).triu(int(x.dtype != torch.float64)).to(x)
        library.m.impl("cumsum", "CPU", summed, False)
        """,
    )
    assert checks(hunt(project, text, "--shrink=0")) == {"aten::cumsum@(outside the model)": "float64"}


@pytest.mark.slow
def test_the_quantised_layer_that_stands_out_is_named_among_packed_ones(project):
    text = """
        class Int8(nn.Module):
            def __init__(self, plain):
                super().__init__()
                self.step = float(plain.weight.abs().max()) / 127
                self.register_buffer("packed", (plain.weight / self.step).round().to(torch.int8))
            def forward(self, x): return x @ self.packed.T.float() * self.step
        model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(5)))
        model[1].weight.data[5] *= 1e-2
        model[2].weight.data[:, 5] *= 1e2
        for place, layer in enumerate(model): model[place] = Int8(layer)
        model(torch.randn(8, 32))
    """
    result = hunt(project, text)
    assert result["quantised"]["leave"] == [each for (each,) in culprits(result)] == ["Int8@2"], result
