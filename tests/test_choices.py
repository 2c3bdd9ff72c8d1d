"""Choices, random draws, moved weights and explanations: the oracle's parts, in this process."""

import functools
from collections import deque

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.oracle import verdict_on
from benchmarks.oracle_cases import BF16, F32, Case, op
from kbisect.execution.calls import Call
from kbisect.oracle.choices import listening
from kbisect.oracle.leaves import flatten
from kbisect.oracle.tolerance import Criteria
from kbisect.oracle.weights import Matching, print_of

CHOICES = {
    "argmax": lambda y: y.argmax(-1),
    "top-k, gathered": lambda y: torch.arange(64.0)[y.topk(4).indices].sum(-1),
    "sort": lambda y: y[:, :16].argsort(stable=True),
    "threshold": lambda y: torch.where(y > 0.3, y, -1),
    "rounding": lambda y: (y * 2).round(),
    "cast": lambda y: (y * 3).to(torch.int8),
    "max": lambda y: y.max(-1).indices.float(),
}


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def usual(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True))


def honest(x):
    return usual(x.float()).to(x.dtype)


def verdict(original, kernel, dtype=BF16, shape=(512, 64), **options):
    problem = (op(original), lambda: (torch.randn(shape),))
    return verdict_on(Case("", problem, lambda _, x: kernel(x), dtype), **{"uses_suites": False} | options)


def unseen(function):
    """As inside a fused kernel, where no choice can be followed."""

    def run(x):
        with listening(None):
            return function(x)

    return run


@pytest.mark.parametrize("hide", [lambda function: function, unseen])
@pytest.mark.parametrize("name", CHOICES)
def test_a_flip_within_rounding_is_no_fault_and_a_lost_row_still_is(name, hide):
    choose, x = CHOICES[name], torch.randn(4096, 64, generator=torch.manual_seed(0), dtype=BF16)
    assert not torch.equal(choose(usual(x)), choose(honest(x)))
    assert verdict(lambda x: choose(usual(x)), lambda x: hide(choose)(honest(x))).status == "pass"
    rows = torch.arange(508, 512)
    lost = verdict(lambda x: choose(usual(x)), lambda x: hide(choose)(honest(x).index_fill(0, rows, 0)))
    assert lost.status == "wrong_result"


class OwnMask(torch.autograd.Function):
    forward = staticmethod(lambda context, x: drop(x))
    backward = staticmethod(lambda context, gradient: drop(gradient))


def drop(x, rate=0.2, scale=1.25, shape=None):
    return x * (torch.rand(shape or x.shape) >= rate) * scale


def frozen(x):
    return x * (torch.rand(x.shape, generator=torch.Generator().manual_seed(1)) >= 0.2) * 1.25


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    "after", [lambda y: y, lambda y: F.layer_norm(y + 1, (64,)), lambda y: y @ y.new_ones(64, 8).triu()]
)
@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        (drop, "pass"),
        (functools.partial(drop, rate=0.25, scale=1 / 0.75), "wrong_result"),
        (functools.partial(drop, shape=(1, 64)), "wrong_result"),
        (frozen, "wrong_result"),
        (lambda x: x * 1, "wrong_result"),
        (OwnMask.apply, "wrong_gradient"),
    ],
)
def test_random_numbers_drawn_another_way(kernel, status, after, dtype):
    torch.manual_seed(0)
    x = (torch.randn(128, 64, dtype=dtype) + 0.5).requires_grad_()
    call = Call(lambda x: after(F.dropout(x, 0.2)), lambda x: after(kernel(x)), None, (x,), {}, backward=True)
    assert call.judge(Criteria()).status == status


def test_a_small_fault_beside_the_same_random_numbers_is_not_lost_in_statistics():
    call = Call(F.dropout, lambda x: F.dropout(x) * 1.001, None, (torch.randn(999),), {})
    assert "a constant factor of 1.001" in call.judge(Criteria()).detail


