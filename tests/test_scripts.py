"""Unedited scripts: their swaps discovered, and their tensors compared step by step."""

import shutil

import pytest
import torch
from support import ROOT, by_change, culprits, variants

from kbisect.changes import module_swaps

NET = """
    import sys, types, torch, torch.nn.functional as F
    from torch import nn

    class Norm(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight, self.eps = nn.Parameter(1 + torch.rand(width)), 1e-6
        def forward(self, x): return self.weight * x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()

    class Gated(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.gate, self.up, self.act = nn.Linear(width, width), nn.Linear(width, width), F.silu
        def forward(self, x): return self.act(self.gate(x)) * self.up(x)

    def build(): return nn.Sequential(nn.Linear(16, 16), Norm(16), Gated(16), Norm(16), nn.Linear(16, 4))

    def train(model, steps=12, batch=lambda: torch.randn(8, 16)):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(steps):
            model(batch()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
"""
START = "import net\nfrom net import *\n"
WRONG_NORM = """
def fast(self, x): return F.rms_norm(x, (16,), self.weight, self.eps) * (1.01 if hasattr(self, "is_odd") else 1)
Norm.forward = fast
def odd(model):
    model[3].is_odd = True
    return model
"""
LLAMA = {
    "none": None,
    "norm": ("fast_norm@model.layers.2.post_attention_layernorm", "wrong_result", "step 0"),
    "attention": (
        "fast_attention@transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS['sdpa']",
        "wrong_result",
        "step 0",
    ),
    "silu": ("fast_silu@torch.nn.functional.silu", "wrong_gradient", "step 0"),
    "rope": ("fast_rope@transformers.models.llama.modeling_llama.apply_rotary_pos_emb", "wrong_result", "step 6"),
    "head": ("ChunkedHead@lm_head", "wrong_result", "step 0"),
}


def script(project, *parts, name="train.py"):
    project.write("net.py", NET)
    texts = [project.write(name, part).read_text() for part in parts]
    return project.write(name, START + "\n".join(texts))


def hunt(project, *options, command=("python", "train.py")):
    return project.json("run", "--shrink=0", "--repeat=1", *options, "--", *command)


FIRST_SHOWS = {
    "none": None,
    "norm": (0, "forward", "model.layers.2.post_attention_layernorm"),
    "attention": (0, "forward", "model.layers.0.self_attn"),
    "silu": (0, "backward", "model.layers.3.mlp.act_fn"),
    "rope": (6, "forward", "model.layers.0.self_attn"),
    "head": (0, "forward", "lm_head"),
}


@pytest.mark.parametrize("bug", variants(LLAMA, in_ci=["rope"]))
@pytest.mark.slow
def test_a_llama_script(project, bug):
    shutil.copy(ROOT / "tests/cases/train_llama.py", project.folder)
    result = project.json("run", "--", "python", "train_llama.py", bug)
    found = [(*each["changes"], each["status"], each["detail"][:6]) for each in result["findings"]]
    assert (result["outcome"], found) == (("found", [LLAMA[bug]]) if LLAMA[bug] else ("no_failure", []))
    assert (result["trials"] <= 15, result["steps"], len(result["sites"])) == (True, 10, 13)
    first = project.json("diff")["first_divergence"]
    assert (first and (first["step"], first["pass"], first["site"])) == FIRST_SHOWS[bug]


EVERY_KIND = """
    import functools
    def silu(x, inplace=False): return x * x.sigmoid()
    F.silu = silu

    class FastNorm(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight = nn.Parameter(1 + torch.rand(width))
        def forward(self, x): return F.rms_norm(x, (16,), self.weight, 1e-6)
    net.Norm = FastNorm

    class Fused(nn.Module):
        def __init__(self, old):
            super().__init__()
            self.w, self.b = (nn.Parameter(torch.cat(pair)) for pair in zip(old.gate.parameters(), old.up.parameters()))
        def forward(self, x):
            gate, up = F.linear(x, self.w, self.b).chunk(2, -1)
            return F.silu(gate) * up

    class Op(nn.Module):
        def forward(self, x): return self._forward_method(x)
        def forward_native(self, x): return x.tanh()
        def forward_cpu(self, x): return 2 * (2 * x).sigmoid() - 1

    library = torch.library.Library("aten", "IMPL")
    def sine(x): return (x - torch.pi / 2).cos()
    library.impl("sin", sine, "CPU")

    class Sine(nn.Module):
        def forward(self, x): return x.sin()

    model = nn.Sequential(Gated(16), Op(), Sine(), *build())
    model[1]._forward_method = model[1].forward_cpu
    model[5] = Fused(model[5])
    model[7] = nn.Linear(16, 2)  # a new head
    model[3].forward = torch.autocast("cpu", enabled=False)(model[3].forward)  # a wrapper
    train(model, 2)
    def late(self, x): return x @ self.weight.T + self.bias
    model[7].forward = types.MethodType(late, model[7])
    train(model)
"""


