"""A run along the reference's tape, in this process: what passes has met every event, and a reference passes itself."""

import os
import sys
import tempfile
import threading
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from kbisect.changes import module_swaps
from kbisect.changes.module_registry import is_in_a_module
from kbisect.execution.calls import Call
from kbisect.execution.lockstep import Lockstep, at_the_bottom
from kbisect.model.trial import Status, Verdict
from kbisect.oracle.conditions import Conditions
from kbisect.oracle.float64 import Float64Mode
from kbisect.oracle.heads import Calibrator, Judge, Recorder, StopRun
from kbisect.oracle.leaves import checksum
from kbisect.oracle.tape import CHOICE, Tape, TensorFile
from kbisect.oracle.tolerance import Criteria
from kbisect.workloads.script.steps import ScriptSteps

seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def along(run, program):
    def nothing(*_):
        return []

    hooks = dict.fromkeys(("begin", "before_call", "models", "after_step"), nothing)
    steps = ScriptSteps(head=run, guarded=nullcontext, notes_settings=True, **hooks)
    steps.held = ExitStack()
    torch.manual_seed(0)
    with suppress(StopRun), steps.held, steps.steps(None, meets_calls=True):
        at_the_bottom(lambda: program(steps))


def verdict_on(reference, trial=None, by_design=False, kind=Judge, **criteria):
    """Records one program, calibrates it, and judges another by it."""
    with tempfile.TemporaryDirectory() as folder:
        along(recording := Recorder(Tape(Path(folder)), Criteria()), reference)
        recording.end()
        along(calibrating := Calibrator(Tape(Path(folder)), Criteria()), reference)
        calibrating.tape.save()
        judging = kind(Tape(Path(folder)), Criteria(**criteria))
        judging.conditions = Conditions(allows_precision=False) if by_design else None
        along(judging, trial or reference)
        return judging.concluded(Verdict(Status.PASS)), [each for each in judging.tape.events if each.kind != CHOICE]


def build(scale=1.0, slope=1.0):
    model = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 4))
    model[1].register_forward_hook(lambda _, __, y: y * scale + (y - y.detach()) * (slope - 1))
    return model


def program_of(actions, wrong_at=None):
    """Each action has a batch of its own, so that leaving one out changes no other."""

    def program(_):
        model = build()
        optimizers = [torch.optim.SGD(model[place].parameters(), 0.1) for place in (0, 2)]
        for number, action in actions:
            x = torch.randn(4, 8, generator=torch.Generator().manual_seed(number)) * (1.01 if number == wrong_at else 1)
            with torch.set_grad_enabled(action != "evaluate"):
                loss = model(x).square().mean()
            if action == "grad":
                torch.autograd.grad(loss, list(model.parameters()))
            elif action != "evaluate":
                loss.backward()
            for optimizer in {"step": optimizers, "step one": optimizers[:1]}.get(action, []):
                optimizer.step()
                optimizer.zero_grad()

    return program


ACTIONS = st.lists(st.sampled_from(["evaluate", "accumulate", "grad", "step", "step one"]), min_size=1, max_size=6)


@seeded
@given(ACTIONS)
def test_a_reference_passes_against_itself_with_every_event_judged(actions):
    verdict, events = verdict_on(program_of(list(enumerate(actions))), is_repeat=True)
    assert (verdict.status, verdict.margin, verdict.not_finite) == ("pass", 0, "")
    assert verdict.judged == {
        "calls": len(actions),
        "backwards": len(actions) - actions.count("evaluate"),
        "updates": actions.count("step") + actions.count("step one"),
    }
    assert sum(verdict.judged.values()) == len(events)


@seeded
@given(ACTIONS, st.data())
def test_a_trial_that_leaves_anything_out_does_not_pass(actions, data):
    place = data.draw(st.integers(0, len(actions) - 1))
    lesser = data.draw(st.sampled_from([None, "evaluate", "accumulate"]))
    assume(lesser is None or (lesser != actions[place] and (lesser == "evaluate" or "step" in actions[place])))
    other = [(number, lesser if number == place else action) for number, action in enumerate(actions)]
    verdict, _ = verdict_on(program_of(list(enumerate(actions))), program_of([each for each in other if each[1]]))
    assert verdict.status != "pass"


@seeded
@given(ACTIONS, st.data())
def test_a_fault_in_any_one_call_is_seen(actions, data):
    numbered, place = list(enumerate(actions)), data.draw(st.integers(0, len(actions) - 1))
    assert verdict_on(program_of(numbered), program_of(numbered, wrong_at=place))[0].status == "wrong_result"


