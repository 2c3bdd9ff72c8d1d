"""Watching a real job, catching the step of an alarm, and hunting that step alone."""

import math
import random
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import torch
from driver import driving
from support import ROOT, culprits, variants, wait_until

from kbisect.execution.vitals import Vitals
from kbisect.oracle import limits
from kbisect.oracle.spikes import SpikeWatch
from kbisect.session.session import Session
from kbisect.workloads.monitor.checks import Budget
from kbisect.workloads.monitor.news import MOST_POINTS, RankNews, read_news

KERNEL = "tiled_attention@torch.nn.functional.scaled_dot_product_attention"
JOB = ["--", "python", "late.py"]


@pytest.fixture
def job(project):
    shutil.copy(ROOT / "tests/cases/late.py", project.folder)
    return project


@pytest.mark.parametrize("seed", range(10))
def test_a_noisy_falling_loss_has_no_spike_but_the_planted_one(seed):
    rng, watch = random.Random(seed), SpikeWatch(limits.LOSS_SPIKE_OVER_MEDIAN)
    losses = [(2 + 8 * math.exp(-step / 100)) * rng.lognormvariate(0, 0.03) for step in range(2000)]
    losses[1500] = 7.0
    assert [step for step, loss in enumerate(losses) if watch.usual_beside(loss) is not None] == [1500]


def test_a_curve_keeps_its_size_and_its_peak():
    news = RankNews()
    for step in range(20_000):
        news.add_point(news.losses, step, 9.0 if step == 777 else 1.0)
    assert MOST_POINTS // 2 <= len(news.losses) <= MOST_POINTS
    assert (777, 9.0) in news.losses


def test_checks_keep_to_their_share_of_the_time_and_reach_every_site():
    now, checked = [0.0], []
    budget = Budget(lambda: now[0])
    for step in range(20_000):
        for site in range(5):
            now[0] += 0.01
            if (is_new := budget.claim(f"k@{site}", "odd" if step == 15_000 else "usual")) is not None:
                checked.append((step, site, is_new))
                with budget.spending(is_new):
                    now[0] += 0.05
    assert [step for step, _, is_new in checked if is_new] == [0, 15_000]
    assert {site for _, site, _ in checked} == set(range(5))
    assert len(checked) * 0.05 == pytest.approx(limits.SAMPLED_CALLS_SHARE * now[0], rel=0.05)


def test_a_watched_job_writes_the_same_weights_bit_for_bit(job):
    subprocess.run([sys.executable, "late.py"], cwd=job.folder, check=True)
    alone = torch.load(job.folder / "weights.pt")
    (job.folder / "weights.pt").unlink()
    result = job.json("monitor", *JOB)
    assert (result["exit"], result["outcome"], result["alarms"], result["monitored"]["steps"]) == (
        0,
        "no_failure",
        [],
        30,
    )
    assert [(each["id"], each["status"]) for each in result["monitored"]["kernels"]] == [(KERNEL, "pass")]
    torch.testing.assert_close(torch.load(job.folder / "weights.pt"), alone, rtol=0, atol=0)


@pytest.mark.slow
def test_a_nan_is_caught_before_the_update_and_traced_to_its_kernel_and_its_sample(job):
    result = job.json("monitor", "--stop", *JOB, "--fault=padding")
    assert (result["exit"], [(each["step"], each["caught"]) for each in result["alarms"]]) == (1, [(25, "step")])
    assert not (job.folder / "weights.pt").exists()
    result = job.json("resume")
    assert (culprits(result), result["findings"][0]["detail"][:8]) == ([[KERNEL]], "step 25:")
    assert result["hunted_step"] == {"step": 25, "batch": 4, "samples": [2], "others_fail": False}
    assert job.json("repro", "-o", "repro.py")["reproduces"]
    assert not [name for name in job.json("bundle")["files"] if "/caught/" in name]


