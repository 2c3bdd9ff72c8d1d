"""Hunts on a real NVIDIA GPU."""

import pytest
from support import ROOT, by_change, culprits

pytestmark = pytest.mark.gpu

WILD_KERNEL = """
    import triton, triton.language as tl

    @triton.jit
    def relu_kernel(source, target, count, offset, BLOCK: tl.constexpr):
        places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(source + places, mask=places < count)
        tl.store(target + places + offset, tl.maximum(values, 0), mask=places < count)

    def relu(module, x):
        y = torch.empty_like(x)
        relu_kernel[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), 1 << 40 if x.shape[-1] == 48 else 0, 256)
        return y

    widths = [32, 32, 32, 48, 32, 32, 32]
    hunt = kbisect.Hunt(
        model=lambda: nn.Sequential(*(nn.Sequential(nn.Linear(a, b), nn.ReLU()) for a, b in zip(widths, widths[1:]))),
        inputs=lambda: torch.randn(16, 32),
        changes=[kbisect.Replace(nn.ReLU, relu), kbisect.Replace(nn.Linear, nn.Linear.forward)],
        device="cuda" if torch.cuda.is_available() else "cpu",
        timeout=60,
    )
"""


def test_the_kernels_demo(project):
    result = project.json("demo", "--device", "cuda")
    assert (result["exit"], result["outcome"], result["notes"]) == (0, "found", [])
    assert project.session("kernels-1").state.traits["device"].startswith("cuda")


def test_an_illegal_address_is_blamed_on_its_kernel_alone(project):
    project.hunt(WILD_KERNEL)
    result = project.json("run", "hunt.py")
    assert culprits(result) == [["relu@2.1"]]
    assert "illegal" in by_change(result)["relu@2.1"]["signature"]
    assert not result["notes"]  # torch.cuda.is_available() at import did not cost the fork


def test_cuda_started_at_import_makes_it_fall_back(project):
    project.hunt("""
        x = torch.ones(4, device="cuda")
        hunt = kbisect.Hunt(test=lambda: x.sum() == 4 + (2 in ON), changes=toggles(4), timeout=60)
    """)
    result = project.json("run", "hunt.py")
    assert culprits(result) == [["t2"]]
    assert result["stderr"].count("started CUDA") == 1


def test_a_compile_hunt(project):
    project.hunt("""
        def halve(graph):
            for node in graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
                node.target = torch.ops.aten.abs.default
        flags = {"aggressive_fusion": True, "epilogue_fusion": False, "shape_padding": False, "permute_fusion": True}
        hunt = kbisect.Hunt(
            model=lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.LayerNorm(64)),
            inputs=lambda: torch.randn(32, 64), compile=True, device="cuda", timeout=120,
            changes=[*(kbisect.Flag(f"inductor.{name}", value) for name, value in flags.items()),
                     kbisect.Flag("inductor.post_grad_custom_post_pass", halve, name="pass")],
        )
    """)
    result = project.json("run", "hunt.py")
    assert (culprits(result), result["notes"]) == ([["pass"]], [])


RELU = """
    class Model(nn.Module):
        def forward(self, x): return x.relu()
    def get_inputs(): return [torch.rand(2048, 4096) - 0.5]
"""
TRITON = """
    import triton, triton.language as tl

    @triton.jit
    def relu(source, target, count, BLOCK: tl.constexpr):
        places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(source + places, mask=places < count)
        tl.store(target + places, tl.maximum(values, 0), mask=(places < count) {also})

    side = torch.cuda.Stream()
    class ModelNew(nn.Module):
        def forward(self, x):
            x = x.contiguous()
            y = torch.empty_like(x)
            {before}
            with torch.cuda.stream({stream}):
                relu[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), 1024, num_warps=1)
            {after}
            return y
"""


def test_eval_of_triton_solutions(project):
    main, wait, join = (
        "torch.cuda.current_stream()",
        "side.wait_stream(torch.cuda.current_stream())",
        "torch.cuda.current_stream().wait_stream(side)",
    )
    project.write("relu.py", RELU)
    for name, also, stream, before, after in [
        ("a_right", "", main, "", ""),
        ("b_joined", "", "side", wait, join),
        ("c_skips_zeros", "& (values > 0)", main, "", ""),
        ("d_never_waits", "", "side", "", join),
        ("e_never_joins", "", "side", wait, ""),
    ]:
        project.write(f"run/{name}.py", TRITON.format(also=also, stream=stream, before=before, after=after))
    result = project.json("eval", "--problem", "relu.py", "--code", "run", "--profile", "--jobs", 5, "--timeout", 90)
    right, joined, skips, *racing = result["evaluations"]
    assert (right["error"], joined["error"]) == (None, None)
    (kernel,) = right["kernels"]
    assert (kernel["name"], kernel["grid"], kernel["block"], kernel["calls"]) == ("relu", [8192, 1, 1], [32, 1, 1], 1)
    assert kernel["registers"] > 0
    assert "small blocks" in right["perf_analysis"]
    assert "no custom kernel" not in right["perf_analysis"]
    assert "never written" in skips["error"]
    for row, probe in zip(racing, ("late inputs", "late side streams"), strict=True):
        assert {suite["suite"]: suite["status"] for suite in row["suites"]}[probe] == "wrong_result"