def training(scale=1.0, slope=1.0, lr=0.1, batch=4, clip=9.0, kind=torch.optim.Adam, dtype=None, loss_at=None):
    def program(_):
        model = build(scale, slope)
        optimizer = kind(model.parameters(), lr)
        for step in range(3):
            with torch.autocast("cpu", dtype, enabled=bool(dtype)):
                loss = model(torch.randn(batch, 8)).float().square().mean()
            (loss_at(step, loss) if loss_at else loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()

    return program


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"batch": 2}, "the batches"),
        ({"lr": 0.2}, "the optimizer's settings (lr)"),
        ({"clip": 1e-9}, "the optimizer's settings (clipping)"),
        ({"kind": torch.optim.SGD}, "the optimizer's settings (class)"),
        ({"dtype": torch.bfloat16}, "--precision bf16"),
    ],
)
def test_a_change_of_the_batches_or_the_settings_is_not_blamed(change, words):
    verdict, _ = verdict_on(training(), training(**change), by_design=True)
    assert (verdict.status, words in verdict.detail) == ("invalid", True)


@pytest.mark.parametrize(("change", "status"), [({"scale": 1.01}, "wrong_result"), ({"slope": 1.1}, "wrong_gradient")])
def test_other_settings_excuse_no_wrong_pass(change, status):
    assert verdict_on(training(), training(lr=0.2, **change), by_design=True)[0].status == status


@pytest.mark.parametrize(("slope", "status"), [(1.0, "pass"), (1.1, "wrong_gradient")])
def test_an_optimizer_for_each_weight_that_steps_within_the_backward_pass(slope, status):
    def program_with(slope):
        def program(_):
            model = build(slope=slope)
            optimizers = {weight: torch.optim.Adam([weight]) for weight in model.parameters()}
            for weight in optimizers:
                weight.register_post_accumulate_grad_hook(lambda w: optimizers[w].step() or optimizers[w].zero_grad())
            for _ in range(3):
                model(torch.randn(4, 8)).square().mean().backward()

        return program

    verdict, _ = verdict_on(program_with(1.0), program_with(slope))
    assert verdict.status == status
    assert status != "pass" or verdict.judged == {"calls": 3, "backwards": 3, "updates": 3}


@pytest.mark.parametrize(("scale", "status"), [(1.0, "pass"), (1.01, "wrong_result")])
@pytest.mark.parametrize("warms_up", [False, True])
def test_a_call_from_another_line_is_compared(scale, status, warms_up):
    def usual(_, model=None):
        model = model or build()
        for number in range(3):
            model(torch.full((4, 8), float(number)))

    def elsewhere(_):
        model = build(scale)
        for number in range(1 if warms_up else 3):
            model(torch.full((4, 8), float(number)))
        return model

    def either(is_fast):
        def program(steps):
            model = elsewhere(steps) if is_fast else None
            if warms_up or not is_fast:
                usual(steps, model)

        return program

    assert verdict_on(either(False), either(True))[0].status == status


def test_a_compiled_functions_write_to_its_argument_is_compared():
    def program_with(amount):
        return lambda steps: steps._as_a_step(lambda x, total: (total.add_(amount), x * 2)[1])(*torch.randn(2, 8))

    assert verdict_on(program_with(1))[0].status == "pass"
    assert "input[0][1] after the call" in verdict_on(program_with(1), program_with(0))[0].detail


def test_a_call_whose_outputs_all_have_other_shapes_is_no_pass():
    def program_with(width):
        return lambda _: nn.Linear(8, width)(torch.ones(8))

    assert verdict_on(program_with(4), program_with(5))[0].status == "invalid"


def test_a_loss_that_is_not_finite_is_noted_although_the_reference_agrees():
    verdict, _ = verdict_on(training(loss_at=lambda step, loss: (loss - 99 * step).sqrt()))
    assert (verdict.status, verdict.not_finite) == ("pass", "step 1: the loss is NaN")


@pytest.mark.parametrize(("steps", "words"), [(8, ""), (1, "step 0: ")])
@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_a_loss_scaler_skips_need_not_be_finite_unless_it_skips_all(steps, words, fused):
    def program(_):
        model, scaler = build(), torch.amp.GradScaler("cpu", 2.0**22)
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        for _ in range(steps):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(4, 8)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    verdict, _ = verdict_on(program)
    assert (verdict.status, verdict.not_finite[:8], verdict.judged["backwards"] < steps) == ("pass", words, True)


@pytest.mark.parametrize(("noise", "status"), [(3e-4, "pass"), (3e-2, "wrong_result")])
def test_a_reference_may_differ_from_itself_by_magnified_rounding_and_no_more(noise, status):
    def program(_):
        generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(4)))
        model = nn.Linear(8, 256)
        model.register_forward_hook(lambda _, __, y: y * (1 + noise * torch.randn(y.shape, generator=generator)))
        model(torch.randn(16, 8))

    assert verdict_on(program, is_repeat=True)[0].status == status
    assert verdict_on(program, training(scale=1.1))[0].status != "pass"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_under_autocast_a_kernel_may_compute_in_its_type_and_still_not_be_wrong(dtype):
    def status_of(replacement, autocast):
        x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).requires_grad_()
        call = Call(lambda x: x * x.cos() + x.sin(), replacement, None, (x,), {}, backward=True, autocast=autocast)
        return call.judge(Criteria(slack=2)).status

    def in_half(x):
        return (x := x.to(dtype)) * x.cos() + x.sin()

    assert [status_of(in_half, dtype), status_of(in_half, None)] == ["pass", "wrong_result"]
    assert status_of(lambda x: in_half(x) * 1.1, dtype) == "wrong_result"


