"""Unedited scripts with real Triton kernels."""

import pytest
from support import ROOT, culprits

pytestmark = pytest.mark.gpu

LIGER = """
    import sys, torch
    from liger_kernel.transformers import apply_liger_kernel_to_llama, rms_norm
    from transformers import LlamaConfig, LlamaForCausalLM

    apply_liger_kernel_to_llama()
    sizes = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes)).to("cuda", torch.bfloat16)
    model.model.layers[1].input_layernorm.offset = float(sys.argv[1])  # which only Liger's kernel reads
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1000):
        tokens = torch.randint(2048, (2, 64), device="cuda")
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""
AUTOTUNED = """
    import torch, triton, triton.language as tl

    def grid(given): return (triton.cdiv(given["n"], given["BLOCK"]),)
    configs = [triton.Config({"BLOCK": 32 << shift}) for shift in range(8)]

    def the_last_is_fastest(call, quantiles, times=iter(range(99, 0, -1))): return [next(times)] * 3

    @triton.autotune(configs, key=["n"], do_bench=the_last_is_fastest)
    @triton.jit
    def relu_kernel(x, y, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK) % 2048  # the bug: too few for the largest block
        tl.store(y + at, tl.maximum(tl.load(x + at, at < n), 0), at < n)

    def relu(x, inplace=False):
        relu_kernel[grid](x, y := torch.zeros_like(x), x.numel())
        return y

    torch.nn.functional.relu = relu
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU()).cuda()
    with torch.no_grad():
        model(torch.randn(64, 256, device="cuda"))
"""
COMPILED = """
    import sys, torch, triton, triton.language as tl
    from torch import nn

    @triton.jit
    def silu_kernel(x, y, n, slope):
        at = tl.program_id(0) * 256 + tl.arange(0, 256)
        value = tl.load(x + at, at < n)
        tl.store(y + at, value * tl.sigmoid(slope * value), at < n)

    def fast_silu(slope):
        def forward(x):
            silu_kernel[(triton.cdiv(x.numel(), 256),)](x, y := torch.empty_like(x), x.numel(), slope)
            return y
        return forward

    model = nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.LayerNorm(128)).cuda()
    model[1].forward, model[3].forward = fast_silu(1.0), fast_silu(float(sys.argv[1]))
    model = torch.compile(model)
    with torch.no_grad():
        for _ in range(3):
            model(torch.randn(32, 64, device="cuda"))
"""
LAUNCHER = """
    import torch, triton, triton.language as tl

    @triton.jit
    def silu_kernel(x, y):
        at = tl.program_id(0) * 128 + tl.arange(0, 128)
        tl.store(y + at, tl.load(x + at) * tl.sigmoid(tl.load(x + at)))

    class SiLU(torch.nn.Module):
        def forward(self, x):
            silu_kernel[(len(x),)](x, y := torch.empty_like(x))
            return y
"""
REBINDS_THE_KERNEL = """
    import ops, torch, triton, triton.language as tl

    @triton.heuristics({"BLOCK": lambda _: 128})
    @triton.jit
    def tuned(x, y, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, tl.load(x + at) / (1 + tl.exp(-SLOPE * tl.load(x + at))))

    ops.silu_kernel = tuned
    with torch.no_grad():
        torch.nn.Sequential(torch.nn.Linear(64, 128), ops.SiLU()).cuda()(torch.randn(32, 64, device="cuda"))
