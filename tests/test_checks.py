"""The checks of one call of a kernel that has no original, in process."""

import gc
import inspect
import itertools
import operator
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn import functional

from kbisect.analyses.kernels.quantised import FormerWeights, Layer, measure_harm
from kbisect.execution.calls import Call
from kbisect.execution.checks import KernelChecks
from kbisect.execution.fast_paths import PlainAttention
from kbisect.execution.kernels import AutogradFunction, Kernel
from kbisect.execution.ops import TorchOp
from kbisect.execution.optimizers import Delegation, Twin, UpdateComparison
from kbisect.execution.pending import PendingCalls, copy_of
from kbisect.execution.references import TableReference, fla, reference_table
from kbisect.execution.runner import ModelRunner
from kbisect.execution.trouble import may_fail, own_work
from kbisect.oracle import float64, limits, nudges
from kbisect.oracle.float64 import Float64Mode
from kbisect.oracle.nudges import NudgingMode
from kbisect.oracle.reference import ErrorProfile
from kbisect.oracle.tolerance import Criteria
from kbisect.search.shrink import FAILS, PASSES, shrink

CRITERIA = Criteria(slack=limits.SITE_SLACK)
TYPES = [torch.float32, torch.bfloat16]


def function(forward, backward, is_opaque=False, **more):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return AutogradFunction(Function, is_opaque, **more)


def drawn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).requires_grad_()


def checked(kernel, *args, **fields):
    """Returns the check that failed, or else what the kernel was held against; and all that the checks learnt."""
    call = Call.met(kernel, kernel, args, {}, has_backward=True)
    vars(call).update(fields)
    verdict = (checks := KernelChecks(call, CRITERIA)).run_all()
    return checks.judged.check if verdict.status.failed else checks.against, verdict, checks


def norm(x, weight):
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight).to(x.dtype)


def norm_backward(gradient, x, weight, projects=1, scale=1):
    rate = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    unit, pull = x * rate, gradient.float() * weight
    own = rate * (pull - projects * unit * (pull * unit).mean(-1, keepdim=True))
    return own.to(x.dtype), scale * (gradient * unit).flatten(0, -2).sum(0).to(weight.dtype)


BACKWARDS = {
    "drops a term": lambda *given: norm_backward(*given, projects=0),
    "scales the second input's": lambda *given: norm_backward(*given, scale=1.3),
    "takes the first row's incoming gradient for all": lambda g, *rest: norm_backward(g[:1].expand_as(g), *rest),
    "loses its last column": lambda g, *rest: norm_backward(functional.pad(g[..., :-1], (0, 1)), *rest),
}


@pytest.mark.parametrize(("dtype", "is_opaque", "seed"), list(itertools.product(TYPES, [False, True], range(3))))
def test_a_right_backward_passes_and_each_wrong_one_fails_the_gradient_check(dtype, is_opaque, seed):
    inputs = drawn(6, 5, 16, dtype=dtype, seed=seed), drawn(16, dtype=dtype, seed=seed + 9)
    assert checked(function(norm, norm_backward, is_opaque), *inputs)[0] == ("properties" if is_opaque else "autograd")
    found = {name: checked(function(norm, each, is_opaque), *inputs)[0] for name, each in BACKWARDS.items()}
    assert found == dict.fromkeys(BACKWARDS, "gradient")


@pytest.mark.parametrize("is_opaque", [False, True])
def test_any_subgradient_will_do_where_the_input_lies_on_a_kink(is_opaque):
    x = drawn(32, 16).detach().mul(2).round().requires_grad_()
    largest = function(lambda x: x.amax(-1), lambda g, x: functional.one_hot(x.argmax(-1), 16) * g[:, None], is_opaque)
    assert checked(largest, x)[1].status == "pass"
    assert checked(function(torch.relu, lambda g, x: g * (x >= 0), is_opaque), x)[1].status == "pass"
    assert checked(function(torch.relu, lambda g, x: g * (x > 1), is_opaque), x)[0] == "gradient"


