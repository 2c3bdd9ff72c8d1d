"""AutoKernel workspaces."""

import json

import pytest
from support import culprits

MODEL = """
    import torch, torch.nn.functional as F
    from torch import nn

    def apply_rotary_pos_emb(q, k, cos, sin):
        turn = lambda x: torch.cat((-x[..., 4:], x[..., :4]), -1)
        return q * cos + turn(q) * sin, k * cos + turn(k) * sin

    class GemmaRMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.eps = nn.Parameter(torch.randn(16) / 4), 1e-6
        def forward(self, x): return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * (1 + self.weight)

    class Mlp(nn.Module):
        def __init__(self):
            super().__init__()
            self.w1, self.w3, self.w2 = (nn.Linear(a, b, bias=False) for a, b in ((16, 40), (16, 40), (40, 16)))
        def forward(self, x): return self.w2(F.gelu(self.w1(x)) * self.w3(x))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.first, self.second = nn.Embedding(50, 16), GemmaRMSNorm(), nn.LayerNorm(16)
            self.qkv, self.mlp, self.head = nn.Linear(16, 48), Mlp(), nn.Linear(16, 50)
        def forward(self, input_ids):
            x = self.embedding(input_ids)
            q, k, v = (part.unflatten(-1, (2, 8)).transpose(1, 2) for part in self.qkv(self.first(x)).chunk(3, -1))
            angles = torch.outer(torch.arange(x.shape[1]), torch.tensor([1, .3, .1, .03] * 2)).to(x)
            q, k = apply_rotary_pos_emb(q, k, angles.cos(), angles.sin())
            x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
            logits = self.head(x + self.mlp(self.second(x)))
            return F.softmax(logits, dim=1).sum(-1), F.cross_entropy(logits.flatten(0, 1), input_ids.flatten())
"""
KERNELS = {
    "matmul": "A, B: A @ B",
    "softmax": "x: (x - x.logsumexp(-1, True)).exp()",
    "layernorm": "x, weight, bias: F.layer_norm(x, weight.shape, weight, bias)",
    "rmsnorm": "x, weight, eps=1e-6: x / (x.square().sum(-1, True) / x.shape[-1] + eps).sqrt() * weight",
    "flash_attention": "Q, K, V, causal=True, sm_scale=None: F.scaled_dot_product_attention(Q, K, V, is_causal=causal)",
    "fused_mlp": "x, g, u, d, activation='silu': (getattr(F, activation)(x @ g.T) * (x @ u.T)) @ d.T",
    "cross_entropy": "logits, targets: -logits.log_softmax(-1).gather(1, targets[:, None]).mean()",
    "rotary_embedding": "x, c, s: torch.view_as_real(torch.einsum('bhnd,nd->bhnd', x.view(torch.cfloat), c + 1j * s))"
    ".flatten(-2)",
    "reduce": "x, dim=-1: x.flip(dim).sum(dim)",
}
OPTIONS = ["--model=model.py", "--class-name=Net", "--input-shape=2,12", "--dtype=float32"]


def write_kernel(project, kind, rank, body=None, name=None):
    arguments, _, result = (body or KERNELS[kind]).partition(": ")
    text = f"import torch, torch.nn.functional as F\ndef kernel_fn({arguments}):\n    return {result}\n"
    return project.write(f"workspace/{name or f'kernel_{kind}_{rank}'}_optimized.py", text)


def test_all_nine_types_are_applied_and_timed(project):
    project.write("model.py", MODEL)
    for rank, kind in enumerate(KERNELS, 1):
        write_kernel(project, kind, rank)
    result = project.json("verify", *OPTIONS, "--diagnose")
    about = result["verification"]
    assert (result["exit"], result["outcome"], about["correctness"], about["unmatched"]) == (
        0,
        "no_failure",
        "PASS",
        [],
    )
    assert about["end_to_end_speedup"] == pytest.approx(about["ref_time_ms"] / about["new_time_ms"])
    assert {kernel["kernel_type"]: kernel["sites"] for kernel in about["kernels"]} == dict.fromkeys(KERNELS, 1) | {
        "matmul": 5
    }
    assert [(row["kernel_type"], row["correctness"]) for row in result["diagnosis"]] == [
        (kind, "PASS") for kind in KERNELS
    ]
    assert [row["status"] for row in result["sites"]] == ["pass"] * len(result["sites"])
    assert len({row["change"].partition("@")[0] for row in result["sites"]}) == 9


