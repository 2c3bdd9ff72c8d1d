"""The checks of one call of a kernel that has no original: against itself, a reference, autograd or float64.

Most are the usual judging of a call, with an original that the check makes up. A failure of the kernel on anything but
its real arguments is no finding, and leaves that check undone.
"""

import math
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from kbisect.execution.calls import Call, not_judged
from kbisect.execution.kernels import Kernel
from kbisect.execution.observation import Enter, cotangents_for, observe
from kbisect.execution.ops import TorchOp
from kbisect.execution.trouble import may_fail, users_failure
from kbisect.execution.tuning import each_config
from kbisect.model import quirks
from kbisect.model.sections import AUTOGRAD, FLOAT64, PROPERTIES, REFERENCE
from kbisect.model.trial import SIDE_EFFECT, Cause, Check, ConfigRow, Status, Verdict
from kbisect.oracle import limits
from kbisect.oracle.finiteness import first_not_finite
from kbisect.oracle.float64 import InFloat64
from kbisect.oracle.guards import FINITE_BYTE, NAN_BYTE, CollectiveError, GuardedMemory
from kbisect.oracle.layouts import changed_in_memory, exact_copy, is_strided, layout_in_words, span_of
from kbisect.oracle.leaves import GRADIENT, Leaves, Observed, map_tensors, named_tensors
from kbisect.oracle.reference import ErrorProfile, Reference
from kbisect.oracle.slopes import Fit, Measured, Slopes
from kbisect.oracle.tape import Recording, Tape
from kbisect.oracle.tolerance import PRECISIONS, Criteria, error_sizes, roundoff, scale_of

_PASS = Verdict(Status.PASS)
_NO_REFERENCE = "it agrees with itself, but nothing says what it should compute"
_MEANT = (
    "its backward is not the derivative of its forward, in a way that looks meant, as in a straight-through estimator"
)


def judge_call(call: Call, criteria: Criteria, enter: Enter = lambda _: None, must_be_finite: bool = False) -> Verdict:
    """Returns the verdict on a call: by its check if it has one, and else against its original."""
    if call.check is None:
        return call.judge(criteria, enter, must_be_finite)
    return KernelChecks(call, criteria, enter).run(call.check)


@dataclass
class Contiguous:
    """A kernel that is only ever handed contiguous inputs and incoming gradients."""

    kernel: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors(torch.Tensor.contiguous, (args, kwargs))
        output = self.kernel(*args, **kwargs)
        for tensor in named_tensors(output, "output").values():
            if tensor.requires_grad:
                tensor.register_hook(lambda gradient: None if gradient is None else gradient.contiguous())
        return output