MEANT = {
    "rounding": (torch.round, lambda g, x: g),
    "fake quantising": (lambda x: (x * 16).round().clamp(-20, 20) / 16, lambda g, x: g * (x.abs() < 1.25)),
    "a sign": (torch.sign, lambda g, x: g * (x.abs() < 1)),
    "a spike with a smooth stand-in": (lambda x: (x > 0).to(x), lambda g, x: g / (1 + 4 * x.abs()) ** 2),
    "a reversal": (torch.clone, lambda g, x: -0.3 * g),
    "a clamp": (lambda x: x.clamp(-1.5, 1.5), lambda g, x: g),
}


@pytest.mark.parametrize(("name", "is_opaque"), list(itertools.product(MEANT, [False, True])))
def test_a_backward_that_is_meant_to_be_no_derivative_is_no_finding(name, is_opaque):
    assert checked(function(*MEANT[name], is_opaque), drawn(32, 64))[1].status == "pass"


def leaves_a_tail(x):
    y = torch.empty_like(x)
    y[:, :16] = x[:, :16]
    return y


def runs_over(x):
    y = torch.empty_like(x)
    y.as_strided((x.numel() + 3,), (1,)).copy_(functional.pad(x.flatten(), (0, 3)))
    return y


def races(x, turn=itertools.count()):  # noqa: B008
    return x + (torch.arange(x.numel()).view_as(x) == next(turn))


OF_ITSELF = [
    ("memory", leaves_a_tail),
    ("memory", runs_over),
    ("repeat", races),
    ("finite", lambda x: (100 * x).exp() / (100 * x).exp().sum(-1, keepdim=True)),
    ("layout", lambda x: 2 * x.as_strided(x.shape, (x.shape[1], 1))),
    ("properties", lambda x: torch.empty_like(x).copy_(x.tanh())),
    ("properties", lambda x: x[:, torch.randperm(20, generator=torch.Generator().manual_seed(next(SEEDS)))].sum(-1)),
    ("properties", lambda x: functional.dropout(x, 0.5)),
    ("properties", lambda x: x.masked_fill(x < 0, -torch.inf)),
]
SEEDS = itertools.count()


@pytest.mark.parametrize(("expected", "kernel"), OF_ITSELF)
def test_a_kernel_is_held_against_itself(expected, kernel):
    assert checked(Kernel(kernel), drawn(20, 8).detach().T)[0] == expected


def test_the_layout_of_a_real_incoming_gradient_is_seen_and_checked():
    def careless(gradient, x):
        return 2 * gradient.as_strided(gradient.shape, (gradient.shape[1], 1))

    kernel, x, found = function(lambda x: 2 * x, careless), drawn(6, 4), []
    for use in (lambda y: y * drawn(6, 4), lambda y: y.T @ drawn(6, 3)):
        pending, call = PendingCalls(), copy_of(Call.met(kernel, kernel, (x,), {}, has_backward=True))
        pending.add(call, y := kernel(x), lambda call: found.append(checked(kernel, x, incoming=call.incoming)))
        assert not pending.is_due
        (use(y) if found == [] else y.T.contiguous() * drawn(4, 6)).square().sum().backward()
        assert pending.is_due
        pending.flush()
    assert [each[0] for each in found] == ["autograd", "layout"]
    assert "a transposed incoming gradient (strides (1, 6))" in found[1][1].detail


def test_an_input_may_be_overwritten_unless_the_run_reads_it_again():
    kernel, x = Kernel(lambda x: x.mul_(2).sum(-1)), drawn(4, 8).detach()
    assert [checked(kernel, x, read_again=each)[0] for each in ([], ["input[0]"])] == ["properties", "memory"]


