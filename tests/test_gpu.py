"""Hunts on a real NVIDIA GPU."""

import pytest
from support import by_change, culprits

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
