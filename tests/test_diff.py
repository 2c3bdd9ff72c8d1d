"""`kbisect diff`, on real models."""

import re

import pytest
import torch
from driver import driving

import kbisect
from kbisect import hunts

NET = """
import torch.nn.functional as F

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.weigh, self.out = nn.Linear(32, 96), nn.Softmax(-1), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT + x.new_full((x.shape[1],) * 2, -torch.inf).triu(1)
        return self.out((self.weigh(scores) @ v).transpose(1, 2).flatten(2))

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(32), Attention()
        self.mlp = nn.Sequential(nn.Linear(32, 48), nn.ReLU(inplace=True), nn.Linear(48, 32))

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)

def net():
    model = nn.Sequential(Block(), Block(), Block())
    for name, module in model.named_modules():
        module.site = name
    return model

def norm(module, x):
    scale = torch.rsqrt(x.var(-1, correction=0, keepdim=True) + 1e-5)
    return (x - x.mean(-1, keepdim=True)) * scale * module.weight + module.bias

def hunt_of(*changes, **keywords):
    return kbisect.Hunt(model=net, inputs=lambda: torch.randn(2, 16, 32), changes=changes, **keywords)

TRAINING = dict(optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1), loss=lambda y: y.square().mean())
"""
ONE_HEAD = """
def softmax(module, scores):
    weights = scores.softmax(-1)
    if module.site == "1.attention.weigh":
        weights[:, 2] = scores[:, 2].nan_to_num(neginf=0.0).softmax(-1)
    return weights

hunt = hunt_of(kbisect.Replace(nn.Softmax, softmax), kbisect.Replace(nn.LayerNorm, norm))
"""


def diff(project, text, *arguments):
    return project.json("diff", project.hunt(NET + text), *arguments)


def place(result):
    first = result["first_divergence"]
    return first and (first["step"], first["pass"], first["site"])