@pytest.mark.parametrize("dtype", TYPES)
def test_an_entry_of_the_table_gets_its_arguments_by_name_and_refuses_others(dtype):
    def liger(X, W, eps, offset=0.0, casting_mode="llama", in_place=True, novelty=None, wrong=0):
        return norm(X, W + offset + wrong)

    def against(code, *more):
        reference = TableReference(reference_table()["liger_kernel.LigerRMSNormFunction"], inspect.signature(liger))
        return checked(
            Kernel(code, reference=reference), drawn(9, 32, dtype=dtype), drawn(32, dtype=dtype), 1e-6, *more
        )

    assert against(liger, 1.0)[1].status == "pass" and against(liger, 1.0)[0] == "reference"
    assert against(lambda *given: liger(*given, wrong=0.25))[1].status == "wrong_result"
    held, verdict, _ = against(liger, 0.0, "llama", True, "something new")
    assert (held, verdict.detail) == ("properties", "its reference does not cover the argument novelty")


def test_a_reference_for_a_kernel_of_the_same_name_and_other_arguments_judges_nothing():
    def doubled(X):
        return 2 * X

    reference = TableReference(reference_table()["liger_kernel.LigerRMSNormFunction"], inspect.signature(doubled))
    held, verdict, _ = checked(Kernel(doubled, reference=reference), drawn(9, 32))
    assert (held, verdict.status, "a kernel that has the argument W" in verdict.detail) == ("properties", "pass", True)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_the_distillation_reference_leaves_out_tokens_with_no_label(beta):
    distillation = reference_table()["liger_kernel.LigerFusedLinearJSDFunction"]
    student, teacher, head = drawn(6, 4), drawn(6, 4, seed=1), drawn(5, 4, seed=2)
    labels = torch.tensor([0, 4, 2, 1, -100, -100])

    def loss(count, teacher=teacher):
        return distillation(student[:count], head, teacher[:count], head, labels[:count], 0.5, 0.5, beta, -100, 2.0)

    hard = torch.nn.functional.cross_entropy(student @ head.T, labels)
    torch.testing.assert_close((loss(6), loss(6, teacher=student)), (loss(4), hard / 2))
    assert loss(6) > hard / 2


def test_a_package_adds_to_the_table_by_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "our_references.py").write_text("TABLE = {'ours.Scan': abs}")
    (info := tmp_path / "ours-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: ours")
    (info / "entry_points.txt").write_text("[kbisect.references]\nours = our_references:TABLE")
    monkeypatch.syspath_prepend(tmp_path)
    assert reference_table.__wrapped__()["ours.Scan"] is abs


def test_the_recurrence_is_attention_with_a_decaying_mask_and_keeps_sequences_apart():
    q, k, v = (drawn(1, 300, 2, 4, seed=seed) for seed in range(3))
    g = -drawn(1, 300, 2).abs()
    sums = g.cumsum(1).mT
    mask = (sums[..., None] - sums[..., None, :]).tril().exp().tril()
    expected = torch.einsum("bthk,bshk,bhts,bshv->bthv", q / 2, k, mask, v)
    torch.testing.assert_close(fla.linear_attention(q, k, v, g)[0], expected, atol=1e-3, rtol=1e-3)
    packed = fla.linear_attention(q, k, v, g, cu_seqlens=torch.tensor([0, 100, 300]))[0]
    torch.testing.assert_close(packed[:, 100:], fla.linear_attention(*(each[:, 100:] for each in (q, k, v, g)))[0])


def test_softmax_attention_forgets_by_its_gate_and_its_window_and_keeps_sequences_apart():
    q, v, g = torch.zeros(1, 5, 1, 4), torch.eye(5)[None, :, None], torch.full((1, 5, 1), 0.5).log()

    def last_weights(**options):
        return fla.softmax_attention(q, q, v, None, **options)[0, -1, 0].tolist()

    assert last_weights(g=g) == pytest.approx([each / 31 for each in (1, 2, 4, 8, 16)])
    assert last_weights(window_size=2) == pytest.approx([0, 0, 0, 1 / 2, 1 / 2])
    assert last_weights(g=g, cu_seqlens=torch.tensor([0, 3, 5])) == pytest.approx([0, 0, 0, 1 / 3, 2 / 3])


