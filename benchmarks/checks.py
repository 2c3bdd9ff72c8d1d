"""The checks of kernels with no original: on others' kernels as they are, with faults planted, and what they cost.

python -m benchmarks.checks kernels [NAME...]    needs a GPU, liger-kernel and fla-core
python -m benchmarks.checks cost
"""

import functools
import inspect
import json
import multiprocessing
import pkgutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from torch.nn import functional

from kbisect.execution.calls import Call
from kbisect.execution.checks import KernelChecks
from kbisect.execution.kernels import AutogradFunction, Kernel
from kbisect.execution.references import TableReference, reference_table
from kbisect.instrument import internals
from kbisect.instrument.patches import wrap
from kbisect.oracle import limits
from kbisect.oracle.tolerance import Criteria

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LIGER, FLA = "liger_kernel.ops.", "fla.modules."
# Each is a kernel's name, and a function from `x`, which draws a tensor of a shape, to its arguments.
KERNELS = {
    LIGER + "rms_norm:LigerRMSNormFunction": lambda x: (x(4, 33, 96), x(96), 1e-6),
    LIGER + "fused_add_rms_norm:LigerFusedAddRMSNormFunction": lambda x: (x(4, 33, 96), x(4, 33, 96), x(96), 1e-6),
    LIGER + "layer_norm:LigerLayerNormFunction": lambda x: (x(4, 33, 96), x(96), x(96), 1e-6),
    LIGER + "group_norm:LigerGroupNormFunction": lambda x: (x(4, 16, 40), x(16), x(16), 16, 4, 1e-6),
    LIGER + "poly_norm:LigerPolyNormFunction": lambda x: (x(4, 33, 96), x(3), x(), 1e-6),
    LIGER + "dyt:LigerDyTFunction": lambda x: (x(4, 33, 96), x(1), x(96), x(96)),
    LIGER + "swiglu:LigerSiLUMulFunction": lambda x: (x(4, 33, 96), x(4, 33, 96)),
    LIGER + "geglu:LigerGELUMulFunction": lambda x: (x(4, 33, 96), x(4, 33, 96)),
    LIGER + "relu_squared:LigerReLUSquaredFunction": lambda x: (x(4, 33, 96),),
    LIGER + "softmax:LigerSoftmaxFunction": lambda x: (x(33, 96),),
    LIGER + "sparsemax:LigerSparsemaxFunction": lambda x: (x(33, 96), -1),
    LIGER + "rope:LigerRopeFunction": lambda x: (x(2, 4, 33, 32), x(2, 2, 33, 32), *angles(x(1, 33, 16), 2)),
    LIGER + "cross_entropy:LigerCrossEntropyFunction": lambda x: (x(33, 96), labels(33, 96), None),
    LIGER + "fused_linear_cross_entropy:LigerFusedLinearCrossEntropyFunction": lambda x: (
        x(33, 64),
        x(96, 64) / 8,
        labels(33, 96),
    ),
    LIGER + "kl_div:LigerKLDivLossFunction": lambda x: (x(33, 96).log_softmax(-1), x(33, 96).detach().softmax(-1)),
    LIGER + "jsd:LigerJSDFunction": lambda x: (x(33, 96).log_softmax(-1), x(33, 96).detach().log_softmax(-1)),
    FLA + "norm.layernorm:LayerNormFunction": lambda x: (x(4, 33, 96), x(96), x(96)),
    FLA + "norm.fused_norm_gate:LayerNormGatedFunction": lambda x: (x(4, 33, 96), x(4, 33, 96), x(96), None, "swish"),
    FLA + "norm.l2norm:L2NormFunction": lambda x: (x(4, 33, 96),),
    FLA + "activations.ops:SwiGLULinearFunction": lambda x: (x(4, 33, 96), x(4, 33, 96), x(64, 96) / 8, None),
    FLA + "activations.ops:LogSigmoidFunction": lambda x: (x(4, 33, 96), 2.0),
    FLA + "activations.ops:FastGeLUFunction": lambda x: (x(4, 33, 96),),
    FLA + "rotary.ops:RotaryEmbeddingFunction": lambda x: (x(2, 33, 4, 32), *angles(x(33, 16), 1)),
    FLA + "causal_conv1d.ops:CausalConv1dFunction": lambda x: (
        x(2, 70, 64),
        x(64, 4),
        x(64),
        None,
        None,
        False,
        "silu",
    ),
    FLA + "fused_cross_entropy.ops:FusedCrossEntropyFunction": lambda x: (x(33, 96), labels(33, 96)),
    "fla.ops.gla:fused_recurrent_gla": lambda x: (*heads(x), decay(x(2, 70, 2, 32))),
    "fla.ops.gla:chunk_gla": lambda x: (*heads(x), decay(x(2, 70, 2, 32))),
    "fla.ops.simple_gla:fused_recurrent_simple_gla": lambda x: (*heads(x), decay(x(2, 70, 2))),
    "fla.ops.retention:chunk_retention": lambda x: heads(x),
    "fla.ops.hgrn:fused_recurrent_hgrn": lambda x: (x(2, 70, 64), decay(x(2, 70, 64))),
}


def labels(count, classes):
    return torch.randint(classes, (count,), device=DEVICE)


def angles(values, times):
    return (each.detach().repeat(*[1] * (values.dim() - 1), times) for each in (values.cos(), values.sin()))


def heads(x):
    return x(2, 70, 2, 32), x(2, 70, 2, 32), x(2, 70, 2, 32)


def decay(values):
    return functional.logsigmoid(values) / 8


