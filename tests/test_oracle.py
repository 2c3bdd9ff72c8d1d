"""The oracle's verdicts, in this process."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.oracle import verdict_on
from benchmarks.oracle_cases import BF16, F32, LAYERNORM, MATMUL, RIGHT, RMSNORM, WRONG, Case, edited, op
from kbisect import Hunt
from kbisect.execution.instance import ModelInstance
from kbisect.execution.observation import observe, observe_in_float64
from kbisect.oracle import limits, timing

CASES = {case.name: case for case in RIGHT + WRONG}
# In the half types this fault is about one rounding, which honest kernels are allowed too.
INVISIBLE = {"layernorm over n - 1, bfloat16", "layernorm over n - 1, float16"}


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)  # the other test process wants the other core


@pytest.mark.parametrize("name", [case.name for case in RIGHT])
def test_a_right_kernel_passes(name):
    assert verdict_on(CASES[name]).status == "pass"


@pytest.mark.parametrize("name", [case.name for case in WRONG if case.name not in INVISIBLE])
def test_a_wrong_kernel_is_caught(name):
    assert verdict_on(CASES[name]).status == "wrong_result"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("relu, tail never written, float32", "only the last 8 columns, never written"),
        ("matmul, one row stale, bfloat16", "only row 17"),
        ("layernorm over n - 1, float32", "a constant factor of 0.999349"),
        ("matmul in TF32, float32", "TF32"),
        ("softmax of zeros, float32", "262,144 of 262,144 elements are off (all zero)"),
        ("matmul, one element off by 1%, float32", "worst at [47, 39]"),
        ("relu that copies, float32", "on the suite 'negated'"),
        ("gelu over its input, float32", "input[0]"),
    ],
)
def test_says_what_went_wrong(name, words):
    assert words in verdict_on(CASES[name]).detail


def test_precision_allows_that_much_error_and_no_more():
    through_bf16 = Case("", MATMUL, lambda _, a, b: a.bfloat16().float() @ b.bfloat16().float(), F32)
    assert verdict_on(CASES["matmul in TF32, float32"], precision="tf32").status == "pass"
    assert "bf16 rounding" in verdict_on(through_bf16, precision="tf32").detail
    assert verdict_on(through_bf16, precision="bf16").status == "pass"


@pytest.mark.parametrize(
    ("oracle", "name", "status"),
    [
        ("kernelbench", "softmax of zeros, bfloat16", "pass"),
        ("kernelbench", "linear without its bias, float32", "wrong_result"),
        ("loose", "linear without its bias, float32", "pass"),
        ("autokernel", "flash attention, bfloat16", "wrong_result"),
    ],
)
def test_other_tools_rules(oracle, name, status):
    assert verdict_on(CASES[name], oracle).status == status


@pytest.mark.parametrize(
    ("kernel", "signature"),
    [
        (lambda _, a, b: (a @ b)[:, 1:], "shape"),
        (lambda _, a, b: (a @ b).double(), "dtype"),
        (lambda _, a, b: [a @ b], "structure"),
        (edited(lambda y: y[0, 0].fill_(torch.inf)), "Inf"),
        (edited(lambda y: y[0, 0].fill_(torch.nan)), "NaN"),
    ],
)
def test_the_kind_of_a_wrong_result_is_in_its_signature(kernel, signature):
    assert verdict_on(Case("", MATMUL, kernel, F32)).signature == f"wrong_result: {signature}"


def test_integers_are_exact_however_large():
    problem = (op(lambda x: x + (1 << 60)), lambda: (torch.arange(4),))
    assert "1 of 4" in verdict_on(Case("", problem, edited(lambda y: y[2].add_(1)), F32)).detail


def test_a_mask_does_not_widen_the_tolerance_of_the_rest():
    problem = (op(lambda x: x + torch.full_like(x, -1e9).triu(1)), lambda: (torch.randn(32, 32),))
    assert verdict_on(Case("", problem, edited(lambda y: y[5, 0].add_(0.01)), F32)).status == "wrong_result"


def test_float64_sees_through_casts_and_leaves_the_weights_narrow():
    instance = ModelInstance.build(
        Hunt(lambda: nn.Sequential(RMSNORM[0](), nn.Linear(512, 8)), RMSNORM[1], dtype=BF16), ()
    )
    seen = []
    instance.model[0].register_forward_hook(lambda *call: seen.append((call[2], instance.model[1].weight.dtype)))
    observe_in_float64(instance, False, instance.model)
    x = instance.args[0].double()
    torch.testing.assert_close(seen[0][0], x * torch.rsqrt(x.square().mean(-1, True) + 1e-6), rtol=1e-13, atol=0)
    assert seen[0][1] == BF16


def test_float64_draws_the_same_random_numbers():
    instance = ModelInstance.build(
        Hunt(lambda: lambda x: F.dropout(x) + torch.randn_like(x), lambda: torch.randn(999)), ()
    )
    narrow, wide = (
        observe(instance, instance.model).results["output"],
        observe_in_float64(instance, False, instance.model).results["output"],
    )
    torch.testing.assert_close(narrow.double(), wide, rtol=1e-5, atol=1e-6)


def test_a_kernel_with_random_numbers_of_its_own_cannot_be_judged():
    problem = (op(F.dropout), lambda: (torch.randn(999),))
    assert verdict_on(Case("", problem, lambda _, x: F.dropout(x) * 1, F32)).status == "pass"
    assert verdict_on(Case("", problem, lambda _, x: x * (torch.randn(999) > 0) * 2, F32)).status == "invalid"
    assert verdict_on(Case("", problem, lambda _, x: F.dropout(x) * 2, F32)).status == "wrong_result"


def test_large_tensors_are_calibrated_on_some_rows_and_sampled_on_other_suites(monkeypatch):
    monkeypatch.setattr(limits, "LARGE", 4096)
    monkeypatch.setattr(limits, "WIDENED_BYTES", 20_000)
    for name in ("layernorm, bfloat16", "split-k matmul, float32"):
        assert verdict_on(CASES[name]).status == "pass"
    assert "in a sample of output" in verdict_on(CASES["layernorm without its weight, float32"]).detail
    assert "overwrote input[0]" in verdict_on(CASES["gelu over its input, float32"]).detail
    assert "[31, 700]" in verdict_on(Case("", LAYERNORM, edited(lambda y: y[31, 700].add_(0.01)), F32)).detail


def test_a_race_stops_once_it_is_clear_and_is_not_fooled_by_drift_or_spikes():
    clock = iter(range(1, 1000))
    spikes = iter([9, 1, 1, 1, 1, 1, 1, 1] * 20)
    assert timing.race(lambda: 100 + next(clock), lambda: (100 + next(clock)) * next(spikes), 1.5).bounds[1] < 1.5
    slow = timing.race(lambda: 1.0, lambda: 2.0, 1.5)
    assert (slow.ratio, slow.bounds, len(slow.before)) == (2, (2, 2), 9)