def test_the_rotary_reference_leaves_left_padding_zero():
    x, angles = drawn(2, 5, 1, 4), drawn(8, 2)
    rotated = fla.rotary_embedding(x, angles.cos(), angles.sin(), False, torch.tensor([0, -2]))
    assert not rotated[1, :2].any()
    assert rotated[1:, 2:].equal(fla.rotary_embedding(x[1:, 2:], angles.cos(), angles.sin(), False, 0))


def test_the_logit_penalty_leaves_the_loss_and_follows_the_incoming_gradient():
    loss, logits = torch.ones((), requires_grad=True), drawn(2, 3, 5)
    (penalised := fla.logit_penalty(loss, logits, 0.6)).backward(torch.tensor(0.5))
    largest = logits.detach() * (logits == logits.amax(-1, keepdim=True))
    assert (penalised, loss.grad) == (loss, 0.5)
    torch.testing.assert_close(logits.grad, 0.5 * 0.6 * largest / 6)


@pytest.mark.parametrize("is_scaled", [True, False])
def test_a_small_gradient_is_not_negligible_beside_that_of_a_loss(is_scaled):
    def backward(gradient, loss, logits):
        largest = logits * (logits == logits.amax(-1, keepdim=True))
        return gradient, 1e-5 / 32 * largest * (gradient if is_scaled else 1)

    kernel = function(lambda loss, _: loss, backward, reference=lambda *given: fla.logit_penalty(*given, 1e-5))
    _, verdict, checks = checked(kernel, torch.ones((), requires_grad=True), drawn(2, 16, 64))
    assert (verdict.status, checks.against) == ("pass" if is_scaled else "wrong_gradient", "reference")


def test_normalised_attention_is_a_weighted_mean_of_the_values_so_far():
    q, k, v = (drawn(2, 9, 2, 4, seed=seed).exp() for seed in range(3))
    scores = torch.einsum("bthk,bshk->bhts", q, k).tril()
    expected = torch.einsum("bhts,bshv->bthv", scores / scores.sum(-1, keepdim=True), v)
    torch.testing.assert_close(fla.normalised_attention(q, k, v, None, True)[0], expected)


@pytest.mark.parametrize(("slope", "status"), [(1, "pass"), (2, "wrong_gradient")])
def test_a_kernel_may_use_torch_func(slope, status):
    def forward(x):
        return torch.func.grad_and_value(lambda x: x.sin().sum())(x)[1]

    against, verdict, _ = checked(function(forward, lambda gradient, x: slope * gradient * x.cos()), drawn(5, 8))
    assert (verdict.status, against) == (status, "autograd" if slope == 1 else "gradient")


def op_checked(name, *args, kind=TorchOp, **kwargs):
    op = kind(name, is_opaque=False)
    call = op.made_fit(Call.met(op, op, args, kwargs, has_backward=True), op(*args, **kwargs))
    return (checks := KernelChecks(call, CRITERIA)).run_all(), checks


@pytest.mark.parametrize(
    ("too_large", "statuses"),
    [
        ((), ["pass", "wrong_gradient", "wrong_gradient"]),
        ((Float64Mode,), ["pass", "wrong_gradient", "wrong_gradient"]),
        ((Float64Mode, NudgingMode), ["invalid", "invalid", "wrong_gradient"]),
    ],
)
def test_rounding_beside_a_massive_activation_is_not_blamed_when_float64_does_not_fit(too_large, statuses, monkeypatch):
    def run(mode, *args, usual=Float64Mode.__torch_dispatch__):
        if type(mode) in too_large:
            raise torch.OutOfMemoryError
        return usual(mode, *args)

    def original(weight):
        return (hidden @ weight @ head).float().logsumexp(-1).mean()

    def fused(weight, scale):
        weight = scale * weight.float() + (1 - scale) * weight.detach().float()
        return ((hidden @ weight.bfloat16()).float() @ head.float()).logsumexp(-1).mean()

    monkeypatch.setattr(Float64Mode, "__torch_dispatch__", run)
    torch.manual_seed(0)
    shapes = (64, 8192), (512, 64), (8192, 512)
    hidden, head, weight = (torch.randn(shape, dtype=torch.bfloat16) for shape in shapes)
    hidden[::2, 7], hidden[1::2, 7], weight[7] = 300, -300, 0
    args = ((weight / 512).requires_grad_(),)
    calls = (Call.met(original, partial(fused, scale=each), args, {}, has_backward=True) for each in (1, 1.5, 100))
    assert [call.judge(CRITERIA).status for call in calls] == statuses