"""


@pytest.mark.parametrize("offset", [0, 0.2])
def test_a_script_that_applies_liger(project, offset):
    pytest.importorskip("liger_kernel")
    project.write("train.py", LIGER)
    result = project.json("run", "--shrink=0", "--repeat=1", "--", "python3", "train.py", offset)
    assert culprits(result) == [["LigerRMSNorm@model.layers.1.input_layernorm"]] * bool(offset), result
    assert (result["outcome"], result["reason"]) == ("found" if offset else "no_failure", ""), result
    assert len(result["sites"]) == 9
    result = project.json("diff")
    first, ran = result["first_divergence"], result["divergence"]["ran"]
    assert (first and first["site"]) == ("model.layers.1.input_layernorm" if offset else None), result["divergence"]
    assert result["outcome"] == ("found" if offset else "no_failure")
    calls = [each for row in ran for each in row["by_inputs"]]
    print({each["fallback"] for each in calls})
    assert any("Triton _rms_norm_forward_kernel" in each["launches"] for each in calls), ran
    assert not [each for each in calls if "original" in each["fallback"] or "Triton cdiv" in each["launches"]]


def test_the_wrong_config_among_eight_is_named(project):
    project.write("run.py", AUTOTUNED)
    result = project.json("run", "--shrink=0", "--", "python3", "run.py")
    assert culprits(result) == [["relu@torch.nn.functional.relu"]], result
    configs = result["findings"][0]["configs"]
    assert [row["config"].partition(",")[0] for row in configs if row["status"] != "pass"] == ["BLOCK=4096"]
    assert len(configs) == 8


@pytest.mark.parametrize("slope", [1, 1.1])
def test_a_script_that_compiles_its_model_around_triton_kernels(project, slope):
    project.write("run.py", COMPILED)
    result = project.json("run", "--shrink=0", "--repeat=1", "--", "python3", "run.py", slope)
    assert culprits(result) == [["forward@3"]] * (slope != 1), result
    assert (result["outcome"], result["reason"]) == ("no_failure" if slope == 1 else "found", ""), result


@pytest.mark.parametrize("slope", ["1", "1.1"])
def test_a_triton_kernel_in_the_place_of_another(project, slope):
    project.write("ops.py", LAUNCHER)
    project.write("run.py", REBINDS_THE_KERNEL.replace("SLOPE", slope))
    result = project.json("run", "--repeat=1", "--", "python3", "run.py")
    assert culprits(result) == [["tuned@ops.silu_kernel"]] * (slope != "1"), result
    assert (result["outcome"], result["reason"]) == ("no_failure" if slope == "1" else "found", ""), result


def test_a_lowering_fault_in_one_layer_is_traced_through_triton(project):
    hunt = ROOT / "tests/cases/planted_lowering.py"
    location = project.json("run", hunt, "--locate", "--shrink", 0, "--jobs", 3, DEVICE="cuda")["location"]
    assert (location["name"], location["source"]["module"]) == ("aten.sigmoid.default", "layers.7")
    assert location["source"]["text"] == "gate = torch.sigmoid(gate)"
    assert project.json("run", hunt, "--locate", "--repeat=1", DEVICE="cuda", LAYER="none")["outcome"] == "no_failure"


DIRECT = """
    import sys, torch, triton, triton.language as tl
    from torch import nn

    def grid(given): return (triton.cdiv(given["n"], given["BLOCK"]),)
    def the_first_is_fastest(call, quantiles, times=iter(range(999))): return [next(times)] * 3
    FAULT = sys.argv[1]

    @triton.jit
    def squared_relu(x, y, n, SLOPE: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        value = tl.maximum(tl.load(x + at, at < n).to(tl.float32), 0)
        tl.store(y + at, tl.load(y + at, at < n) * value * SLOPE if SLOPE else value * value, at < n)

    class SquaredRelu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            squared_relu[grid](x, y := torch.empty_like(x), x.numel(), 0, 1024)
            return y
        @staticmethod
        def backward(ctx, gradient):
            (x,), y = ctx.saved_tensors, gradient.contiguous().clone()
            squared_relu[grid](x, y, x.numel(), 1 if FAULT == "gradient" else 2, 1024)
            return y

    configs = [triton.Config({"BLOCK": 256 << shift}) for shift in range(4)]

    @triton.autotune(configs, ["n"], do_bench=the_first_is_fastest)
    @triton.jit
    def double_kernel(x, y, n, stores, MOST: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK) % MOST
        tl.store(y + at, 2 * tl.load(x + at, at < n), at < stores)

    def double(x):
        y, stores = torch.zeros_like(x), x.numel() + 9 * (FAULT == "memory")
        double_kernel[grid](x, y, x.numel(), stores, 1024 if FAULT == "config" else 4096)
        return y

    class Net(nn.Linear):
        def forward(self, x): return SquaredRelu.apply(super().forward(double(x)))

    model = Net(100, 96).cuda()
    for step in range(3):
        with torch.autocast("cuda", torch.bfloat16):
            model(torch.randn(50, 100, device="cuda")).float().square().mean().backward()
"""
LINEAR_ATTENTION = """
    import os, sys, torch, triton
    os.environ["FLA_CACHE_RESULTS"] = "1"  # no template imports what follows a variable
    usual = triton.runtime.Autotuner.__init__
    def with_two_configs(tuner, *args, **kwargs):  # compiling them all takes many minutes
        usual(tuner, *args, **kwargs)
        tuner.configs = tuner.configs[:2]
    triton.runtime.Autotuner.__init__ = with_two_configs
    import fla.layers

    layer = getattr(fla.layers, sys.argv[1])(hidden_size=128, num_heads=2, mode="chunk").to("cuda", torch.bfloat16)
    optimizer = torch.optim.AdamW(layer.parameters())
    for step in range(3):
        layer(torch.randn(2, 150, 128, device="cuda", dtype=torch.bfloat16))[0].float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("check", "kernel"),
    [("gradient", "SquaredRelu"), ("memory", "double_kernel"), ("config", "double_kernel"), ("", "")],
)
def test_a_triton_kernel_that_the_model_calls_is_held_against_itself(project, check, kernel):
    project.write("run.py", DIRECT)
    result = project.json("run", "--repeat=1", "--shrink=8", "--", "python3", "run.py", check)
    found = [(each["changes"], each["check"]) for each in result["findings"]]
    assert found == ([([f"{kernel}@model"], check)] if check else []), result
    if check == "gradient":
        assert result["findings"][0]["shrunk"]["elements"] == 96, result
        assert "up to its first call" in project.run("repro", "-o", "repro.py").stdout
        project.write("run.py", DIRECT.replace("sys.argv[1]", "''"))
        assert project.run_alone("repro.py").returncode == 0
    elif not check:
        own = [each["against"] for each in result["coverage"]["kernels"] if not each["id"].startswith("aten::")]
        assert (result["outcome"], own) == ("inconclusive", ["properties"] * 2), result


def test_a_layer_of_flash_linear_attention_is_held_against_the_shipped_references(project):
    pytest.importorskip("fla.layers")
    project.write("run.py", LINEAR_ATTENTION)
    result = project.json("run", "--repeat=1", "--", "python3", "run.py", "GatedLinearAttention")
    against = {each["id"].partition("@")[0]: each["against"] for each in result["coverage"]["kernels"]}
    assert (result["outcome"], against["chunk_gla"]) == ("no_failure", "reference"), result