@pytest.mark.parametrize(
    "move",
    [
        lambda a, b, p, q: {"ab.weight": torch.cat([a, b]), "ab.bias": torch.cat([p, q])},
        lambda a, b, p, q: {"w": torch.stack([a, b], 1).flatten(0, 1).T, "c": torch.stack([p, q], 1).flatten()},
        lambda a, b, p, q: {"w": torch.stack([a, b]), "a.shift": p, "b.shift": q},
        lambda a, b, p, q: {"a.weight": a.T, "a.bias": p, "b1": b[:, :3], "b2": b[:, 3:], "b.bias": q},
    ],
)
def test_moved_weights_are_found_by_their_values(move):
    def model(tensors):
        return {name: each.clone() for name, each in move(*tensors.values()).items()}

    shapes = {"a.weight": (12, 12), "b.weight": (12, 12), "a.bias": (12,), "b.bias": (12,)}
    weights = {name: torch.randn(shape) * (len(shape) - 1) for name, shape in shapes.items()}  # biases of zeros
    gradients = {name: torch.randn(shape) for name, shape in shapes.items()}
    own, matching = model(weights), Matching()
    for name, gradient in model(gradients).items():
        own[name].grad = gradient
    matching.add({name: print_of(weight) for name, weight in weights.items()}, own)
    torch.testing.assert_close(matching.gathered(model(gradients)), gradients, atol=0, rtol=0)
    matching.scatter(gradients, own)
    torch.testing.assert_close(own, model(gradients), atol=0, rtol=0)


def test_tensors_are_found_in_anything():
    x = torch.ones(1)
    holders = [lambda: x, functools.partial(print, x), deque([x]), (each for each in [x]), map(abs, [x])]
    assert [sum(map(torch.is_tensor, flatten(each, "", drains=True).values())) for each in holders] == [1] * 5


def test_inputs_that_alias_each_other_stay_aliased():
    def inputs():
        x = torch.randn(64, 64)
        return x, x[:32]

    def model(x, top):
        top.mul_(3)
        return usual(x).tanh() + x

    for dtype in (F32, BF16):
        case = Case("", (op(model), inputs), lambda _, x, top: model(x.clone(), top) + 0 * x, dtype)
        assert verdict_on(case, uses_suites=False).status == "wrong_result"
    right = Case("", (op(model), inputs), lambda _, x, top: model(x, top) * 1.00003, F32)
    assert verdict_on(right, uses_suites=False).status == "wrong_result"  # which limits by type alone would pass


def test_calibration_goes_by_the_precision_that_torch_allows():
    problem = (lambda: nn.Linear(64, 64), lambda: (torch.randn(64, 64),))
    coarse = Case("", problem, lambda m, x: F.linear(x.half().float(), m.weight.half().float(), m.bias), F32)
    assert verdict_on(coarse).status == "wrong_result"
    torch.backends.mkldnn.matmul.fp32_precision = "tf32"
    try:
        assert verdict_on(coarse).status == "pass"
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_a_kernel_that_is_wrong_only_for_large_negative_values():
    problem = (op(F.leaky_relu), lambda: (torch.rand(64, 64),))
    case = Case("", problem, lambda _, x: F.leaky_relu(x.clamp(min=-20)), F32)
    assert "negated and scaled up" in verdict_on(case).detail


def test_a_real_fault_of_the_size_of_rounding_is_not_called_rounding():
    found = verdict(F.gelu, lambda x: F.gelu(x) + 0.003 * x.mul(5).sin(), F32)
    assert (found.status, "rounding" in found.detail) == ("wrong_result", False)


def test_the_axes_of_a_4d_tensor_are_no_rows():
    found = verdict(torch.tanh, lambda x: x.tanh().index_fill(1, torch.tensor(2), 0), F32, (1, 4, 8, 8))
    assert "(only index 2 of axis 1, all zero)" in found.detail