def test_a_slowdown_on_a_side_stream_counts(project):
    project.hunt("""
        def busy(module, x):
            with torch.cuda.stream(torch.cuda.Stream()): torch.cuda._sleep(50_000_000)
            return x.relu()
        hunt = kbisect.Hunt(lambda: nn.Sequential(nn.ReLU()), lambda: torch.randn(99), [kbisect.Replace("0", busy)],
                            device="cuda", slower_than=10, timeout=60)
    """)
    assert project.json("run", "hunt.py")["findings"][0]["status"] == "slow"


def test_the_triton_demo_gives_a_repro_that_fails(project):
    result = project.json("demo", "triton")
    shrunk = result["findings"][0]["shrunk"]
    assert (result["exit"], shrunk["elements"] < 100) == (0, True)
    assert any("no multiple of 32" in fact for fact in shrunk["facts"]), shrunk
    assert project.json("repro")["needs"] == "torch and the kernel's own file"


@pytest.mark.parametrize("is_faulty", [False, True])
def test_liger_on_a_small_llama(project, is_faulty):
    pytest.importorskip("liger_kernel")
    faulty = "lambda model: (apply_liger_kernel_to_llama(model=model), setattr(norm(model), 'offset', 0.01))"
    text = (ROOT / "examples/liger.py").read_text() + "norm = lambda model: model.model.layers[1].input_layernorm"
    project.write("hunt.py", text.replace("apply_liger_kernel_to_llama,", f"{faulty},") if is_faulty else text)
    result = project.json("run", "hunt.py", "--shrink=3")
    assert culprits(result) == [["liger@model.layers.1.input_layernorm"]] * is_faulty
    assert (result["outcome"], result["hidden_sites"]) == ("found" if is_faulty else "no_failure", [])
    assert len(result["sites"]) == len(project.session().state.changes) == 12


def test_compiled_resnet18_passes_with_torchs_default_precision(project):
    pytest.importorskip("torchvision")
    project.hunt("""
        from torchvision.models import resnet18
        hunt = kbisect.Hunt(resnet18, lambda: torch.randn(8, 3, 224, 224), compile=True, device="cuda")
    """)
    result = project.json("run", "hunt.py", "--repeat=1")
    assert (result["outcome"], result["reason"]) == ("no_failure", "")


LIGER_STEPS = """
    import dataclasses
    from liger_kernel.transformers import rms_norm
    from examples.liger import hunt, inputs
    stock, build = rms_norm.LigerRMSNormFunction.apply, hunt.model
    def model():
        built = build()
        built.model.layers[1].input_layernorm.weight.calls = 0
        return built
    def goes_wrong_late(x, weight, *rest):
        if {is_faulty} and hasattr(weight, "calls"):
            weight.calls += 1
        return stock(x, weight, *rest) * (3 if getattr(weight, "calls", 0) > 6 else 1)
    rms_norm.LigerRMSNormFunction.apply = goes_wrong_late
    hunt = dataclasses.replace(hunt, model=model, outputs=None, backward=False, dtype="bfloat16", {keywords})
"""


@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.parametrize(
    "keywords",
    [
        "optimizer=lambda model: torch.optim.AdamW(model.parameters()), steps=20",
        "train=False, inputs=lambda: inputs()['input_ids'], generate={'max_new_tokens': 20, 'pad_token_id': 0}",
    ],
)
def test_liger_in_a_training_run_and_a_generation(project, keywords, is_faulty):
    pytest.importorskip("liger_kernel")
    project.hunt(LIGER_STEPS.format(keywords=keywords, is_faulty=is_faulty))
    result = project.json("run", "hunt.py", "--shrink=0", "--repeat=1")
    said = [(each["changes"], each["detail"][:7]) for each in result["findings"]]
    assert said == [(["liger@model.layers.1.input_layernorm"], "step 6:")] * is_faulty, result
    assert (result["outcome"], result["reason"]) == ("found" if is_faulty else "no_failure", ""), result
    assert {row["status"] for row in result["sites"] if "layers.1.input" not in row["change"]} == {"pass"}