def test_rounding_that_adds_up_over_a_batch_is_not_blamed_when_float64_does_not_fit(monkeypatch):
    def original(scale):
        return (alike * scale).float().mean(0) - baseline

    def fused(scale, fault):
        return (alike.float() * scale.float()).mean(0) * fault - baseline

    def refuse(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Float64Mode, "_run", refuse)
    torch.manual_seed(0)
    alike, scale = (1 + torch.rand(256)).bfloat16().expand(4096, 256), (1 + torch.rand(256)).bfloat16()
    baseline = 0.99 * alike[0].float() * scale.float()
    calls = (Call.met(original, partial(fused, fault=each), (scale,), {}, has_backward=False) for each in (1, 1.05))
    assert [call.judge(CRITERIA).status for call in calls] == ["pass", "wrong_result"]


@pytest.mark.parametrize("dtype", TYPES)
def test_rounding_at_random_measures_about_what_float64_does_in_a_model_that_makes_choices(dtype):
    def model(x, weight):
        for _ in range(4):
            x = torch.relu(x @ weight) + (4 * x).round() / 16
        return x

    def noises(is_nudged):
        recording = call.expected()
        with call.copy() as instance:
            ModelRunner(instance, model, Criteria()).calibrate(recording, False, nudges=is_nudged)
        return torch.tensor([recording.result.noise[name].rms for name in recording.result.observed.gradients])

    torch.manual_seed(0)
    args = tuple(each.to(dtype).requires_grad_() for each in (torch.randn(256, 64), torch.randn(64, 64) / 8))
    call = Call.met(model, model, args, {}, has_backward=True)
    assert all(0.7 < ratio < 4 for ratio in noises(True) / noises(False))


def test_rounding_at_random_updates_a_batch_norm_once():
    torch.manual_seed(0)
    norms, x = [torch.nn.BatchNorm1d(4) for _ in range(2)], torch.randn(8, 4).bfloat16()
    norms[0](x)
    with NudgingMode(torch.bfloat16):
        norms[1](x)
    torch.testing.assert_close(norms[0].running_mean, norms[1].running_mean)


def test_what_is_updated_in_place_is_rounded_at_random_too():
    sums, means, variances = torch.full((3, 4096), 256, dtype=torch.bfloat16)
    with NudgingMode(torch.bfloat16):
        sums.add_(0.5)
        functional.batch_norm(torch.full((2, 4096), 264.0).bfloat16(), means, variances, None, None, True, 1 / 16)
    assert [float(each.float().mean()) for each in (sums, means)] == pytest.approx([256.5, 256.5], abs=0.1)


def test_a_gradient_that_is_all_rounding_is_not_blamed_when_float64_does_not_fit(monkeypatch):
    def original(x, bias):
        return (x + bias[:, None]).softmax(-1)

    def other(x, bias):
        return (x + bias[:, None]).log_softmax(-1).exp()

    monkeypatch.setattr(float64, "widen", operator.methodcaller("new_empty", 1 << 55))
    torch.manual_seed(0)
    args = tuple(torch.randn(shape, requires_grad=True) for shape in ((256, 64), (256,)))
    assert Call.met(original, other, args, {}, has_backward=True).judge(CRITERIA).status == "pass"


