"""A model whose gradients and weights have no room on the tape, in this process: its updates are judged by sums."""

import gc
from dataclasses import dataclass, replace

import pytest
import torch
from test_lockstep import along, verdict_on
from torch import nn

from kbisect.oracle import limits
from kbisect.oracle.float64 import Float64Mode
from kbisect.oracle.heads import Recorder
from kbisect.oracle.splits import SplitJudge
from kbisect.oracle.tape import Tape
from kbisect.oracle.tolerance import Criteria


@pytest.fixture(autouse=True)
def no_room(monkeypatch):
    torch.set_num_threads(1)
    monkeypatch.setattr(limits, "TAPE_BYTES", 0)


@dataclass
class Training:
    """Ten steps with a warm-up. `late` is given the large weight before the last update."""

    dtype: torch.dtype = torch.float32
    micro_batch: int = 4
    clip: float | None = 0.01
    fused: bool = False
    has_scaler: bool = False
    evaluations: int = 0
    starts_at_zero: bool = False
    is_stale: bool = False
    slope: float = 1.0
    late: object = None

    def model(self):
        model = nn.Sequential(nn.Linear(8, 768), nn.SiLU(), nn.Linear(768, 768, bias=False)).to(self.dtype)
        model[1].register_forward_hook(lambda _, __, y: y + (y - y.detach()) * (self.slope - 1))
        if self.starts_at_zero:
            nn.init.zeros_(model[2].weight)
        if self.is_stale:  # as a kernel is that keeps a copy of its weight in another type or layout
            copy = model[2].weight.detach().clone()
            model[2].register_forward_hook(lambda _, x, y: y + (x[0] @ copy.T - y).detach())
        return model

    def __call__(self, _):
        model = self.model()
        with torch.no_grad():
            for _ in range(self.evaluations):
                model(torch.randn(4, 8, dtype=self.dtype))
        optimizer = torch.optim.AdamW(model.parameters(), fused=self.fused)
        scaler = torch.amp.GradScaler("cpu", enabled=self.has_scaler)
        for step in range(10):
            batch = torch.randn(2 if step == 5 else 4, 8, dtype=self.dtype)
            for part in batch.split(self.micro_batch):
                scaler.scale((model(part).float() - 1).square().mean() * len(part) / len(batch)).backward()
            if self.clip:
                nn.utils.clip_grad_norm_(model.parameters(), self.clip)
            optimizer.param_groups[0]["lr"] = 1e-4 * step
            if self.late and step == 9:
                self.late(model[2].weight)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


@pytest.mark.parametrize(
    "usual",
    [
        Training(micro_batch=2),
        Training(torch.bfloat16),
        Training(has_scaler=True, clip=None),
        Training(evaluations=2),
    ],
)
def test_every_update_is_judged_and_another_right_optimizer_passes(usual):
    verdict, _ = verdict_on(usual, replace(usual, fused=True))
    assert (verdict.status, verdict.judged["updates"]) == ("pass", 10)
    assert verdict.judged["backwards"] == verdict.judged["calls"] - usual.evaluations


@pytest.mark.parametrize(
    ("usual", "fault", "words"),
    [
        (Training(), {"late": lambda weight: weight.data[77].mul_(1.1)}, "step 9: in sums over the updated 2.weight"),
        (Training(), {"is_stale": True}, "step 2: output"),
        (Training(starts_at_zero=True), {"slope": 5.0}, "step 2: gradient of 0."),
    ],
)
def test_a_fault_that_needs_an_update_is_seen(usual, fault, words):
    verdict, _ = verdict_on(usual, replace(usual, **fault))
    assert (verdict.status.failed, verdict.detail[: len(words)]) == (True, words)


@pytest.mark.parametrize("by_design", [False, True])
@pytest.mark.parametrize("change", [{"clip": 0.001}, {"late": lambda weight: weight.grad[77].mul_(9)}])
def test_other_gradients_at_the_optimizer_are_neither_blamed_nor_passed(change, by_design):
    verdict, _ = verdict_on(Training(), Training(**change), by_design)
    assert (verdict.status, verdict.effect) == ("invalid", "settings" if by_design else None)


def test_a_step_that_is_not_split_is_judged_whole_among_steps_that_are():
    verdict, _ = verdict_on(Training(), Training(micro_batch=2), by_design=True, kind=SplitJudge)
    assert (verdict.status, verdict.judged["updates"]) == ("pass", 1)


def test_ten_steps_take_less_than_three_times_the_weights(tmp_path):
    along(Recorder(tape := Tape(tmp_path), Criteria()), Training())
    size = sum(each.nbytes for each in Training().model().parameters())
    assert size < tape.tensors.size < 3 * size


def test_float64_frees_each_wide_copy_of_a_weight_without_the_collector():
    def wide_tensors():
        return sum(type(each) is torch.Tensor and each.dtype == torch.float64 for each in gc.get_objects())

    model, x = Training().model(), torch.randn(4, 8)
    gc.disable()
    try:
        before = wide_tensors()
        with torch.no_grad(), Float64Mode(torch.float32):
            model(x)
        assert wide_tensors() == before
    finally:
        gc.enable()