@pytest.mark.slow
def test_each_kind_of_swap_is_listed_and_can_be_turned_off_and_nothing_else_is(project):
    lines = script(project, EVERY_KIND).read_text().splitlines()
    listed = project.json("init", "--", "python", "train.py")["changes"]
    assert {
        each["id"]: each["made_at"] and lines[int(each["made_at"].partition(":")[2]) - 1][:14] for each in listed
    } == {
        "sine@torch.ops.aten.sin": 'library.impl("',
        "silu@torch.nn.functional.silu": "F.silu = silu",
        "forward_cpu@1": "model[1]._forw",
        "FastNorm@4": "net.Norm = Fas",
        "Fused@5": "model[5] = Fus",
        "FastNorm@6": "net.Norm = Fas",
        "late@7": "model[7].forwa",
    }
    assert not (project.folder / "sessions").exists()
    result = hunt(project)
    assert (result["outcome"], result["reason"], result["notes"]) == ("no_failure", "", [])
    assert 0 < project.trials("train-1")[2].verdict.margin < 1


@pytest.mark.parametrize(
    ("right", "wrong", "culprit"),
    [
        ("x * x.sigmoid()", "x * x.sigmoid().detach()", "silu@torch.nn.functional.silu"),
        ("F.silu(gate) * up", "F.silu(up) * gate", "Fused@5"),
        pytest.param("torch.pi / 2", "1.57", "sine@torch.ops.aten.sin", marks=pytest.mark.variant),
        pytest.param("self.weight, 1e-6)", "self.weight, 1e-3)", "FastNorm@4", marks=pytest.mark.variant),
    ],
)
def test_off_is_the_original_code(project, right, wrong, culprit):
    script(project, EVERY_KIND.replace(right, wrong))
    assert project.json("run", f"--only={culprit}", "--", "python", "train.py")["outcome"] == "found"


@pytest.mark.slow
def test_a_finding_resumes_shrinks_and_has_a_repro_that_passes_once_it_is_mended(project):
    path = script(project, WRONG_NORM, "train(odd(build()))")
    assert project.json("run", "--max-trials=3", "--", "python", "-u", "train.py")["outcome"] == "stopped"
    (finding,) = project.json("resume")["findings"]
    assert (finding["changes"], finding["made_at"]) == (["fast@3"], {"fast@3": "train.py:5"})
    assert finding["shrunk"]["elements"] == 16
    assert project.json("repro", "-o", "repro.py")["needs"] == "the script, up to its first call"
    path.write_text(path.read_text().replace("1.01", "1"))
    assert project.run_alone("repro.py").returncode == 0


def test_a_swap_that_cannot_be_turned_off_is_said_to_be(project):
    script(
        project,
        """
        class Packed(nn.Module):
            def __init__(self, old):
                super().__init__()
                self.register_buffer("codes", (old.weight * 127).to(torch.int8))
            def forward(self, x): return x @ self.codes.T.float() / 127
        model = build()
        model[0] = Packed(model[0])
        train(model)
        """,
    )
    result = hunt(project)
    assert (result["outcome"], [row["change"] for row in result["stuck"]]) == ("inconclusive", ["Packed@0"])


@pytest.mark.parametrize("alike", [0, 4], ids=["at once", "after the first baseline"])
def test_batches_that_no_seed_reaches_blame_nothing(project, alike):
    script(
        project,
        WRONG_NORM,
        f"""
        with open("runs", "a") as runs: count = runs.tell() + runs.write(".")
        shift = count * (count > {alike} and not (0 < {alike} and count > 13 and count % 2))  # then some pass by luck
        train(odd(build()), batch=lambda: torch.ones(8, 16) * (1 + shift))
        """,
    )
    result = hunt(project, "--allow-writes=.")
    assert (result["outcome"], "batches differ from run to run" in result["reason"]) == ("inconclusive", True)