def test_an_output_that_any_rounding_scrambles_passes_only_where_it_agrees(monkeypatch):
    def original(x):
        return (1e9 * x.exp()).sin()

    monkeypatch.setattr(float64, "widen", operator.methodcaller("new_empty", 1 << 55))
    torch.manual_seed(0)
    args = (torch.rand(4096),)

    def status(factor):
        return Call.met(original, lambda x: factor * original(x), args, {}, has_backward=False).judge(CRITERIA).status

    assert [status(factor) for factor in (1 + 1e-5, 1.5, 100)] == ["pass", "invalid", "wrong_result"]


@pytest.mark.parametrize("mode", [Float64Mode, NudgingMode])
def test_an_op_that_runs_out_of_the_hosts_memory_is_not_taken_for_one_that_has_no_wider_form(mode):
    @torch.library.custom_op(f"hungry::{mode.__name__}", mutates_args=(), tags=torch.Tag.pointwise)
    def hungry(x: torch.Tensor) -> torch.Tensor:
        return x.new_empty(1 << 55) if x.dtype == torch.float64 else x + 1

    x = torch.rand(4)
    with pytest.raises(RuntimeError, match="allocate"), mode(torch.float32):
        hungry(x)


def test_a_large_tensor_is_nudged_piece_by_piece(monkeypatch):
    monkeypatch.setattr(nudges, "CHUNK", 100)
    given = torch.rand(30, 41).add_(0.5).t()
    shares = (nudges.nudged(given, 2**-8) / given - 1).abs()
    assert shares.max() <= 2.01 * 2**-8 and shares.count_nonzero() > 0.99 * given.numel()


@pytest.mark.parametrize("scope", [nullcontext, partial(own_work, is_for_the_user=False)])
def test_a_run_that_may_fail_keeps_none_of_its_tensors(scope):
    def run():
        held.append(weakref.ref(activations := torch.ones(3)))
        raise torch.OutOfMemoryError(activations.shape)

    held = []
    gc.disable()
    try:
        with may_fail(), scope():
            run()
        assert held[0]() is None
    finally:
        gc.enable()


def test_an_op_is_not_blamed_for_the_overflow_of_huge_inputs():
    op = TorchOp("torch.matmul", is_opaque=False)
    for scale, is_checked in ((1.0, True), (1e30, False)):
        args = (drawn(4, 4) * scale,) * 2
        assert bool(op.made_fit(Call.met(op, op, args, {}, has_backward=True), op(*args))) == is_checked


@pytest.mark.parametrize("dtype", [*TYPES, torch.float16])
def test_torchs_own_ops_agree_with_float64(dtype):
    def x(*shape):
        return drawn(*shape, dtype=dtype, seed=sum(shape))

    padded = torch.ones(9, 9).tril().bool() & (torch.arange(9) > 1)
    calls = {
        "linear": (x(7, 300), x(5, 300), x(5)),
        "conv2d": (x(2, 3, 9, 9), x(4, 3, 3, 3)),
        "layer_norm": (x(5, 64) + 30, (64,), x(64)),
        "batch_norm": (x(8, 3, 5), None, None, x(3), None, True),
        "cross_entropy": (x(6, 50), torch.arange(6)),
        "softmax": (x(4, 2000) * 20, -1),
        "scaled_dot_product_attention": (x(1, 2, 9, 8), x(1, 2, 9, 8) + 1, x(1, 2, 9, 8), padded, 0.1),
    }
    statuses = {name: op_checked(f"torch.nn.functional.{name}", *args)[0].status for name, args in calls.items()}
    assert statuses == dict.fromkeys(calls, "pass")
    assert op_checked("torch.sum", x(100_000) - x(100_000).mean())[0].status == "pass"