def test_a_wrong_kernel_is_hunted_and_one_that_does_not_load_is_an_error(project):
    project.write("model.py", MODEL)
    project.write("kernels/__init__.py", "DIVISOR = 1")
    wrong = write_kernel(
        project,
        "layernorm",
        2,
        "x, w, b, eps: (x - x.mean(-1, True)) / (x.var(-1, correction=DIVISOR, keepdim=True) + eps).sqrt() * w + b",
        "norm",
    )
    wrong.write_text("from kernels import DIVISOR\n" + wrong.read_text())
    write_kernel(project, "matmul", 1)
    write_kernel(project, "conv", 5, "x: x")
    project.write("workspace/kernel_flash_attention_3_optimized.py", "import no_such_library")
    listed = [
        {"rank": 1, "op_type": "matmul", "file": "workspace/kernel_matmul_1.py", "speedup": None},
        {"rank": 2, "op_type": "layernorm", "optimized_path": "/elsewhere/norm_optimized.py", "speedup": 1.4},
        {"rank": 3, "op_type": "flash_attention", "file": "workspace/kernel_flash_attention_3.py"},
        {"rank": 4, "op_type": "softmax", "file": "workspace/kernel_softmax_4.py"},
    ]
    state = "\ufeff" + json.dumps({"kernels": listed}, indent=1).replace("\n", "\r\n")
    (project.folder / "workspace/orchestration_state.json").write_bytes(state.encode())
    result = project.json("verify", *OPTIONS, "--diagnose")
    attention = "flash_attention_3@torch.nn.functional.scaled_dot_product_attention"
    assert (result["exit"], culprits(result)) == (1, [[attention], ["layernorm_2@second"]])
    assert (result["verification"]["unmatched"], result["verification"]["missing"]) == (["conv_5"], ["softmax_4"])
    right, bad, unloadable, unmatched = result["diagnosis"]
    assert [row["correctness"] for row in result["diagnosis"]] == ["PASS", "FAIL", "ERROR", "ERROR"]
    assert (bad["rank"], bad["path"]) == (2, str(wrong))
    assert bad["max_abs_error"] > bad["mean_abs_error"] > 100 * right["mean_abs_error"]
    assert "no_such_library" in unloadable["reason"]
    assert "matched nothing" in unmatched["reason"]

    order = [finding["changes"] for finding in result["findings"]]
    assert project.json("repro", "--finding", 1 + order.index([attention]))["reproduces"]
    assert "kernel's own" in project.json("repro", "--finding", 2 - order.index([attention]), "-o", "r.py")["needs"]
    project.write("kernels/__init__.py", "DIVISOR = 0  # mended")
    assert project.run_alone("r.py").returncode == 0


def test_a_pretrained_model_under_a_fixed_rule(project):
    write_kernel(project, "matmul", 1, "A, B: (A @ B) * 1.0001")
    model = ["--module=transformers", "--class-name=AutoModel", "--pretrained=distilbert/distilgpt2"]
    result = project.json("verify", *model, "--input-shape=1,8", "--dtype=float32", "--atol=0.5", "--no-shadow")
    assert (result["outcome"], result["verification"]["kernels"][0]["sites"]) == ("no_failure", 24)
    assert result["verification"]["max_abs_error"] > 1e-3


def test_diagnose_on_a_hunt_file(project):
    project.run("init")
    rows = project.json("run", "hunt.py", "--diagnose", "--shrink=0")["diagnosis"]
    assert (rows[0]["kernel_type"], rows[0]["correctness"], rows[0]["path"]) == (
        "ln",
        "FAIL",
        str(project.folder / "hunt.py"),
    )
    assert {row["correctness"] for row in rows[1:]} == {"PASS"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--workspace=nowhere"], "is no folder"),
        (["--workspace=."], "holds no optimised kernel"),
        (["--class-name=Nett"], "Did you mean Net"),
        (["--input-shape=2,0"], "--input-shape takes"),
        (["--input-shape=2,3,4,5"], "Check --input-shape"),
    ],
)
def test_bad_input(project, options, message):
    project.write("model.py", MODEL)
    write_kernel(project, "matmul", 1)
    result = project.json("verify", *OPTIONS, *options)
    assert (result["exit"], message in result["error"]) == (2, True)
    assert not list(project.folder.glob("sessions/*"))


def test_in_a_half_type_one_norm_is_not_taken_for_another(project):
    project.write(
        "model.py", "from torch import nn\nNet = lambda: nn.Sequential(nn.LayerNorm(768), nn.RMSNorm(768, 1e-6))"
    )
    write_kernel(project, "rmsnorm", 1, "x, weight, eps: F.rms_norm(x, weight.shape, weight, eps)")
    result = project.json("verify", *OPTIONS, "--dtype=bfloat16", "--input-shape=4,768")
    assert (result["outcome"], [row["change"] for row in result["sites"]]) == ("no_failure", ["rmsnorm_1@1"])


ROTARY_MODELS = """
    import torch, transformers
    from torch import nn

    def apply_rotary_emb(xq, xk, freqs_cis):  # of [batch, length, heads, width]
        turn = lambda x: torch.view_as_complex(x.unflatten(-1, (-1, 2))) * freqs_cis[None, : x.shape[1], None]
        return tuple(torch.view_as_real(turn(x)).flatten(3) for x in (xq, xk))

    class Own(nn.Linear):
        def __init__(self): super().__init__(24, 24)
        def forward(self, x):
            q = super().forward(x).unflatten(-1, (3, 8))
            return apply_rotary_emb(q, q[:, :, :2] * 2, torch.polar(torch.ones(9, 4), torch.arange(36.0).view(9, 4)))

    def Llama():
        sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
        return transformers.LlamaModel(transformers.LlamaConfig(use_cache=False, **sizes))
"""


@pytest.mark.parametrize(("model", "shape"), [("Own", "2,5,24"), ("Llama", "2,5")])
def test_a_rotary_kernel_gets_autokernels_own_shapes_and_options(project, model, shape):
    project.write("model.py", ROTARY_MODELS)
    write_kernel(project, "rotary_embedding", 1)
    words = ["--model=model.py", f"--class-name={model}", f"--input-shape={shape}", "--dtype=float32"]
    done = project.run("verify", *words, "--warmup", 1, "--json", "out.json", "--timed", 2, "--repeat=1")
    report = json.loads((project.folder / "out.json").read_text())
    assert (done.returncode, done.stdout[:10], report["verification"]["correctness"]) == (0, "No failure", "PASS")
    assert report["summary"]["kernels_replaced"] == 1 and report["summary"]["end_to_end_speedup"] > 0