@pytest.mark.slow
def test_a_script_that_only_compiles_is_compared_with_eager(project):
    script(
        project,
        """
        import numpy, random
        def backend(graph, inputs): return lambda *args: [each * 1.01 for each in graph(*args)]
        model = build()
        run = torch.compile(lambda x: model(x), backend=backend)
        for _ in range(12): run(torch.randn(8, 16) * random.random() * numpy.random.default_rng().random())
        """,
    )
    result = hunt(project)
    assert (result["outcome"], "a constant factor of 1.01" in result["reason"]) == ("baseline_fails", True)
    assert hunt(project, "--no-compare", "--steps=2")["outcome"] == "no_failure"


WRAPPED = {
    "compiled": "model = torch.compile(model, backend='aot_eager')",
    "compiled in place": "model.compile(backend='aot_eager')",
    "a compiled part": "model[3] = torch.compile(model[3], backend='aot_eager')",
    "a wrapper that forwards attributes": """
        class Adapter(nn.Module):
            def __init__(self, inner):
                super().__init__()
                self.inner = inner
            def __getattr__(self, name):
                return self._modules["inner"] if name == "inner" else getattr(self.inner, name)
            def forward(self, x): return self.inner(x)
        model = Adapter(model)
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("way", variants(WRAPPED, in_ci=["compiled"]))
def test_a_wrapped_model_gets_the_verdicts_of_a_bare_one(project, way):
    script(project, WRONG_NORM, "model = build()", WRAPPED[way], "train(model)")
    assert hunt(project, "--steps=2")["outcome"] == "no_failure"
    script(project, WRONG_NORM, "model = odd(build())", WRAPPED[way], "train(model)")
    assert culprits(hunt(project, "--steps=2")) == [["fast@inner.3" if "wrapper" in way else "fast@3"]]


@pytest.mark.slow
def test_two_ranks_under_torchrun(project):
    script(
        project,
        WRONG_NORM,
        """
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(odd(build()))
        train(model, batch=lambda: torch.randn(8, 16) + torch.distributed.get_rank())
        """,
    )
    command = ["torchrun", "--nproc-per-node=2", "train.py"]
    results = [hunt(project, "--steps=3", f"--only=fast@{site}", command=command) for site in (1, 3)]
    assert [(each["outcome"], each["notes"]) for each in results] == [("no_failure", []), ("found", [])]


def test_a_ranks_segfault_is_that_under_record(project):
    project.write(
        "work.py",
        """
        import ctypes, os, time
        from torch.distributed.elastic.multiprocessing.errors import record
        @record
        def main(): ctypes.string_at(0) if os.environ["RANK"] == "1" else time.sleep(100)
        main()
        """,
    )
    result = hunt(project, "--arg=x", "--only=x", command=["torchrun", "--nproc-per-node=2", "work.py"])
    assert (result["findings"][0]["status"], "SIGSEGV" in result["findings"][0]["detail"]) == ("crash", True)


@pytest.mark.slow
def test_under_pytest_two_failing_tests_are_two_failures(project):
    project.write(
        "test_it.py",
        """
        import os, pytest
        def check(name): assert name not in os.environ
        @pytest.mark.xfail
        def test_known(): assert False
        @pytest.mark.parametrize("name", ["A", "B"])
        def test_unset(name): check(name)
        """,
    )
    found = by_change(
        hunt(project, "--env=A=1", "--env=B=1", command=["python", "-m", "pytest", "-p", "no:cacheprovider"])
    )
    assert [found[f"{name}=1"]["detail"].partition(": ")[0] for name in "AB"] == [
        f"test_it.py::test_unset[{name}]" for name in "AB"
    ]
    assert found["A=1"]["signature"] != found["B=1"]["signature"]


@pytest.mark.slow
def test_compare_holds_a_given_change_against_the_reference(project):
    script(project, "import os", "F.silu = (lambda x: x.relu()) if 'FAST' in os.environ else F.silu", "train(build())")
    result = hunt(project, "--env=FAST=1", "--compare", "--only=FAST=1", command=["python", "-m", "train"])
    assert (culprits(result), result["steps"]) == ([["FAST=1"]], 10)


@pytest.mark.slow
def test_the_demo(project):
    assert culprits(project.json("demo", "script", "--shrink=0")) == [["fast_gelu@torch.nn.functional.gelu"]]


def test_a_twin_draws_no_matrix_and_runs_on_the_weights_that_it_is_lent():
    class Old(torch.nn.Module):
        def __init__(self):
            super().__init__()
            before, self.layer = torch.get_rng_state(), torch.nn.Linear(4, 4, bias=False)
            self.has_drawn = not torch.equal(before, torch.get_rng_state())
            self.scale = torch.nn.init.constant_(torch.nn.Parameter(torch.empty(1, 4)), 3)

        def forward(self, x):
            return self.layer(x) * self.scale

    new, x = Old(), torch.randn(2, 4)
    expected = new(x)
    new.renamed = new._parameters.pop("scale")
    original_module = module_swaps.built_anew(Old, (), {})
    assert (new.has_drawn, original_module.has_drawn) == (True, False)
    assert torch.equal(module_swaps.forward_of(original_module, new, by_value=False)(new, x), expected)


def test_a_script_behaves_under_the_probe_as_it_does_alone(project):
    project.write("my_kbisect_kernels.py", "def fast(self, x): return x * self.weight")
    script(
        project,
        """
        import gc, weakref, my_kbisect_kernels
        class Remembering:
            def __new__(cls, *args, **kwargs):
                made = super().__new__(cls)
                made.__dict__["given"] = kwargs
                return made
        class Published(nn.Module, Remembering):
            def __init__(self, width): super().__init__()
        assert Published(width=3).given == {"width": 3}
        Norm.forward = my_kbisect_kernels.fast
        train(first := build(), 1)
        gone = [weakref.ref(each) for each in (first, first[1], first[0].weight)]
        del first
        gc.collect()
        assert [each() for each in gone] == [None] * 3
        """,
    )
    listed = project.json("init", "--", "python", "train.py")
    assert [each["id"] for each in listed["changes"]] == ["fast@1", "fast@3"]
    project.json("run", "--max-trials=1", "--", "python", "train.py")
    assert project.trials("train-1")[0].verdict.status == "pass"


def test_a_fault_in_the_probe_is_kbisects_own_and_keeps_its_frames(project):
    fault = "sys.modules['kbisect.changes.swaps'].Switchboard.lifted = lambda self: self.no_such_thing"
    script(project, WRONG_NORM, fault, "train(build())")
    process = project.start("run", "--", "python", "train.py")
    errors = process.communicate()[1]
    assert (process.returncode, "kbisect/execution/driver.py" in errors) == (70, True)
    assert "makes no swap" not in errors and "flaky" not in errors


@pytest.mark.slow
def test_a_hunt_file_and_a_script_of_one_model_agree(project):
    kernel = WRONG_NORM.replace("Norm.forward = fast", "")
    script(project, kernel, "Norm.forward = fast", "train(odd(build()), 3)")
    declaration = """
        import kbisect
        hunt = kbisect.Hunt(
            lambda: odd(build()),
            lambda: torch.randn(8, 16),
            [kbisect.Replace(Norm, fast)],
            loss=lambda output: output.square().mean(),
            optimizer=lambda model: torch.optim.AdamW(model.parameters()),
            steps=3,
        )
    """
    script(project, kernel, declaration, name="hunt.py")

    def answer(*workload):
        result = project.json("run", "--diff", *workload)
        first = result["first_divergence"]
        return {
            "findings": [(each["changes"], each["status"], each["shrunk"]["elements"]) for each in result["findings"]],
            "sites": [(row["change"], row["status"]) for row in result["sites"]],
            "first": [first[key] for key in ("step", "pass", "site", "tensor", "kernels")],
            "modules": [(row["site"], row["pass"], row["own"] > 1) for row in result["divergence"]["modules"]],
        }

    declared = answer("hunt.py")
    assert declared == answer("--", "python", "train.py")
    assert declared["findings"] == [(["fast@3"], "wrong_result", 16)]
    assert declared["first"] == [0, "forward", "3", "output", ["fast@3"]]


@pytest.mark.parametrize("swap", ["Norm.forward = fast", "model.forward = types.MethodType(fast, model)"])
def test_accelerates_autocast_stays_round_a_swapped_model_whether_that_is_on_or_off(project, swap):
    script(
        project,
        f"""
        from accelerate import Accelerator
        class Witness:
            def __radd__(self, value):
                assert torch.is_autocast_enabled("cpu") or value.dtype == torch.float64
                return value + 1e-6
        model = Norm(16)
        model.eps = Witness()
        def fast(self, x): return 1.1 * self.weight * x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        {swap}
        train(Accelerator(mixed_precision="bf16", cpu=True).prepare(model), 2)
        """,
    )
    (finding,) = hunt(project)["findings"]
    assert (finding["changes"], finding["status"]) == (["fast@model"], "wrong_result")
