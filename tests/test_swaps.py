"""However a script writes a swap, it is seen: one that is missed runs in the reference too, and nothing fails."""

import subprocess
import sys

import pytest
from support import culprits

NET = """
    import torch, torch.nn.functional as F
    from torch import nn

    def act(x): return F.silu(x)
    TABLE = {"silu": act}

    class Act(nn.Module):
        def forward(self, x): return F.silu(x)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.own, self.torchs, self.held = nn.Linear(4, 4), Act(), nn.SiLU(), F.relu
            self.held = act  # a constructor may change its mind
        def method(self, x): return F.silu(x)
        @staticmethod
        def static(x): return F.silu(x)
        def forward(self, x):
            x = self.linear(x)
            parts = (self.own, self.torchs, self.held, self.method, self.static, act, TABLE["silu"], F.hardswish)
            return sum(part(x) for part in parts)
"""
KERNELS = """
    import functools, torch
    from torch import nn

    def fast(x: torch.Tensor, slope: float = 1.1) -> torch.Tensor: return x * (slope * x).sigmoid()

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x): return fast(x)

    class Object:
        def __call__(self, x): return fast(x)
        def method(self, x): return fast(x)

    class Module(nn.Module):
        def forward(self, x): return fast(x)

    class Sloped(Module):
        def __init__(self, slope): super().__init__()

    op = torch.library.custom_op("ours::op", fast, mutates_args=())
    NAMED = [
        ("fast", fast),
        ("lambda", lambda x: fast(x)),
        ("fast", functools.partial(fast, slope=1.2)),
        ("Function", Function.apply),
        ("Object", Object()),
        ("method", Object().method),
        ("forward", Module().forward),
        ("fast", op),
        ("op", torch.ops.ours.op),
        ("fast", torch.jit.script(fast)),
        ("fast", torch.compile(fast, backend="eager")),
        ("fast", torch.no_grad()(fast)),
    ]
"""
# Each case is a process of its own, since a watch is never taken off.
WATCHING = """
    import contextlib, copy, functools, inspect, os, sys, types, torch, torch._dynamo
    from kbisect.changes.swap_watch import SwapWatch
    from kbisect.changes.swaps import Switchboard

    watch = SwapWatch()
    import net
    from ours import *
    from torch.utils.checkpoint import checkpoint
    F = torch.nn.functional

    def check(code, wanted, **names):
        if os.fork():
            return os.wait()
        board, model, x = Switchboard(None), net.Net(), torch.randn(3, 4)
        watch.connect(board)
        *building, code = code.split("; then ")
        names |= globals() | {"model": model, "board": board}
        exec("".join(building), names)
        before = model(x)
        exec(code, names)
        def takes_x():
            with contextlib.suppress(ValueError):
                return "x" in inspect.signature(model.own.forward).parameters
        after, took_x = model(x), takes_x()
        watch.update()
        is_on = model(x).equal(after) and (takes_x() or not took_x)
        with board.lifted():
            is_off = model(x).equal(before if wanted else after)
        seen = (board.ran, is_on, is_off)
        print("right" if seen == (wanted, True, True) else (code, wanted, seen), flush=True)
        os._exit(0)
"""
PLACES = {
    "model.own.forward = kernel": "own",
    "model.torchs.forward = kernel": "torchs",
    "net.Act.forward = staticmethod(kernel)": "own",
    "F.hardswish = kernel": "torch.nn.functional.hardswish",
    "net.act = kernel": "net.act",
    "net.TABLE['silu'] = kernel": "net.TABLE['silu']",
    "net.Net.static = staticmethod(kernel)": "net.Net.static",
    "model.held = kernel": "held",
    "model.method = kernel": "method",
}
GIVEN_THE_MODULE = "def bound(self, x, slope=1.1): return fast(x, slope)\n"
OTHERS = {
    "model.own.forward = functools.partial(bound, model.own)": ["bound@own"],
    "model.own.forward = torch.no_grad()(functools.partial(bound, model.own))": ["bound@own"],
    "model.own.forward = types.MethodType(torch.no_grad()(bound), model.own)": ["bound@own"],
    "model.torchs.forward = functools.partial(torch.no_grad()(fast), slope=2)": ["fast@torchs"],
    "net.Act.forward = functools.partialmethod(bound, slope=2)": ["bound@own"],
    "net.Net.method = functools.partialmethod(bound, slope=2)": ["bound@net.Net.method"],
    "net.Net.method = Function.apply": ["Function@net.Net.method"],
    "model.method = types.MethodType(bound, model)": ["bound@method"],
    "model.held = Module()": ["Module@held"],
    "model.own.forward = fast; watch.update(); model.own.forward = torch.no_grad()(model.own.forward)": ["fast@own"],
    "model.own = copy.deepcopy(nn.TransformerEncoderLayer(4, 1).eval()); then model.own.activation = fast": [
        "fast@own.activation"
    ],
    "part = nn.Sequential(net.Act()); part[0] = Module(); model.own = copy.deepcopy(part); del part": ["Module@own.0"],
    "exec('def edited(self, x): return x', vars(F)); nn.SiLU.forward = F.edited": ["edited@torchs"],
    "torch.Tensor.__radd__ = lambda x, y: 2 * x + y": ["lambda@torch.Tensor.__radd__"],
    "net.Act = functools.partial(Sloped, slope=2); model.own = net.Net().own": ["Sloped@own"],
    # No swaps: wrappers, adapters, and what has no other code to go back to.
    "model.method = torch.no_grad()(model.method)": [],
    "model.own.forward = functools.partial(checkpoint, model.own.forward, use_reentrant=False)": [],
    "model.own.forward = nn.Linear(4, 4).forward": [],
    "model.method = nn.Linear(4, 4).forward": [],
    "model.linear = torch.jit.script(model.linear)": [],
    "model.own = nn.Module(); model.own.forward = fast": [],
    "model.own = copy.deepcopy(net.Net())": [],
}