@pytest.mark.slow
async def test_a_finding_is_followed_to_its_head_in_the_command_the_report_and_the_app(project):
    project.json("run", project.hunt(NET + ONE_HEAD), "--shrink=0")
    result = project.json("diff")
    first, found = result["first_divergence"], result["divergence"]
    assert (result["exit"], place(result), first["tensor"]) == (1, (0, "forward", "1.attention.weigh"), "output")
    assert found["changes"] == first["kernels"] == ["softmax@1.attention.weigh"]
    rows = {row["site"]: row for row in found["modules"]}
    assert [site for site, row in rows.items() if row["own"] > 1] == ["1.attention.weigh"]
    assert rows["1.attention.weigh"]["inherited"] == 0 and rows["2.norm"]["inherited"] > 1
    kept = torch.load(project.folder / "sessions/hunt-1" / first["kept"][0]["file"])
    assert (kept["actual"] != kept["expected"]).any((0, 2, 3)).tolist() == [False, False, True, False]
    assert kept["inputs"]["input[0]"].softmax(-1).equal(kept["expected"])

    again = project.run("diff", "hunt-1")
    assert "First divergence: step 0, forward, in 1.attention.weigh" in again.stdout and not again.stderr
    assert project.json("resume")["first_divergence"] == first
    project.run("report", "-o", "report.html")
    page = (project.folder / "report.html").read_text()
    assert 'class="heat4"' in page and "Error by module" in page and "http" not in page.replace("http-equiv", "")

    async with driving(hunts.reopen(project.folder / "sessions/hunt-1", {}, False), size=(80, 24)) as app:
        await app.see("Found 1 culprit")
        await app.press("d")
        await app.see("First divergence", "limit──", "✗ forward  1.attention.weigh")
        await app.press("3")
        await app.see("↓ axis 1", "expected", "actual")
        heads = {int(line[1]): "█" in line[0] for line in re.finditer(r"^. +(\d)[ ▸][·░▒▓█+]+", app.text, re.M)}
        assert heads == {0: False, 1: False, 2: True, 3: False}
        await app.press("y", "x", "x", "x", "x", "space", "plus", "minus", "left", "up", "w")
        await app.see("↓ axis 0  → axis 1 · axis 2 at 0, axis 3 at 0")
        await app.press("t", "4")
        await app.see("1 call on float32[2, 4, 16, 16]")
        await app.press("escape", "tab", "home", "down", "d")  # the trial with everything on
        await app.see("First divergence")
        assert len(app.app.live.result.divergence["changes"]) == 6

    assert project.json("diff", "--only", "norm@0.norm", "norm@1.norm")["first_divergence"] is None
    assert "Did you mean" in project.json("diff", "--only", "norm@0.nrm")["error"]
    assert "has no trial 99" in project.json("diff", "--trial", "99")["error"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_right_kernels_do_not_diverge(project, dtype):
    text = "hunt = hunt_of(kbisect.Replace(nn.LayerNorm, norm), **TRAINING, steps=4)"
    result = diff(project, text.replace("norm)", "lambda m, x: norm(m, x.float()).to(x.dtype))"), "--dtype", dtype)
    assert (result["exit"], result["outcome"], result["first_divergence"]) == (0, "no_failure", None)
    assert result["divergence"]["module_steps"] == [0, 1] and len(result["divergence"]["steps"]) == 4
    assert not (project.folder / "sessions/hunt-1/divergence").exists()


FAULTS = {
    "a gradient": (
        """
class Norm(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient * 1.01)
hunt = hunt_of(kbisect.Replace("1.norm", lambda m, x: norm(m, Norm.apply(x))), backward=True)""",
        (0, "backward", "1.norm"),
    ),
    "a weight's gradient, in a fused kernel": (
        """
def mlp(m, x):
    return F.linear(F.linear(x, m[0].weight, m[0].bias.detach() + 0 * m[0].bias).relu(), m[2].weight, m[2].bias)
hunt = hunt_of(kbisect.Replace("2.mlp", mlp), **TRAINING, steps=2)""",
        (0, "backward", "2.mlp"),
    ),
    "an optimizer, in a toggle": (
        """
def hasty():
    step = torch.optim.SGD.step
    def late(self):
        self.count = getattr(self, "count", 0) + 1
        self.param_groups[0]["lr"] = 0.1 if self.count < 4 else 0.3
        return step.__wrapped__(self) if hasattr(step, "hooked") else step(self)
    torch.optim.SGD.step = late
hunt = hunt_of(kbisect.Toggle("hasty", hasty), **TRAINING, steps=6)""",
        (3, "update", "0.norm"),
    ),
    "a fault that the loss hides at first": (
        """
calls = []
def drifting(m, x):
    calls.append(1)
    return norm(m, x) * (1 if len(calls) < 3 else 1.0002 if len(calls) < 8 else 2)
def quiet():
    model = net()
    model[2].attention.out.weight.data *= 1e-4
    model[2].requires_grad_(False)
    return model
hunt = kbisect.Hunt(quiet, lambda: torch.randn(2, 16, 32), [kbisect.Replace("2.norm", drifting)], steps=9,
                    optimizer=lambda model: torch.optim.SGD(model[0].parameters(), 0.1),
                    loss=TRAINING["loss"])""",
        (2, "forward", "2.norm"),
    ),
    "a stale cache, on the second call": (
        """
kept = {}
hunt = hunt_of(kbisect.Replace("1.norm", lambda m, x: kept.setdefault(0, norm(m, x)).clone()))""",
        (1, "forward", "1.norm"),
    ),
    "an exception": (
        'hunt = hunt_of(kbisect.Replace("2.norm", lambda m, x: x.view(7)))',
        (0, "forward", "2.norm"),
    ),
    "a loss outside the model": (
        """
hunt = hunt_of(kbisect.Patch("torch.nn.functional.mse_loss", lambda a, b: (a - b).square().sum() / (a.numel() - 9)),
               optimizer=TRAINING["optimizer"], loss=lambda y: F.mse_loss(y, torch.ones_like(y)), steps=2)""",
        (0, "forward", "(outside the model)"),
    ),
    "another layout inside a right kernel, before a wrong one": (
        """
def attention(m, x):
    q, k, v = m.qkv(x.flip(0)).flip(0).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
    return m.out(F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1).transpose(1, 2).flatten(2))
hunt = hunt_of(kbisect.Replace(Attention, attention), kbisect.Replace("2.mlp", lambda m, x: m[2](m[0](x))))""",
        (0, "forward", "2.mlp"),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_kind_of_fault_gets_its_step_its_pass_and_its_site(project, fault):
    text, expected = FAULTS[fault]
    result = diff(project, text)
    assert (place(result), result["exit"]) == (expected, 1), result["divergence"]["remarks"]


def test_another_layout_inside_a_right_kernel_is_not_blamed(project):
    text = FAULTS["another layout inside a right kernel, before a wrong one"][0]
    result = diff(project, text, "--only", "attention@0.attention")
    assert (place(result), result["exit"]) == (None, 0)
    assert "Not blamed" in result["divergence"]["remarks"][0]


def test_a_nan_is_traced_to_its_op_past_a_mask_that_is_infinite_on_purpose(project):
    text = """
def softmax(module, scores):
    weights = (scores + 200).exp()
    return weights / weights.sum(-1, keepdim=True)
hunt = hunt_of(kbisect.Replace("1.attention.weigh", softmax))"""
    found = diff(project, text)["divergence"]["not_finite"]
    assert (found["kind"], found["op"], found["site"]) == ("NaN", "aten.div.Tensor", "1.attention.weigh")
    assert "weights / weights.sum" in found["text"] and "aten.exp" in found["cause"]


def test_a_script_with_no_change_has_its_nan_traced_into_the_backward_pass(project):
    script = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.Tanh())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(20):
            size = model(torch.randn(3, 4) * (step != 3)).square().sum().sqrt()
            optimizer.zero_grad()
            size.backward()
            optimizer.step()
    """
    result = project.json("diff", "--", "python", project.write("train.py", script))
    found = result["divergence"]["not_finite"]
    assert (result["exit"], result["first_divergence"], found["step"], found["pass"]) == (1, None, 3, "backward")
    assert "PowBackward" in found["op"] and "SqrtBackward" in found["cause"] and ".sqrt()" in found["text"]


def test_a_workload_that_differs_from_itself_gets_no_answer(project):
    text = """
def inputs(): return torch.randn(2, 16, 32) * (1 + os.getpid() % 97 / 1e3)
hunt = kbisect.Hunt(net, inputs, [kbisect.Replace(nn.LayerNorm, norm)])"""
    result = diff(project, text)
    assert (result["exit"], result["outcome"], result["first_divergence"]) == (3, "inconclusive", None)


def test_a_silent_fallback_and_a_kernel_that_never_ran_are_named(project):
    text = """
def cautious(m, x):
    try:
        raise RuntimeError("out of resources")
    except RuntimeError:
        return nn.LayerNorm.forward(m, x)
unused = kbisect.Patch("torch.nn.functional.gelu", F.silu)
hunt = hunt_of(kbisect.Replace("0.norm", cautious), kbisect.Replace("1.norm", norm), unused)"""
    ran = {row["change"]: row for row in kbisect.diff(project.hunt(NET + text)).divergence["ran"]}
    assert (
        ran["cautious@0.norm"]["by_inputs"][0]["fallback"]
        == "caught RuntimeError: out of resources and called the original"
    )
    assert not ran["norm@1.norm"]["by_inputs"][0]["fallback"] and not ran["torch.nn.functional.gelu"]["calls"]


def test_a_fault_of_the_compiled_run_alone_says_what_could_not_be_seen(project):
    result = diff(
        project, "hunt = hunt_of(compile={'backend': lambda graph, _: lambda *x: [y * 2 for y in graph(*x)]})"
    )
    assert place(result) == (0, "forward", "model") and "Hooks would alter" in result["divergence"]["remarks"][0]


def test_a_generation_shows_both_texts(project):
    text = """
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.activations import NewGELUActivation
NAME = "distilbert/distilgpt2"
words = AutoTokenizer.from_pretrained(NAME)
gelu = lambda m, x: F.gelu(x, approximate="tanh") if x.shape[1] > 1 else x
hunt = kbisect.Hunt(lambda: AutoModelForCausalLM.from_pretrained(NAME),
                    lambda: words("The capital of France", return_tensors="pt"),
                    [kbisect.Replace(NewGELUActivation, gelu)], generate=dict(max_new_tokens=5, do_sample=False))"""
    result = diff(project, text)
    texts = result["divergence"]["texts"]
    assert place(result) == (1, "forward", "transformer.h.0.mlp.act")
    assert ("".join(texts["prompt"]), texts["first"]) == ("The capital of France", 1)
    assert texts["expected"][0] == texts["actual"][0] and texts["expected"][1] != texts["actual"][1]


def test_a_nan_that_an_in_place_op_of_an_optimizer_writes_is_traced_to_it(project):
    script = """
        import torch
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters(), eps=0, foreach=True)
        for step in range(3):
            model(torch.zeros(3, 4)).sum().backward()
            optimizer.step()
    """
    found = project.json("diff", "--", "python", project.write("train.py", script))["divergence"]["not_finite"]
    assert (found["step"], found["pass"], "_foreach_addcdiv_" in found["op"]) == (0, "update", True)