def without_its_end(gradient):
    flat = gradient.flatten().clone()
    flat[-max(1, len(flat) // 8) :] = 0
    return flat.view(gradient.shape)


# Each fault changes the incoming gradient, or the gradient of the first or the last input that has one.
FAULTS = {
    "twice as large": (0, lambda gradient: 2 * gradient),
    "a fifth too small": (0, lambda gradient: 0.8 * gradient),
    "the last input's a fifth too large": (-1, lambda gradient: 1.2 * gradient),
    "the last input's dropped": (-1, torch.zeros_like),
    "the last eighth unwritten": (0, without_its_end),
    "off by one": (0, lambda gradient: gradient.roll(1, -1)),
    "a term too many": (0, lambda gradient: gradient - gradient.abs().mean() / 2),
    "the first incoming value for all": (
        None,
        lambda gradient: torch.full_like(gradient, gradient.flatten()[0] if gradient.dim() else 1),
    ),
}


class Altered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, alter):
        ctx.alter = alter
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.alter(gradient), None


class Faulty(Kernel):
    """A kernel whose backward pass has a fault."""

    @property
    def forward(self):
        return self


def with_fault(kernel, args, place, alter):
    needed = [index for index, each in enumerate(args) if getattr(each, "requires_grad", False)]

    def faulty(*args):
        if place is not None:
            return kernel(*(Altered.apply(x, alter) if index == needed[place] else x for index, x in enumerate(args)))
        output = kernel(*args)
        first, *rest = output if isinstance(output, tuple) else [output]
        return Altered.apply(first, alter), *rest

    return Faulty(faulty)


def outcome_of(kernel, args):
    call = Call.met(kernel, kernel, args, {}, has_backward=True)
    checks = KernelChecks(call, Criteria(slack=limits.SITE_SLACK), sweeps=not isinstance(kernel, Faulty))
    verdict = checks.run_all()
    return (f"found by {checks.judged.check}" if verdict.status.is_wrong else checks.against), verdict.detail


@functools.cache
def with_few_configs():
    """Leaves each autotuner two configs. Compiling all of flash-linear-attention's takes most of an hour."""
    import triton

    def build(usual, tuner, *args, **kwargs):
        usual(tuner, *args, **kwargs)
        tuner.configs = tuner.configs[:2]

    wrap(triton.runtime.Autotuner, "__init__", build)


def try_kernel(case):
    name, dtype = case
    torch.manual_seed(0)
    with_few_configs()
    internals.run_eagerly()
    code = pkgutil.resolve_name(name)
    kernel = AutogradFunction(code) if isinstance(code, type) else Faulty(code)
    given = KERNELS[name](lambda *shape: torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True))
    args = tuple(x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in given)
    short = name.partition(":")[2]
    rows = {"as it is": outcome_of(kernel, args)}
    if plain := reference_table().get(f"{name.partition('.')[0]}.{short}"):
        reference = TableReference(plain, inspect.signature(kernel))
        rows["with its reference"] = outcome_of(replace(kernel, reference=reference), args)
    rows |= {fault: outcome_of(with_fault(kernel, args, *how), args) for fault, how in FAULTS.items()}
    for what, (outcome, detail) in rows.items():
        is_as_hoped = outcome.startswith("found") == (what in FAULTS)
        if not is_as_hoped or (what == "with its reference" and outcome != "reference"):
            print(f"{short}, {dtype}, {what}: {outcome}: {detail[:300]}", flush=True)
    print(f"{short}, {dtype}: done", file=sys.stderr, flush=True)
    return {what: outcome.startswith("found") for what, (outcome, _) in rows.items()}


def kernels(*names):
    chosen = [name for name in KERNELS if not names or name.partition(":")[2] in names]
    cases = [(name, dtype) for name in chosen for dtype in (torch.float32, torch.bfloat16)]
    with multiprocessing.get_context("spawn").Pool(min(8, multiprocessing.cpu_count())) as pool:
        found = Counter()
        for rows in pool.imap_unordered(try_kernel, cases[::-1]):
            found.update({what: int(is_found) for what, is_found in rows.items()})
    alarms, total = found["as it is"] + found["with its reference"], len(cases) * len(FAULTS)
    print(f"{len(chosen)} kernels in two types: {alarms} alarms as they are, with and without their references")
    print(f"{sum(found[each] for each in FAULTS)} of {total} planted faults found, with no reference")
    print("\n".join(f"  {fault}: {found[fault]} of {len(cases)}" for fault in FAULTS))


PLAIN = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM

sizes = {"vocab_size": 2048, "hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, **sizes)).to("%s")
optimizer = torch.optim.AdamW(model.parameters())
for step in range(12):
    tokens = torch.randint(2048, (4, 40 + 8 * step), device=model.device)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def cost():
    """Times a passing hunt of a script with torch's own ops alone, each step of which has another length."""

    def seconds(folder, *options):
        began, command = time.monotonic(), [sys.executable, "-m", "kbisect", "run", "--json", *options]
        done = subprocess.run([*command, "--", sys.executable, "train.py"], cwd=folder, capture_output=True, check=True)
        assert json.loads(done.stdout)["outcome"] == "no_failure"
        return time.monotonic() - began

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(PLAIN % DEVICE)
        timed = functools.partial(seconds, folder)
        timed("--no-shadow", "--repeat=1")
        pairs = [(timed(), timed("--no-shadow")) for _ in range(2)]
    print(f"With the checks: {statistics.mean(a / b for a, b in pairs):.2f}x the time without. Seconds: {pairs}")


if __name__ == "__main__":
    {"kernels": kernels, "cost": cost}[sys.argv[1]](*sys.argv[2:])