@dataclass
class KernelChecks:
    """The checks of one call, whose `replacement` is a `Kernel`, and what they have learnt."""

    call: Call
    criteria: Criteria
    enter: Enter = lambda _: None
    sweeps: bool = True  # the configs of its autotuners are tried
    against: str = PROPERTIES
    why: str = _NO_REFERENCE  # it was held against no more than that
    undecided: Check | None = None  # the last of the reference and the gradient that could not be judged
    configs: list[ConfigRow] = field(default_factory=list)
    cures: list[TorchOp] = field(default_factory=list)
    proof: "SlopeProof | None" = None  # of a gradient that differences alone show to be wrong

    def __post_init__(self) -> None:
        self.kernel: Kernel = self.call.replacement  # type: ignore[assignment]
        self.call = replace(self.call, original=self.kernel, check=self.call.check or Check.REPEAT)
        self.call.rounding = max(self.call.rounding, roundoff(self.call.autocast or torch.float64))
        self.judged = self.call  # with the check that ran last, and that check's original
        self._damage = ""  # what a run has done to memory that is not its own

    def run_all(self) -> Verdict:
        """Runs the checks in turn, and returns the first failure. `judged` is then the call that shows it."""
        inputs = named_tensors((self.call.args, self.call.kwargs), "input")
        if not all(map(is_strided, inputs.values())):
            return not_judged("it is given a tensor that is sparse, nested or of a subclass")
        if first_not_finite(inputs, counts_inf=False):
            return not_judged("its inputs are not finite")
        for check in self.kernel.checks:
            verdict = self.run(check)
            is_fatal = verdict.status == Status.INVALID and check == self.kernel.checks[0]
            if verdict.status.is_wrong or verdict.cause == Cause.DEVICE_FAULT or is_fatal:
                return verdict
            if verdict.status == Status.INVALID and check in (Check.REFERENCE, Check.GRADIENT):
                self.why, self.undecided = verdict.detail, check
        return Verdict(Status.PASS, self.why if self.against == PROPERTIES else "")

    def run(self, check: Check) -> Verdict:
        self.judged = replace(self.call, check=check)
        try:
            verdict: Verdict = getattr(self, f"_{check}")()
        except CollectiveError as error:
            return not_judged(str(error))
        except Exception as error:
            verdict = users_failure(error)
        if verdict.signature == SIDE_EFFECT:
            return _PASS
        if verdict.status.is_wrong:
            return replace(verdict, detail=self._named(verdict.detail), signature=f"{verdict.signature}: {check}")
        if verdict.status.failed and verdict.cause != Cause.DEVICE_FAULT:
            return not_judged(f"it fails when it is run again: {verdict.detail}")
        return verdict

    def _memory(self) -> Verdict:
        poisoned, filled, again = self._runs
        if self._damage:
            return Verdict(Status.WRONG_RESULT, self._damage, "wrong_result: overwrite")
        written = [name for name in poisoned.overwritten if name in self.call.read_again]
        if written:
            detail = f"it overwrites {self._named(written[0])}, which is read again, and does not say that it does"
            return Verdict(Status.WRONG_RESULT, detail, "wrong_result: overwrite")
        verdict = self._compared(filled, poisoned)
        if not verdict.status.is_wrong or self._compared(filled, again).status.is_wrong:
            return _PASS
        return _said(
            verdict,
            "it leaves elements unwritten, or reads memory that it was not given. When that memory is filled with NaN",
        )

    def _repeat(self) -> Verdict:
        _, first, second = self._runs
        return _said(self._compared(first, second, is_repeat=True), "the same call gives another result each time")

    def _finite(self) -> Verdict:
        observed = self._runs[1]
        if first_not_finite(self.call.tensors):  # an infinite input may be a mask, so only a NaN is in doubt
            outputs: Leaves = {}
        else:  # -inf is how a mask says no, and a sum of many gradients may rightly overflow a half type
            outputs = {name: leaf.clamp(min=0) for name, leaf in observed.outputs.items() if _is_float(leaf)}
        first = dict(list(outputs.items())[:1])
        for status, leaves in ((Status.WRONG_RESULT, observed.outputs), (Status.WRONG_GRADIENT, observed.gradients)):
            if words := first_not_finite(leaves, counts_inf=False) or first_not_finite(first):
                return Verdict(status, f"its inputs are finite, but {self._named(words)}", f"{status}: {Cause.NAN}")
        return _PASS

    def _layout(self) -> Verdict:
        if not (words := odd_layout(self.call)):
            return _PASS
        verdict = self._against(Contiguous(self.kernel), self.call)
        return _said(verdict, f"with {words} it gives another result than with a contiguous copy")

    def _config(self) -> Verdict:
        """Holds each config against the one that was picked. If most of them differ, that one is the odd one."""
        if not (self.sweeps and quirks.TRITON_AUTOTUNER in sys.modules and self._own_error):
            return _PASS
        results: dict[tuple[str, str], Verdict] = {}
        picked = base = self._runs[1]
        for _ in range(2):
            other = None
            with closing(each_config(self._observe)) as configs:
                for config in configs:
                    try:
                        observed = self._observe()
                    except Exception as error:
                        if (verdict := users_failure(error)).cause == Cause.DEVICE_FAULT:
                            return verdict
                        continue  # it needs more of the device than there is, and so is never picked
                    results[config] = self._compared(base, observed)
                    other = other or (observed if results[config].status.is_wrong else None)
            wrong = [config for config, verdict in results.items() if verdict.status.is_wrong]
            peers = [config for config in results if wrong and config[0] == wrong[0][0]]
            if other is None or base is not picked or 2 * len(set(wrong) & set(peers)) <= len(peers):
                break
            base = other
        if not wrong:
            return _PASS
        self.configs = [
            ConfigRow(kernel=name, config=words, status=results[name, words].status, detail=results[name, words].detail)
            for name, words in peers
        ]
        return _said(results[wrong[0]], f"the configs of {wrong[0][0]} do not agree. With {wrong[0][1]}")

    def _reference(self) -> Verdict:
        if self.kernel.reference is None:
            return _PASS
        verdict = self._against(self.kernel.reference, self._with_plain_gradients)
        self.against = self.against if verdict.status == Status.INVALID else REFERENCE
        return _said(verdict, "it differs from its reference")

    def _float64(self) -> Verdict:
        op = self.kernel
        assert isinstance(op, TorchOp)
        types = {name: leaf.dtype for name, leaf in self.call.outputs(op).items()}
        self.criteria = replace(self.criteria, slack=self.criteria.slack * limits.OP_SLACK)
        verdict, self.against = self._against(InFloat64(op.code, types), self.call), FLOAT64
        for other in op.on_other_backends(self.call.device_type) if verdict.status.is_wrong else ():
            if replace(self.judged, replacement=other).judge(self.criteria, self.enter).status == Status.PASS:
                self.cures.append(other)
        return _said(verdict, "it differs from float64")

    def _gradient(self) -> Verdict:
        forward, call = self.kernel.forward, self._with_plain_gradients
        if self.against == REFERENCE or forward is None:
            return _PASS
        plain = PROPERTIES if self.kernel.is_opaque else AUTOGRAD
        if not call.backward:
            self.against = plain
            return _PASS
        by_autograd = self._against(forward, call) if plain == AUTOGRAD else _PASS
        autograd = self.judged
        slopes = GradientSlopes(replace(call, check=Check.GRADIENT), self.enter)
        if not slopes.has_real_outputs:
            self.judged, self.against = autograd, plain if by_autograd.status == Status.PASS else PROPERTIES
            return (
                _PASS
                if self.against == AUTOGRAD
                else not_judged("it has no floating-point output, so its gradient cannot be estimated")
            )
        if slopes.passes_through:
            return not_judged(_MEANT)
        fits = slopes.fits()
        if any(each.fit == Fit.STAIRCASE for each in fits.values()):
            # Autograd follows a staircase as far as it can, so agreeing with it is all that can be asked.
            self.against = plain if by_autograd.status == Status.PASS else PROPERTIES
            return not_judged(_MEANT)
        name = by_autograd.mismatch.get("tensor", "").removeprefix(GRADIENT)
        if by_autograd.status == Status.WRONG_GRADIENT and slopes.prefer(forward, name):
            if self._against(forward, slopes.nearby.call).status.is_wrong:
                self.judged = autograd
                return _said(by_autograd, "its backward is not the derivative of its forward")
            by_autograd = _PASS
        self.judged = slopes.call
        if wrong := {name: each for name, each in fits.items() if each.fit == Fit.DIFFERS}:
            name, worst = max(wrong.items(), key=lambda each: each[1].error)
            detail = (
                f"its backward is not the derivative of its forward: the gradient of {self._named(name)} is "
                f"{worst.error:.0%} off a finite-difference estimate, which is itself good to {worst.noise:.1%}"
            )
            self.proof = slopes.proof(name, worst)
            margin = worst.error / (limits.SLOPE_ERROR + limits.SLOPE_OVER_NOISE * worst.noise)
            signature = f"{Status.WRONG_GRADIENT}: {Cause.VALUES}"
            return Verdict(
                Status.WRONG_GRADIENT, detail, signature, margin=margin, mismatch={"tensor": GRADIENT + name}
            )
        is_exact = plain == AUTOGRAD and by_autograd.status == Status.PASS
        if not is_exact and (noisy := [name for name, each in fits.items() if each.fit == Fit.TOO_NOISY]):
            return not_judged(f"its forward rounds too coarsely to estimate the gradient of {self._named(noisy[0])}")
        self.against = plain
        return _PASS

    @cached_property
    def _runs(self) -> tuple[Observed, Observed, Observed]:
        """A run in which new memory holds NaN, and two in which it holds ordinary numbers."""
        runs = self._observe(NAN_BYTE), self._observe(), self._observe()
        # A Triton kernel may well use TF32 where torch would not.
        coarse = PRECISIONS["tf32"] if self.kernel.is_opaque and self.call.device_type == "cuda" else 0.0
        self.call = replace(self.call, rounding=max(self.call.rounding, coarse, roundoff(runs[0].narrowest)))
        self.judged = replace(self.judged, rounding=self.call.rounding)
        return runs

    @property
    def _with_plain_gradients(self) -> Call:
        """The call with contiguous incoming gradients, which can differ from element to element."""
        return replace(self.call, incoming={name: each.contiguous() for name, each in self.call.incoming.items()})

    def _observe(self, byte: int = FINITE_BYTE) -> Observed:
        def watching_gaps(*args: Any, **kwargs: Any) -> Any:
            inputs = named_tensors(args, "input") | named_tensors(kwargs, "input")
            storages = [each.untyped_storage().data_ptr() for each in inputs.values()]
            alone = (name for name, storage in zip(inputs, storages, strict=True) if storages.count(storage) == 1)
            gaps = {name: _gaps_in(inputs[name]) for name in alone if layout_in_words(inputs[name]) == "strided"}
            output = self.call.bound(self.kernel)(*args, **kwargs)
            for name in (name for name, before in gaps.items() if not _gaps_in(inputs[name]).equal(before)):
                self._damage = f"it writes between the elements of {self._named(name)}, to memory that is not its own"
            return output

        with GuardedMemory(byte) as memory, self.call.copy() as instance:
            observed = observe(instance, watching_gaps, self.enter)
        if (tensor := memory.overrun) is not None:
            self._damage = f"it writes past the end of a tensor of {tensor.numel():,} {str(tensor.dtype)[6:]} elements"
        observed.narrowest = memory.narrowest
        return observed

    def _compared(self, expected: Observed, observed: Observed, is_repeat: bool = False) -> Verdict:
        """Returns the verdict on one run of the kernel, with another as its reference."""
        criteria, reference = replace(self.criteria, is_repeat=is_repeat), Reference(expected)
        if reference.judge(observed, replace(self.criteria, at_its_least=True, explains=False)).status == Status.PASS:
            return _PASS
        reference.calibration = self._own_error
        return reference.judge(observed, criteria)

    @cached_property
    def _own_error(self) -> ErrorProfile:
        """How far the kernel's results move when its inputs are nudged, under the config that was picked."""
        self.call.calibrate(recording := Recording(Tape(), Reference(self._runs[1])))
        return recording.result.calibration

    def _against(self, original: Callable[..., Any], call: Call) -> Verdict:
        self.judged = replace(call, original=original, check=self.judged.check)
        return self.judged.judge(self.criteria, self.enter)

    def _named(self, words: str) -> str:
        return with_own_names(words, self.call)