def test_an_op_without_a_float64_form_costs_only_its_own_calibration():
    a, b, offsets = torch.randn(16, 16), torch.randn(2, 16, 16), torch.tensor([8, 16], dtype=torch.int32)
    with Float64Mode(torch.float32):
        wide = torch._grouped_mm(a.exp(), b, offsets).sin()
    assert wide.dtype == torch.float64
    torch.testing.assert_close(wide.float(), torch._grouped_mm(a.exp(), b, offsets).sin(), atol=1e-4, rtol=0)


def test_a_right_kernel_round_dropout_that_hardly_moves_the_output_passes():
    torch.manual_seed(0)
    x, adapter = torch.randn(12, 32).bfloat16().requires_grad_(), torch.randn(32, 32).bfloat16() * 1e-4

    def gate(x):
        return x + nn.functional.dropout(x, 0.05) @ adapter

    def fused(x):
        return (nn.functional.silu(gate(x).float()) * gate(x).float()).bfloat16()

    call = Call(lambda x: nn.functional.silu(gate(x)) * gate(x), fused, None, (x,), {}, backward=True)
    assert call.judge_draws(lambda _: None) is None
    assert call.judge(Criteria(slack=2)).status == "pass"


class OnePlus(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x):
        return nn.functional.rms_norm(x, (8,), 1 + self.weight)


@pytest.mark.parametrize("by_value", [False, True])
@pytest.mark.parametrize("is_converted", [True, False])
def test_a_norm_that_stores_one_less_is_right_only_if_its_weights_were_converted(by_value, is_converted):
    old, x = nn.RMSNorm(8), torch.randn(4, 8)
    trained = 1 + torch.randn(8) / 10
    if by_value:
        old.weight.data.copy_(trained)
    new = OnePlus(trained - is_converted * 1.0)
    assert torch.allclose(module_swaps.forward_of(old, new, by_value)(new, x), new(x), atol=1e-6) == is_converted


def test_one_hot_tensors_are_told_apart(tmp_path):
    generator = torch.Generator().manual_seed(0)
    tensors = [nn.functional.one_hot(torch.randint(5000, (8,), generator=generator), 5000).float() for _ in range(20)]
    assert len(set(map(checksum, tensors))) == 20
    file = TensorFile(tmp_path / "tensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kbisect.oracle.tape.checksum", lambda _: "all alike")
        pickles, size = [file.dump(each, may_share=True) for each in tensors], file.size
        assert (file.dump(tensors[-1].clone(), may_share=True), file.size) == (pickles[-1], size)
    assert all(file.load(data).equal(each) for data, each in zip(pickles, tensors, strict=True))


def test_float64_follows_a_backward_pass_onto_a_thread_of_its_own():
    pytest.importorskip("torch.distributed.fsdp")  # with which each op's callers are looked at
    weight, threads = torch.ones(3, requires_grad=True), []
    weight.register_hook(lambda _: threads.append(threading.get_ident()))

    def backward(loss, depth):  # a GPU's has its own thread, and so has one that is nested deeply enough
        if depth:
            inner, loss = loss, torch.zeros((), dtype=loss.dtype, requires_grad=True)
            loss.register_hook(lambda _: backward(inner, depth - 1))
        loss.backward()

    with Float64Mode(torch.float32):
        backward(weight.exp().sum(), 64)
    assert threads != [threading.get_ident()]
    torch.testing.assert_close(weight.grad, weight.exp())


def test_a_compiled_module_round_a_call_is_not_asked_for_its_length():
    class Asking(nn.Module):
        def forward(self):
            return is_in_a_module(sys._getframe())

        def __len__(self):
            raise TypeError("as torch.compile's wrapper does")

    assert (Asking()(), is_in_a_module(sys._getframe())) == (True, False)


@pytest.mark.parametrize("has_teacher", [False, True])
def test_floats_that_a_loss_gets_are_samples_unless_a_teacher_may_have_made_them(has_teacher):
    model, loss, x = nn.Linear(2, 2), nn.MSELoss(), torch.ones(3, 2)
    lockstep = Lockstep(Recorder(tape := Tape(), Criteria()), notes_settings=True)
    with lockstep.steps(model, meets_calls=True):
        loss(model(x), torch.no_grad()(model)(x) if has_teacher else x)
    samples = [list(tape.reference(each).observed.samples) for each in tape.events]
    assert samples == ([["input[0][0]"], [], []] if has_teacher else [["input[0][0]"], ["input[0][1]"]])