@pytest.fixture
def project(project):
    project.write("net.py", NET)
    project.write("ours.py", KERNELS)
    return project


def checked(project, loop):
    path = project.write("check.py", WATCHING)
    path.write_text(f"{path.read_text()}\n{loop}")
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=300)
    return done.stdout.splitlines(), done.stderr


@pytest.mark.slow
def test_each_kind_of_kernel_is_seen_in_each_place_and_can_be_turned_off(project):
    one = "check(code, [f'{name}@{what}'], kernel=kernel)"
    loop = f"[{one} for code, what in {PLACES}.items() for name, kernel in NAMED]"
    lines, errors = checked(project, loop)
    assert lines == ["right"] * len(PLACES) * 12, errors


def test_other_ways_to_bind_are_seen_and_wrappers_and_adapters_are_not(project):
    lines, errors = checked(project, f"{GIVEN_THE_MODULE}for case in {OTHERS}.items(): check(*case)")
    assert lines == ["right"] * len(OTHERS), errors


@pytest.mark.variant
@pytest.mark.parametrize(
    ("swap", "culprit"),
    [
        ("model.own.forward = lambda x: fast(x, SLOPE)", "lambda@own"),
        ("model.held = lambda x: fast(x, SLOPE)", "lambda@held"),
    ],
)
def test_such_a_swap_is_blamed_only_when_wrong_and_has_a_repro(project, swap, culprit):
    lines = ["import net, torch", "from ours import fast", "SLOPE = 1.1", "model = net.Net()", swap]
    path = project.write("run.py", "\n".join([*lines, "model(torch.randn(8, 4)).sum().backward()"]))
    assert culprits(project.json("run", "--repeat=1", "--", "python", "run.py")) == [[culprit]]
    project.json("repro", "-o", "repro.py")
    assert project.run_alone("repro.py").returncode == 1
    path.write_text(path.read_text().replace("1.1", "1.0"))
    assert project.run_alone("repro.py").returncode == 0
    assert project.json("run", "--repeat=1", "--", "python", "run.py")["outcome"] == "no_failure"


def hunted(project, *lines):
    project.write("run.py", "\n".join(["import functools, net, torch", "from ours import *", *lines]))
    return project.json("run", "--repeat=1", "--shrink=0", "--", "python", "run.py")


@pytest.mark.variant
def test_a_class_that_is_swapped_for_the_build_alone(project):
    lines = ["from unittest import mock", "with mock.patch('net.Act', functools.partial(Module)): model = net.Net()"]
    assert culprits(hunted(project, *lines, "model(torch.randn(8, 4))")) == [["Module@own"]]


@pytest.mark.slow
def test_what_has_no_sure_original_is_neither_blamed_nor_passed(project):
    result = hunted(
        project,
        "from transformers import AttentionInterface",
        "from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS",
        "AttentionInterface.register('ours', fast)",
        "class Fused(nn.Linear): forward = lambda self, x: nn.Linear.forward(self, x).relu()",
        "model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())",
        "model[0], model[1] = Fused(4, 4), nn.Identity()",
        "y = model(torch.randn(8, 4))",
        "ALL_ATTENTION_FUNCTIONS['ours'](y)",
    )
    stuck = sorted(row["change"].partition("@")[0] for row in result["stuck"])
    assert (result["outcome"], stuck) == ("inconclusive", ["Fused", "fast"])


@pytest.mark.variant
def test_a_fused_loss_may_give_empty_logits(project):
    result = hunted(
        project,
        "class Head(nn.Linear): forward = lambda self, x: ((y := nn.Linear.forward(self, x)).square().mean(), y)",
        "model = Head(4, 4)",
        "model.forward = lambda x: ((x @ model.weight.T + model.bias).square().mean(), torch.empty(0))",
        "model(torch.randn(8, 4))[0].backward()",
    )
    assert (result["outcome"], len(result["sites"]), result["reason"]) == ("no_failure", 1, "")