class SlopeProof(NamedTuple):
    """All that it takes to see a wrong gradient again."""

    input: str
    cotangents: Leaves
    points: list[tuple[torch.Tensor, torch.Tensor]]
    limit: float  # on the error, as a share of the slopes' size


class GradientSlopes:
    """A call's own gradients, and the slopes of its forward pass in each input. It takes those in float32."""

    def __init__(self, call: Call, enter: Enter) -> None:
        self.call, self._enter, self._own = call, enter, _observed(call, call.replacement, enter)
        self._wide = self._own
        outputs = {name: self._own.outputs[name] for name in call.incoming or self._own.outputs}
        roots = {name: leaf for name, leaf in outputs.items() if _is_float(leaf)}
        self._cotangents = cotangents_for(roots, 0, call.incoming)
        self._finite = {name: leaf.abs() < limits.MASK_SIZE**2 for name, leaf in roots.items()}
        if call.autocast or any(_is_half(each) for each in call.tensors.values()):
            wide = replace(call.with_tensors(_in_float32), autocast=None)
            with may_fail():
                observed = _observed(wide, call.replacement, enter)
                errors = (error_sizes(observed.outputs[name], leaf, scale_of(leaf))[0] for name, leaf in roots.items())
                if max(errors, default=0.0) < limits.GROSS_ERROR and not first_not_finite(
                    observed.leaves, counts_inf=False
                ):
                    self.call, self._wide = wide, observed
        self._slopes: dict[tuple[str, bool], Slopes] = {}

    @property
    def has_real_outputs(self) -> bool:
        outputs = self._own.outputs.values()
        return bool(self._cotangents) and not any(each.is_complex() for each in (*outputs, *self._inputs.values()))

    @property
    def passes_through(self) -> bool:
        """Whether the forward is the identity, or is a clamp whose gradient is handed on as it came."""
        output, cotangent = next((self._own.outputs[name], each) for name, each in self._cotangents.items())
        for name, given in self._inputs.items():
            if given.shape == output.shape and (share := float((given.to(output) == output).float().mean())) > 0.6:
                return share == 1 or torch.equal(self._own.gradients[GRADIENT + name], cotangent)
        return False

    def fits(self) -> dict[str, Measured]:
        """Returns how each input's gradient fits: as the kernel gives it in float32, and in the call's own types."""
        fits = {}
        for name in self._inputs:
            fits[name] = self._fit(name, self._wide)
            if (
                fits[name].fit == Fit.DIFFERS
                and (nearby := self.nearby._fit(name, self.nearby._wide)).fit == Fit.AGREES
            ):
                fits[name] = nearby
            elif fits[name].fit == Fit.AGREES and self._wide is not self._own:
                fits[name] = self._fit(name, self._own)
        return fits

    def _fit(self, name: str, observed: Observed) -> Measured:
        allowed = limits.HALF_SLOPE_ERROR if observed.narrowest.itemsize < 4 else limits.SLOPE_ERROR
        measured = self._of(name).measure(gradient := observed.gradients[GRADIENT + name], allowed)
        # A direction that goes uphill everywhere gives a larger rise.
        return self._of(name, leans=True).measure(gradient, allowed) if measured.fit == Fit.TOO_NOISY else measured

    @cached_property
    def nearby(self) -> "GradientSlopes":
        """The same at a point close by. A real input may lie right on a kink, as a tie or a zero does."""
        moved = {id(given): self._of(name).nearby() for name, given in self._inputs.items()}
        call = self.call.with_tensors(lambda each: moved[id(each)].requires_grad_() if id(each) in moved else each)
        return GradientSlopes(call, self._enter)

    def proof(self, name: str, measured: Measured) -> SlopeProof:
        slopes = self._slopes.get((name, True)) or self._of(name)
        return SlopeProof(name, self._cotangents, slopes.points(measured.step), measured.error / 2)

    def prefer(self, forward: Callable[..., Any], name: str) -> bool:
        """Tells whether the slopes are much nearer to autograd's gradient of an input than to the kernel's own."""
        if name not in self._inputs:
            return False
        autograds = _observed(self.call, forward, self._enter).gradients[GRADIENT + name]
        slopes, own = self._of(name), self._own.gradients[GRADIENT + name]
        return slopes.least_error(autograds) < min(slopes.least_error(own) / 2, limits.MOST_SLOPE_NOISE)

    @property
    def _inputs(self) -> Leaves:
        named = {id(leaf): name for name, leaf in self.call.tensors.items() if GRADIENT + name in self._own.gradients}
        return {name: self.call.tensors[name] for name in named.values() if name.startswith("input")}

    def _of(self, name: str, leans: bool = False) -> Slopes:
        # A function that held `self` would make a reference cycle, in which the call's tensors would stay.
        given, usual, enter = self._inputs[name], self.call, self._enter
        terms = partial(_terms, self._cotangents, self._finite)

        def loss_of(moved: torch.Tensor) -> float:
            enter("run")
            call = usual.with_tensors(lambda each: moved.requires_grad_() if each is given else each)
            return sum(float(each.sum()) for each in terms(call.outputs(call.replacement)))

        if (name, leans) not in self._slopes:
            unit = max(roundoff(self._wide.outputs[each].dtype) for each in self._cotangents)
            rounding = unit * math.hypot(*(float(each.norm()) for each in terms(self._wide.outputs)))
            point = given.contiguous() if layout_in_words(given) == "broadcast" else given
            leaning = self._wide.gradients[GRADIENT + name] if leans else None
            self._slopes[name, leans] = Slopes(loss_of, point, rounding, leaning)
        return self._slopes[name, leans]