def test_an_op_that_is_wrong_on_one_backend_has_the_others_for_cures():
    class Faulty(TorchOp):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs) * (1.01 if self.backend == "flash_attention" else 1)

    inputs = (drawn(1, 2, 9, 8, seed=seed) for seed in range(3))
    verdict, checks = op_checked("torch.nn.functional.scaled_dot_product_attention", *inputs, kind=Faulty)
    assert (verdict.status, checks.kernel.backend) == ("wrong_result", "flash_attention")
    assert [each.backend for each in checks.cures] == ["math"]


def eager(module, query, key, value, mask, **_):
    return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2), None


@pytest.mark.parametrize(
    ("path", "given", "first_seen"),
    [
        ("mine", {}, [0, 0, 0, 0]),
        ("mine", {"sliding_window": 2}, [0, 0, 1, 2]),
        ("flash_attention_2", {"attention_mask": torch.tensor([[0, 1, 1, 1]])}, [None, 1, 1, 1]),
        ("flash_attention_2", {"position_ids": torch.tensor([[0, 1, 0, 1]])}, [0, 0, 2, 2]),
    ],
)
def test_the_plain_attention_is_told_by_a_mask_what_a_fast_path_is_told_otherwise(path, given, first_seen):
    zeros, values = torch.zeros(1, 1, 4, 4), torch.eye(4)[None, None]
    weights = PlainAttention(eager, path)(None, zeros, zeros, values, **given)[0][0, :, 0]
    seen = [[] if first is None else list(range(first, place + 1)) for place, first in enumerate(first_seen)]
    assert [row.nonzero().flatten().tolist() for row in weights] == seen


def matches(make, steps=4, is_fused=False):
    weights = [drawn(8, 8), drawn(8)]
    updates = UpdateComparison(optimizer := make(weights), is_fused)
    for step in range(steps):
        for weight in weights:
            weight.grad = drawn(*weight.shape, seed=step + 5).detach()
        optimizer.param_groups[0]["lr"] *= 0.7
        updates.before_step(optimizer, has_closure=False)
        optimizer.step()
        updates.after_step(optimizer)
    return [kind.__name__ for kind, error in updates.errors.items() if error <= limits.UPDATE_ERROR]


def test_an_optimizer_is_matched_with_torchs_own_by_its_updates():
    class Forgetful(torch.optim.AdamW):
        def step(self):
            self.state.clear()
            super().step()

    assert matches(lambda weights: torch.optim.AdamW(weights, 0.01, weight_decay=0.1))[0] == "AdamW"
    assert matches(lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, nesterov=True)) == ["SGD"]
    assert matches(lambda weights: torch.optim.AdamW(weights, 0.01, fused=True), is_fused=True) == ["AdamW"]
    assert matches(lambda weights: Forgetful(weights, 0.01)) == []


@pytest.mark.parametrize(("dtype", "gradient"), [(torch.float32, torch.nan), (torch.float16, 1e-3)])
def test_a_fused_optimizer_is_not_blamed_for_a_nan_of_the_run_or_of_its_twin(dtype, gradient):
    (weight := drawn(64, dtype=dtype)).grad = torch.full((64,), gradient, dtype=dtype)
    updates = UpdateComparison(optimizer := torch.optim.AdamW([weight], fused=True), is_fused=True)
    updates.before_step(optimizer, has_closure=False)
    optimizer.step()
    updates.after_step(optimizer)
    assert not updates.errors


@pytest.mark.parametrize(("before", "after", "is_whole"), [(1, 1, True), (2, 1, False), (1, 2, False)])
def test_an_optimizer_that_touches_a_weight_or_a_gradient_itself_does_more_than_to_delegate(before, after, is_whole):
    weight = drawn(4)
    weight.grad, optimizer = torch.ones(4), torch.optim.SGD([weight], 0.1)
    step = Delegation(optimizer)
    assert not step.is_whole
    weight.grad.data *= before
    step.hand_on()
    optimizer.step()
    step.take_back()
    weight.data *= after
    assert step.is_whole == is_whole