@pytest.mark.slow
def test_a_spike_that_the_reference_shares_blames_no_kernel(job):
    (alarm,) = job.json("monitor", *JOB, "--fault=spike")["alarms"]
    assert (alarm["step"], alarm["kind"]) == (25, "spike")
    result = job.json("resume", "--repeat=1")
    assert (result["outcome"], "same spike" in result["reason"]) == ("no_failure", True)
    # The step is the very same, with its dropout, since the loss that it gives again is.
    assert job.session("late-1").state.traits["first_loss"] == pytest.approx(alarm["loss"], rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("fault", variants(["crash", "raise"], ["crash"]))
def test_a_job_that_dies_leaves_its_step_its_batch_and_its_kernel(job, fault):
    result = job.json("monitor", *JOB, f"--fault={fault}")
    (alarm,) = result["alarms"]
    expected = (128 + signal.SIGSEGV, "batch") if fault == "crash" else (1, "step")
    assert (result["exit"], alarm["caught"], alarm["step"], alarm["site"]) == (*expected, 25, KERNEL)
    assert culprits(job.json("resume", "--shrink=0")) == [[KERNEL]]


@pytest.mark.slow
def test_a_step_that_does_not_fail_again_is_no_pass(job):
    (alarm,) = job.json("monitor", *JOB, "--fault=long")["alarms"]
    assert (alarm["step"], alarm["kind"], alarm["site"]) == (25, "kernel", KERNEL)
    job.write("late.py", (job.folder / "late.py").read_text().replace('if fault == "long"', "if False"))
    result = job.json("resume", "--repeat=1")
    assert (result["outcome"], result["reason"][:27]) == ("inconclusive", "Step 25 did not fail again.")


@pytest.mark.slow
def test_with_steps_a_late_fault_is_hunted_from_its_own_step(job):
    result = job.json("run", "--steps=30", "--shrink=0", *JOB, "--fault=long")
    assert (culprits(result), result["hunted_step"]["step"]) == ([[KERNEL]], 25)
    assert job.session("late-1").history.trials[result["findings"][0]["proof"][-1]].replayed == 25


def test_signals_are_passed_on_and_the_status_is_the_jobs(project):
    project.write(
        "job.py",
        """
        import signal, sys, time
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
        open("up", "w")
        time.sleep(200)
        """,
    )
    process = project.start("monitor", "--", "python", "job.py")
    wait_until((project.folder / "up").exists)
    process.send_signal(signal.SIGUSR1)
    assert "No step was seen" in process.communicate()[0]
    assert process.returncode == 7


@pytest.mark.slow
@pytest.mark.parametrize("command", ["monitor", "run"])
def test_a_script_may_name_the_arguments_of_what_is_hooked(project, command):
    project.write(
        "job.py",
        """
        import torch

        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda x, kind=None: 2 * x)
            setup_context = staticmethod(lambda ctx, inputs, output: None)
            backward = staticmethod(lambda context, gradient: (2 * gradient, None))

        class Layer(torch.nn.Linear):
            def forward(self, x): return Twice.apply(super().forward(x), kind="plain")

        (library := torch.library.Library("ours", "DEF")).define("same(Tensor x) -> Tensor")
        library.impl(op_name="same", fn=torch.clone, dispatch_key="CPU")
        model, scaler = Layer(4, 4), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(params=[model.weight], lr=0.1)
        optimizer.add_param_group(param_group={"params": [model.bias]})
        torch.autograd.backward(tensors=scaler.scale(outputs=model(x=torch.randn(8, 4)).sum()))
        scaler.unscale_(optimizer=optimizer)
        torch.nn.utils.clip_grad_norm_(parameters=model.parameters(), max_norm=1.0)
        scaler.step(optimizer=optimizer)
        """,
    )
    result = project.json(command, "--", "python", "job.py")
    assert (result["exit"], result["outcome"]) == (0, "no_failure"), result


@pytest.mark.slow
@pytest.mark.parametrize("command", ["monitor", "run"])
@pytest.mark.parametrize("factor", variants([1.0, 1.1], [1.1]))
def test_a_model_may_use_the_names_of_torchs_methods_for_its_own_things(project, command, factor):
    project.write(
        "job.py",
        f"""
        import torch

        class Norm(torch.nn.LayerNorm):
            def parameters(self): return [dict(params=[self.weight, self.bias], weight_decay=0.0)]
            def train(self, mode=True): super().train(mode)

        class Net(torch.nn.Sequential):
            def parameters(self): return [dict(params=list(self[0].parameters())), *self[1].parameters()]
            def named_parameters(self): return super().named_parameters()

        Norm.forward = lambda self, x: {factor} * torch.nn.functional.layer_norm(x, [16], self.weight, self.bias)
        model = Net(torch.nn.Linear(4, 16), Norm(16))
        model.modules = model.buffers = model[1].modules = model[1].buffers = []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            model(torch.randn(8, 4)).relu().mean().backward()
            optimizer.step()
        """,
    )
    result = project.json(command, "--", "python", "job.py")
    blamed = [[each["site"]] for each in result["alarms"]] if command == "monitor" else culprits(result)
    assert (result["exit"], blamed) == ((0, []) if factor == 1 else (1, [["lambda@1"]])), result
    if command == "run" and factor != 1:
        assert project.json("repro", "-o", "repro.py")["reproduces"]


def test_the_job_goes_on_if_the_watch_cannot_write(job):
    full = "import shutil; shutil.rmtree('sessions/late-1/caught', True); open('sessions/late-1/caught', 'w')\n"
    job.write("late.py", full + (job.folder / "late.py").read_text())
    result = job.json("monitor", *JOB, "--fault=long")
    assert (result["exit"], result["outcome"], "watching stopped at step 25" in result["stderr"]) == (
        0,
        "inconclusive",
        True,
    )
    assert (job.folder / "weights.pt").exists()


@pytest.mark.slow
def test_the_watch_leaves_a_scripts_own_state_alone(project):
    project.write("lib/site-packages/seeding.py", "import torch\ntorch.manual_seed(1234)")
    project.write(
        "job.py",
        """
        import sys, torch
        from torch import nn
        sys.path.append("lib/site-packages")
        import seeding
        assert torch.initial_seed() == 1234

        class Double(torch.autograd.Function):
            forward = staticmethod(lambda context, x: 2 * x)
            backward = staticmethod(lambda context, gradient: 2 * gradient)

        class Block(nn.Module):
            def __init__(self, inner):
                super().__init__()
                self.inner = inner
            def forward(self, x): return 2 * self.inner(x)

        class Fast(Block):
            def forward(self, x): return double(self.inner(x))

        def main(rate):
            config, hooked = locals(), []
            model = nn.Sequential(Block(nn.Linear(4, 4)))
            model[0] = Fast(model[0].inner)
            model[0].inner.weight.register_post_accumulate_grad_hook(hooked.append)
            optimizer = torch.optim.SGD(model.parameters(), rate)
            for call in (model, model, torch.compile(model, backend="eager", fullgraph=True)):
                call(torch.randn(2, 4)).sum().backward()
                optimizer.step()
            assert (config, len(hooked)) == ({"rate": 0.1}, 3)

        double = Double.apply
        main(0.1)
        """,
    )
    result = project.json("monitor", "--", "python", "job.py")
    assert (result["exit"], result["alarms"], result["monitored"]["steps"]) == (0, [], 3), result["stderr"]
    assert [(each["id"], each["status"]) for each in result["monitored"]["kernels"]] == [("Fast@0", "pass")]


CHECKPOINTED = """
    import sys, torch
    from functools import partial
    from torch import nn
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x, slope):
            context.save_for_backward(x)
            context.slope = slope
            return x * x
        @staticmethod
        def backward(context, gradient): return context.slope * context.saved_tensors[0] * gradient, None

    def reentrant(layer, x): return checkpoint(layer, x, use_reentrant=True)
    def hooked(layer, x, **options): return checkpoint(layer, x, use_reentrant=False, **options)
    def nested(layer, x): return reentrant(partial(hooked, layer), x)
    def selective(layer, x):
        kept = [torch.ops.aten.clone.default, torch.ops.aten.mul.Tensor]
        return hooked(layer, x, context_fn=partial(create_selective_checkpoint_contexts, kept))

    class Block(nn.Sequential):
        def __init__(self, way, kind, slope):
            super().__init__(nn.Linear(4, 4), nn.Dropout())
            self.way, self.kernel, self.slope = way, type(f"{kind}_{way.__name__}", (Square,), {}), slope
        def layer(self, x): return self.kernel.apply(super().forward(x.tanh()), self.slope)
        def forward(self, x): return x + self.way(self.layer, x)

    torch.manual_seed(0)
    ways, kinds, device = (reentrant, nested, selective, hooked), {"right": 2, "wrong": 3}, sys.argv[1]
    model = nn.Sequential(*(Block(way, *kind) for way in ways for kind in kinds.items())).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for last in (False, False, True):
        loss = model(x := torch.randn(8, 4, device=device, requires_grad=True)).mean()
        if last:
            torch.save(model.state_dict(), "weights.pt")
            x.register_hook(lambda _: 1 / 0)
        loss.backward()
        optimizer.step()
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_are_checked_under_each_kind_of_checkpoint_and_the_job_is_unchanged(project, device):
    project.write("job.py", CHECKPOINTED)
    subprocess.run([sys.executable, "job.py", device], cwd=project.folder, check=False)
    alone = torch.load(project.folder / "weights.pt")
    (project.folder / "weights.pt").unlink()
    result = project.json("monitor", "--", "python", "job.py", device)
    worst_last = reversed(result["monitored"]["kernels"])
    assert {each["id"].partition("@")[0]: each["status"] for each in worst_last} == {
        f"{kind}_{way}": status
        for kind, status in (("right", "pass"), ("wrong", "wrong_gradient"))
        for way in ("reentrant", "nested", "selective", "hooked")
    }
    torch.testing.assert_close(torch.load(project.folder / "weights.pt"), alone, rtol=0, atol=0)
    wrong, raised = result["alarms"]
    assert (wrong["step"], wrong["kind"]) == (0, "kernel")
    assert (raised["step"], raised["kind"], raised["site"]) == (2, "exception", None)


@pytest.mark.slow
def test_a_spoiled_weight_that_no_loss_shows_is_noticed_and_so_is_an_error_past_the_jobs_own_hook(project):
    project.write(
        "job.py",
        """
        import sys, torch

        model = torch.nn.Sequential(torch.nn.Embedding(3, 2), *(torch.nn.Linear(2, 2) for _ in range(100)))
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(20):
            if step == 1:
                model[0].weight.data[2] = torch.nan  # of a token that never comes
                sys.excepthook = lambda *error: print("the job's own hook")
            model(torch.tensor([0, 1])).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        raise KeyError("late")
        """,
    )
    spoiled, raised = project.json("monitor", "--", "python", "job.py")["alarms"]
    assert spoiled["reason"] == "a weight is not finite"
    assert 1 < spoiled["step"] <= 1 + limits.MOST_WEIGHT_TURNS
    assert (raised["kind"], raised["reason"]) == ("exception", "KeyError: 'late'")


@pytest.mark.slow
def test_a_weight_that_the_last_update_spoils_is_noticed(project):
    project.write(
        "job.py",
        """
        import torch

        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters(), eps=0)
        model(torch.zeros(2)).sum().backward()
        optimizer.step()
        model.bias.untyped_storage().resize_(0)
        """,
    )
    (alarm,) = project.json("monitor", "--", "python", "job.py")["alarms"]
    assert (alarm["step"], alarm["reason"]) == (1, "a weight is not finite")


@pytest.mark.slow
def test_checks_leave_no_tensor_for_the_collector(project):
    project.write(
        "job.py",
        """
        import gc, torch

        class Twice(torch.autograd.Function):
            forward = backward = staticmethod(lambda context, x: 2 * x)

        class Layer(torch.nn.Bilinear):
            def forward(self, x): return Twice.apply(super().forward(x, x))

        torch.nn.Linear.forward = lambda self, x: x @ self.weight.T + self.bias
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), Layer(4, 4, 4))
        for size in range(1, 6):
            model(torch.randn(size, 4)).sum().backward()
            if size == 1:
                gc.collect()
                gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        assert not [each for each in gc.garbage if issubclass(type(each), torch.Tensor)]
        """,
    )
    result = project.json("monitor", "--", "python", "job.py")
    assert (result["alarms"], {each["status"] for each in result["monitored"]["kernels"]}) == ([], {"pass"})


@pytest.mark.slow
def test_a_check_without_memory_costs_only_that_check(project):
    project.write(
        "job.py",
        """
        import torch
        from kbisect.oracle.reference import Reference

        def judge(reference, observed, criteria, usual=Reference.judge):
            if len(observed.results["output"]) > 2:
                raise torch.AcceleratorError("CUDA error: out of memory")
            return usual(reference, observed, criteria)

        Reference.judge, torch.nn.ReLU.forward = judge, lambda self, x: x.abs()
        model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.ReLU())
        for size in (9, 2):
            model(torch.randn(size, 4)).sum().backward()
        """,
    )
    result = project.json("monitor", "--", "python", "job.py")
    assert ([each["step"] for each in result["alarms"]], result["monitored"]["status"]) == ([1], 0), result


@pytest.mark.slow
@pytest.mark.parametrize("place", ["oracle.float64.widen", "execution.observation.checksum"])
@pytest.mark.parametrize(("method", "goes_on_watching"), [("'new_empty', 1 << 55", True), ("'no_such_method'", False)])
def test_the_job_outlives_a_failure_in_a_checks_own_code(project, place, method, goes_on_watching):
    project.write(
        "job.py",
        f"""
        import operator, torch, kbisect

        kbisect.{place} = operator.methodcaller({method})
        torch.nn.ReLU.forward = lambda self, x: x.abs()
        model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.ReLU())
        for _ in range(2):
            model(torch.randn(8, 4)).sum().backward()
        """,
    )
    result = project.json("monitor", "--", "python", "job.py")
    assert (result["monitored"]["status"], result["monitored"]["steps"] == 2) == (0, goes_on_watching), result
    assert ("watching stopped" in result["stderr"]) != goes_on_watching


@pytest.mark.slow
@pytest.mark.parametrize(
    "place",
    [
        "changes.module_registry._holds_weights",
        "workloads.script.steps.is_wrapper",
        "workloads.monitor.child.uncompiled",
        "workloads.monitor.checks.kernel_name",
        "execution.vitals._states_of_gradients",
    ],
)
def test_the_job_outlives_a_failure_in_a_hook_and_hears_of_it_once(project, place):
    project.write(
        "job.py",
        f"""
        import torch, kbisect

        kbisect.{place} = None
        torch.nn.ReLU.forward = lambda self, x: x.clamp(min=0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.ReLU())
        for _ in range(3):
            model(torch.randn(8, 4)).sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        open("finished", "w")
        """,
    )
    result = project.json("monitor", "--", "python", "job.py")
    assert (project.folder / "finished").exists(), result
    assert (result["outcome"], result["stderr"].count("kbisect: The watching stopped")) == ("inconclusive", 1), result


@pytest.mark.slow
def test_a_kernel_whose_gradient_cannot_be_judged_is_not_called_right(project):
    project.write(
        "job.py",
        """
        import torch

        class Round(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.round())
            backward = staticmethod(lambda context, gradient: gradient)

        class Layer(torch.nn.Linear):
            def forward(self, x): return Round.apply(super().forward(x))

        model = torch.nn.Sequential(Layer(4, 4).requires_grad_(False), Layer(4, 5))
        for size, is_training in ((7, False), (8, True), (9, False)):
            with torch.set_grad_enabled(is_training):
                loss = model(torch.randn(size, 4)).sum()
            if is_training:
                loss.backward()
        """,
    )
    result = project.json("monitor", "--", "python", "job.py")
    assert {each["id"]: each["status"] for each in result["monitored"]["kernels"]} == {
        "Round@0": "pass",
        "Round@1": "invalid",
    }
    assert "calls: NOT JUDGED at 1 of its 2 sites" in project.run("monitor", "--", "python", "job.py").stdout


@pytest.mark.slow
def test_a_trained_kernel_is_not_called_right_when_only_its_evaluation_was_checked(project):
    project.write(
        "job.py",
        """
        import torch
        from kbisect.oracle import limits

        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda context, x: 2 * x)
            backward = staticmethod(lambda context, gradient: gradient)

        class Layer(torch.nn.Linear):
            def forward(self, x): return Twice.apply(super().forward(x))

        model = Layer(4, 4)
        with torch.no_grad():
            model(torch.randn(8, 4))
        limits.FIRST_CHECKS_SECONDS = limits.NEW_CALLS_SHARE = limits.SAMPLED_CALLS_SHARE = -1
        model(torch.randn(8, 4)).sum().backward()
        """,
    )
    (row,) = project.json("monitor", "--", "python", "job.py")["monitored"]["kernels"]
    assert (row["calls"], row["status"]) == (1, "invalid")


@pytest.mark.slow
def test_a_check_leaves_the_compiled_functions_of_a_kernel_compiled(project):
    project.write(
        "job.py",
        """
        import torch
        from torch import nn

        def backend(graph, _): return lambda *args: [each + 1 for each in graph(*args)]

        @torch.compile(backend=backend, fullgraph=True)
        def sine(x): return torch.func.grad(lambda x: -x.cos().sum())(x)

        class Sine(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x)
                return sine(x)
            backward = staticmethod(lambda context, gradient: 2 * gradient * context.saved_tensors[0].cos())

        @torch.compiler.disable
        def kernel(x): return Sine.apply(x)

        class Net(nn.Linear):
            def forward(self, x): return (kernel(x := super().forward(x)) - x.sin()).mean()

        model = torch.compile(Net(4, 4), backend="eager")
        for _ in range(3):
            (loss := model(torch.randn(8, 4))).backward()
            assert abs(loss - 1) < 1e-5  # only the compiled code adds 1
        """,
    )
    result = project.json("monitor", "--", "python", "job.py")
    assert [(each["step"], each["kind"]) for each in result["alarms"]] == [(0, "kernel")], result["stderr"]
    assert result["monitored"]["steps"] == 3
    assert result["monitored"]["remarks"][0].startswith("Compiled code is not checked")


@pytest.mark.slow
def test_each_rank_catches_the_step_of_one_ranks_alarm(project):
    text = (ROOT / "tests/cases/sharded.py").read_text()
    project.write(
        "sharded.py",
        text.replace('int(fault == "norm" and', "int(len(x) == 3 and").replace(
            "randn(8,", "randn(6 if step == 4 else 8,"
        ),
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        project.environment["MASTER_PORT"] = str(server.getsockname()[1])
    job = ["env", "KERNEL=1", "python", "sharded.py", "--ranks=2", "--mode=fsdp2"]
    (alarm,) = project.json("monitor", "--", *job)["alarms"]
    assert (alarm["step"], alarm["ranks"], alarm["caught"]) == (4, [1], "step")
    first = project.json("diff", f"--only={alarm['site']}")["first_divergence"]
    assert (first["step"], first["site"]) == (4, alarm["site"].partition("@")[2])


@pytest.mark.slow
async def test_the_app_follows_a_job_and_hunts_its_alarm(job):
    job.write(
        "late.py",
        (job.folder / "late.py").read_text() + "import os, time\nwhile not os.path.exists('end'): time.sleep(0.1)\n",
    )
    process, folder = (
        job.start("monitor", "--shrink=0", *JOB, "--fault=long", "--steps=26"),
        job.folder / "sessions/late-1",
    )
    wait_until(lambda: read_news(folder))
    async with driving(Session(folder), (80, 24)) as user:
        await user.see("1 alarm · running", "step 25", "Loss", "tiled_attention")
        job.write("end", "")
        await user.see("ended with status 0")
        await user.press("a")
        await user.see("FOUND")
        assert user.app.live.result.findings[0].changes == [KERNEL]
        await user.press("m")
        await user.see("Alarms")
    assert process.wait() == 1


@pytest.mark.parametrize("spoiled", ["nothing", "one that was not clipped", "one after the clipping"])
def test_clippings_norm_stands_for_the_gradients_only_if_it_is_of_all_of_them_as_they_are(spoiled, monkeypatch):
    for owner, name in ((torch.amp.GradScaler, "scale"), (torch.nn.utils, "clip_grad_norm_")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # to be put back
    (vitals := Vitals()).install()
    weights = [torch.zeros(1, requires_grad=True) for _ in range(2)]
    weights[0].grad, weights[1].grad = torch.tensor([3.0]), torch.tensor([math.nan if "not c" in spoiled else 4.0])
    torch.nn.utils.clip_grad_norm_(iter(weights[: 1 if "not c" in spoiled else 2]), 1.0)
    if "after" in spoiled:
        weights[1].grad.fill_(math.nan)
    _, norm = vitals.measure([torch.optim.SGD(weights)])()
    assert norm == 5 if spoiled == "nothing" else math.isnan(norm)