TOO_LARGE_FOR_FLOAT64 = """
    import operator, os, torch
    from torch import nn
    from kbisect.oracle import float64

    float64.widen = operator.methodcaller("new_empty", 1 << 55)  # memory runs out in kbisect's own code

    class Head(nn.Linear):
        def forward(self, x): return super().forward(x).float().logsumexp(-1).mean()

    def fused(self, x): return (x.float() @ self.weight.float().T).logsumexp(-1).mean() * float(os.environ["SCALE"])

    def build():
        model = nn.Sequential(nn.Linear(8192, 512, bias=False), Head(512, 64, bias=False)).bfloat16()
        model[0].weight.data[:, 7] = 0
        return model

    def inputs():
        x = 4 * torch.randn(64, 8192).bfloat16()
        x[::2, 7], x[1::2, 7] = 3000, -3000  # a massive activation
        return x
"""
HUNT_FILE = "    import kbisect\n    hunt = kbisect.Hunt(build, inputs, changes=[kbisect.Replace('1', fused)], %s)\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "command"),
    [
        ("    Head.forward = fused\n    build()(inputs()).backward()\n", ["--", "python"]),
        (HUNT_FILE % "backward=True", []),
        (HUNT_FILE % "optimizer=lambda model: torch.optim.SGD(model.parameters(), 1e-9), steps=2", []),
    ],
    ids=["script", "call", "training"],
)
def test_a_model_whose_run_in_float64_does_not_fit_is_calibrated_by_nudges(project, ending, command):
    project.write("train.py", TOO_LARGE_FOR_FLOAT64 + ending)
    for scale, outcome in (("1", "no_failure"), ("1.3", "found")):
        result = project.json("run", "--repeat=1", "--shrink=0", *command, "train.py", SCALE=scale)
        assert (result["outcome"], result["notes"]) == (outcome, []), result


@pytest.mark.slow
def test_a_script_with_no_kernel_has_its_ops_held_against_float64(project):
    result = hunted(project, "torch.jit.trace(nn.Linear(4, 4), x := torch.randn(8, 4))(x)")
    kernels = {each["id"].partition("@")[0]: each["against"] for each in result["coverage"]["kernels"]}
    assert (result["outcome"], kernels) == ("no_failure", {"aten::linear": "float64"})


def test_a_python_that_cannot_look_for_swaps_is_not_said_to_make_none(project):
    project.write("run.py", "import sys; sys.modules['msgspec'] = None; import torch")
    done = project.run("init", "--", "python", "run.py")
    assert "No swap could be looked for" in done.stderr
    assert "makes no swap" not in done.stderr


@pytest.mark.slow
def test_the_watch_breaks_no_graph_of_a_model_that_sets_attributes(project):
    project.write(
        "run.py",
        """
        import net, torch
        from ours import fast

        class Counting(net.Net):
            def forward(self, x):
                self.last = super().forward(x)
                return self.last

        model = Counting()
        model.held, model.own.forward = (lambda x: fast(x, 1.0)), fast
        torch.compile(model, backend="aot_eager", fullgraph=True)(torch.randn(8, 4))
        """,
    )
    result = project.json("run", "--repeat=1", "--shrink=0", "--", "python", "run.py")
    assert [(each["changes"], each["status"]) for each in result["findings"]] == [(["fast@own"], "wrong_result")]


@pytest.mark.slow
def test_a_trial_and_a_monitored_job_compile_the_graphs_that_the_script_compiles_alone(project):
    project.write(
        "run.py",
        """
        import torch, torch._dynamo
        from torch import nn

        class Mixin:
            def __new__(kind, *args): return super().__new__(kind)

        class Scale(nn.Module, Mixin):
            def __init__(self, factor):
                super().__init__()
                self.factor = factor
            def forward(self, x): return self.factor * x

        class Net(nn.Sequential):
            def forward(self, x, then): return then(self[0](x)).sum()

        layers = nn.Sequential(nn.Tanh(), nn.ReLU())
        idioms = {
            "slice": lambda x: layers[:1](x),
            "keywords": lambda x: nn.Softmax(dim=-1)(x),
            "mixin": lambda x: Scale(2)(x),
            "compile": lambda x: torch.compile(torch.sin)(x),
            "grad": lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0],
        }
        model, sizes = Net(nn.Linear(4, 4)), {}
        for name, idiom in idioms.items():
            torch.compiler.reset()
            graphs = sizes[name] = []
            torch.compile(model, backend=lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph)(
                torch.ones(2, 4), idiom
            )
        print("graphs:", sizes)
        """,
    )

    def graphs_in(done):
        return [line for line in done.stdout.splitlines() if line.startswith("graphs:")]

    [alone] = graphs_in(project.run_alone("run.py"))
    result = project.json("run", "--repeat=1", "--no-shadow", "--", "python", "run.py")
    assert result["outcome"] == "no_failure"
    first_run, warm_trial = (graphs_in(project.run("show", "--trial", number)) for number in (1, 2))
    assert first_run == warm_trial == graphs_in(project.run("monitor", "--", "python", "run.py")) == [alone]