def _terms(cotangents: Leaves, finite: Leaves, outputs: Leaves) -> list[torch.Tensor]:
    return [outputs[name].double().where(finite[name], 0) * each for name, each in cotangents.items()]


def odd_layout(call: Call) -> str:
    """Returns words for the first input or incoming gradient that is not contiguous, or "" if all are."""
    inputs = [(f"input {call.names.get(name, '')}".strip(), each) for name, each in call.inputs.items()]
    for name, tensor in [*inputs, *(("incoming gradient", each) for each in call.incoming.values())]:
        if layout := layout_in_words(tensor):
            return f"a {layout} {name} (strides {tensor.stride()})"
    return ""


def with_own_names(text: str, call: Call) -> str:
    """Returns a text in which each input goes by the kernel's own name for it."""
    for name, own in sorted(call.names.items(), key=lambda each: -len(each[0])):
        text = text.replace(name, own)
    return text


def _said(verdict: Verdict, words: str) -> Verdict:
    return replace(verdict, detail=f"{words}: {verdict.detail}") if verdict.status.is_wrong else verdict


def _observed(call: Call, function: Callable[..., Any], enter: Enter) -> Observed:
    with GuardedMemory(FINITE_BYTE) as memory, call.copy() as instance:
        return replace(observe(instance, call.bound(function), enter), narrowest=memory.narrowest)


def _gaps_in(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the bytes that a strided tensor spans, with its own elements blanked."""
    blanked = exact_copy(tensor).zero_()
    return blanked.as_strided((span_of(blanked),), (1,)).view(torch.uint8)


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0


def _is_half(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 2


def _in_float32(tensor: torch.Tensor) -> torch.Tensor:
    return (
        changed_in_memory(tensor, torch.Tensor.float).requires_grad_(tensor.requires_grad)
        if _is_half(tensor)
        else tensor
    )