def test_a_site_is_calibrated_again_only_for_a_call_that_is_not_plainly_right(monkeypatch):
    def mlp(x, scale=1):
        return (x @ weight).softmax(-1) @ weight.T * scale

    def fused(x, scale=1):
        return ((x.float() @ weight.float()).softmax(-1) @ weight.T.float() * scale).bfloat16()

    weight, usual, runs, statuses = drawn(64, 64, dtype=torch.bfloat16).detach() / 3, ErrorProfile(), [], []
    monkeypatch.setattr(Call, "calibrate", lambda *given, real=Call.calibrate: runs.append(real(*given)))
    for rows, scale in [(30, 1), (31, 1), (32, 1), (33, 1.3)]:
        x = drawn(rows, 64, dtype=torch.bfloat16, seed=rows)
        call = Call(mlp, lambda x, scale=scale: fused(x, scale), None, (x,), {}, backward=True)
        statuses.append((call.judge(CRITERIA, usual=usual).status, len(runs)))
    assert statuses == [("pass", 1), ("pass", 1), ("pass", 1), ("wrong_result", 2)]


def test_a_reference_optimizer_goes_on_from_the_state_that_was_loaded():
    weights = [drawn(8), drawn(8)]
    own, other = (torch.optim.Adam([each], 0.1) for each in weights)
    twin = Twin(torch.optim.Adam, other.param_groups, [weights[1:]])
    for step, second in enumerate([other.step, other.step, lambda: twin.take_over(other)]):
        for weight in weights:
            weight.grad = drawn(8, seed=step).detach()
        own.step()
        second()
    torch.testing.assert_close(*weights)


def test_a_kernel_with_complex_outputs_is_held_against_autograd():
    kernel = function(lambda x: torch.complex(x, 2 * x), lambda g, x: g.real + 2 * g.imag)
    assert checked(kernel, drawn(4, 8))[0] == "autograd"


class Int8(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.linear:
                step = args[0].abs().amax(-1, keepdim=True) / 127
                return func((args[0] / step).round() * step, *args[1:])
            result = func(*args, **(kwargs or {}))
            return result.as_subclass(cls) if func is torch.Tensor.detach else result


@pytest.mark.parametrize(("outlier", "leave"), [(1, []), (300, ["3"])])
def test_a_quantised_layer_is_named_only_if_it_stands_out(outlier, leave):
    torch.manual_seed(0)
    former, model = FormerWeights(), torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(6)))
    model[2].weight.data[5] *= outlier
    model[3].weight.data[:, 5] /= outlier
    for layer in model:
        layer.weight = torch.nn.Parameter(layer.weight.detach().as_subclass(Int8), requires_grad=False)
    layers = {name: Layer(each, former.of(each), None) for name, each in model.named_children()}
    call = Call.met(torch.nn.Module.__call__, torch.nn.Module.__call__, (model, torch.randn(16, 32)), {}, False)
    harm = measure_harm(call, layers, lambda: None)
    assert (harm["leave"], harm["harm_without"] < 0.03, type(model[0].weight)) == (leave, True, Int8)


@pytest.mark.parametrize(
    ("given", "fails", "rule"),
    [
        (192, lambda size: size % 128 == 64, "is 64 more than a multiple of 128:"),
        (192, lambda size: size % 128 == 64 and size > 64, "is 64 more than a multiple of 128, from 192 on:"),
        (35, lambda size: size % 16 == 3, "is 3 more than a multiple of 16:"),
        (96, lambda size: size % 32 == 0, "is a multiple of 32:"),
        (100, lambda size: size > 64 and size % 64, "is over 64 and no multiple of 64:"),
    ],
)
def test_the_rule_of_a_shrunk_call_can_be_a_remainder(given, fails, rule):
    state = shrink(
        [("the length", given)], [], lambda each: FAILS if fails(each.sizes[0]) else PASSES, has_windows=True
    )
    assert [fact for fact in state.facts if fact.startswith(f"Fails when the length {rule}")], state.facts
