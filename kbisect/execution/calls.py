"""One call of a swapped function, and the oracle's verdict on the replacement for that call alone."""

import inspect
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from kbisect.changes.swaps import Function
from kbisect.changes.wrappers import OWN_PACKAGES, home_of
from kbisect.errors import UncoveredCallError
from kbisect.execution.driver import Driver
from kbisect.execution.instance import ModelInstance, autocast_of, seed_everything
from kbisect.execution.lockstep import Lockstep
from kbisect.execution.observation import Enter, cotangents_for, observe, roots_among, wait_for_device
from kbisect.execution.runner import ModelRunner
from kbisect.execution.trouble import may_fail, release_frames, users_failure
from kbisect.execution.unsharded import Lease, is_a_rank, on_own_shards
from kbisect.instrument import internals
from kbisect.instrument.errors import chain_of
from kbisect.instrument.patches import patch
from kbisect.instrument.ranks import refusing_collectives
from kbisect.model.declaration import Hunt
from kbisect.model.failures import lacks_memory, verdict_of
from kbisect.model.trial import SIDE_EFFECT, Check, Status, Verdict
from kbisect.oracle import limits
from kbisect.oracle.draws import Draw, judge_draws
from kbisect.oracle.finiteness import first_not_finite
from kbisect.oracle.float64 import InFloat64
from kbisect.oracle.guards import CollectiveError
from kbisect.oracle.heads import Judge, Player, TapeHead
from kbisect.oracle.layouts import deep_copy, exact_copy, is_strided, map_aliased
from kbisect.oracle.leaves import (
    GRADIENT,
    Leaves,
    Observed,
    checksum,
    flatten,
    generator_states,
    is_inexact,
    map_tensors,
    named_tensors,
    tensors_among,
)
from kbisect.oracle.nudges import nudged
from kbisect.oracle.parts import buffers_of, modules_of, parameters_of
from kbisect.oracle.poison import poisoned_allocations
from kbisect.oracle.reference import ErrorProfile, Reference
from kbisect.oracle.tape import Recording
from kbisect.oracle.tolerance import Criteria, is_rounding, roundoff

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_MOST_ELEMENTS = 1 << 20  # past this, the arithmetic costs more than the oracle's bookkeeping
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)


@dataclass
class _CallInstance(ModelInstance):
    marks_its_gradients: bool = True
    may_hold_steps: bool = False
    generators: list[torch.Tensor] = field(default_factory=list)
    seed: int = 0  # in the place of the generators' states

    def seed_call(self) -> None:
        if not self.generators:
            return
        if self.seed:
            seed_everything(self.seed)
            return
        random.seed(0)
        np.random.seed(0)
        set_generators(self.generators)


def set_generators(states: list[torch.Tensor]) -> None:
    for put, state in zip((torch.set_rng_state, torch.cuda.set_rng_state), states, strict=False):
        put(state)


@dataclass
class Call:
    original: Callable[..., Any]
    replacement: Callable[..., Any]
    module: torch.nn.Module | None  # the first argument, if that is one
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    generators: list[torch.Tensor] = field(default_factory=generator_states)  # with none, no generator is ever set
    backward: bool = False
    autocast: torch.dtype | None = None
    picks: dict[str, Any] = field(default_factory=dict)  # the hunt's outputs= and loss=, if this is the whole model
    left_out: frozenset[str] = frozenset()  # outputs that only one side gives, such as the logits beside a fused loss
    incoming: Leaves = field(default_factory=dict)  # by output: where its real gradient is not zero, laid out as that
    rank: tuple[int, int] | None = None  # in a distributed job: the rank that made it, and how many there are
    lease: Lease | None = None  # of its modules, where those are copies
    # Of a kernel with no original, for which each check makes one up
    check: Check | None = None
    rounding: float = 0.0  # the unit of a type that the kernel may compute in, if that is coarser than its inputs'
    read_again: frozenset[str] = frozenset()  # inputs that the run goes on to read, so that they must stay as they are

    @classmethod
    def met(
        cls,
        original: Callable[..., Any],
        replacement: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        has_backward: bool,
    ) -> "Call":
        """Returns the call that a running model is making. With `has_backward`, a backward pass may follow."""
        module = args[0] if args and isinstance(args[0], torch.nn.Module) else None
        call = cls(original, replacement, module, args[module is not None :], kwargs)
        call.backward = has_backward and torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors.values())
        if any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES)) and torch.is_autocast_enabled(call.device_type):
            call.autocast = torch.get_autocast_dtype(call.device_type)
        return call

    def alone(self) -> "Call":
        """Returns the call as this rank can make it without the others, or raises `CollectiveError`."""
        if self.rank or not is_a_rank():
            return self
        (module, *args), kwargs = on_own_shards((self.module, *self.args), self.kwargs, lease := Lease())
        rank = torch.distributed.get_rank(), torch.distributed.get_world_size()
        return replace(self, module=module, args=tuple(args), kwargs=kwargs, rank=rank, lease=lease)

    @property
    def tensors(self) -> Leaves:
        instance = self._subject(self.args, self.kwargs)
        return tensors_among(instance.inputs | instance.parameters | instance.buffers)

    @property
    def inputs(self) -> Leaves:
        """The tensors among its arguments, without its module's own."""
        return {name: tensor for name, tensor in self.tensors.items() if name.startswith("input")}

    @property
    def names(self) -> dict[str, str]:
        """The function's own name for each input."""
        known: list[str] = []
        for function in (self.original, self.replacement):
            with suppress(TypeError, ValueError):
                parameters = inspect.signature(self.bound(function)).parameters.values()
                named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
                known[: len(named)] = named
        roots = {f"input[{place}]": name for place, name in enumerate(known)}
        roots |= {f"input.{name}": name for name in self.kwargs}
        return {
            leaf: name + leaf.removeprefix(root)
            for leaf in self.tensors
            for root, name in roots.items()
            if leaf == root or leaf.startswith((f"{root}.", f"{root}["))
        }

    @property
    def device_type(self) -> str:
        return self._subject(self.args, self.kwargs).device_type

    def bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self.module is None else partial(function, self.module)

    def expected(self, criteria: Criteria = Criteria()) -> Recording:  # noqa: B008
        with self.copy() as instance:
            return ModelRunner(instance, self.bound(self.original), criteria).record()

    def reference(self, criteria: Criteria) -> Reference:
        """Returns what the original gives, calibrated if the criteria need that."""
        recording = self.expected()
        if criteria.is_calibrated:
            self.calibrate(recording)
        return recording.result

    def calibrate(self, recording: Recording) -> None:
        if self.check:
            moved = self.with_tensors(partial(nudged, unit=self.rounding))
            with may_fail():
                recording.result.calibrate_by_nudge(moved._follow(self.original, recording, Criteria()))
            return
        for whole in (False, True):
            with may_fail():
                try:
                    self._calibrate_once(recording, whole)
                    for flip in (1, -1):
                        if recording.tape.has_ties:
                            self._calibrate_once(recording, whole, flip)
                except Exception as error:
                    if not lacks_memory(chain_of(error)):
                        raise
                    release_frames(error)  # the run with all weights widened at once would take more still
                return

    def _calibrate_once(self, recording: Recording, whole: bool = False, flip: int = 0, nudges: bool = False) -> None:
        with self.copy() as instance:
            ModelRunner(instance, self.bound(self.original), Criteria()).calibrate(recording, whole, flip, nudges)

    def judge(
        self,
        criteria: Criteria,
        enter: Enter = lambda _: None,
        must_be_finite: bool = False,
        earlier: Any = None,
        usual: ErrorProfile | None = None,
    ) -> Verdict:
        """Returns the verdict on the replacement. `earlier`, an output that it has already given, is judged too.

        `usual` holds the original's error on an earlier call at this site, and is kept up to date. A call that is
        plainly right by that needs no run in float64.
        """
        criteria = replace(criteria, allows_autocast=True)
        enter("reference")
        try:
            recording = self.expected(criteria)
        except (CollectiveError, UncoveredCallError) as error:
            return not_judged(str(error))
        except Exception as error:
            return not_judged(f"the original fails on a copy of its arguments: {verdict_of(chain_of(error)).detail}")
        if must_be_finite and recording.result.observed.finite_share < 1:
            return not_judged("the original's result is not finite")
        needs_calibration = criteria.is_calibrated
        if needs_calibration and recording.tape.events:  # only calibration says which choices are near-ties
            self.calibrate(recording)
            needs_calibration = False
        enter("run")
        try:
            observed = self._follow(self.replacement, recording, criteria)
        except CollectiveError as error:
            return not_judged(str(error))
        except Exception as error:
            return verdict_of(chain_of(error))
        enter("reference")
        wanted, given = _filled(recording.result.observed), _filled(observed)
        if self.backward and (unshared := frozenset(wanted ^ given)) - self.left_out and wanted & given:
            del recording, observed
            return replace(self, left_out=self.left_out | unshared).judge(criteria, enter, must_be_finite, usual=usual)
        if earlier is not None and not recording.tape.events and "output" in observed.results:
            observed.results["output"] = earlier
        rough = recording.result.judge(observed, replace(criteria, explains=False, at_its_least=needs_calibration))
        is_plainly_right = rough.status == Status.PASS and (rough.margin or 0) <= limits.PLAIN_MARGIN
        if rough.margin == 0 or (is_plainly_right and not observed.draws):
            return Verdict(Status.PASS, margin=rough.margin)
        if recording.result.observed.draws:
            if not self.generators:
                return not_judged("it draws random numbers")
            if drawn := self.judge_draws(enter):
                return drawn
            observed.draws = recording.result.observed.draws
        elif (
            needs_calibration and usual and (plain := _by_an_earlier_call(recording.result, usual, observed, criteria))
        ):
            return plain
        if needs_calibration:
            self.calibrate(recording)
        verdict = _essentials_first(recording.result, observed, criteria)
        if verdict.status.is_wrong and criteria.is_calibrated and not (self.check or recording.result.is_calibrated):
            verdict = self._without_float64(recording, observed, criteria, verdict)
        if usual:
            vars(usual).update(vars(recording.result.calibration))
        del observed
        if verdict.status.failed:
            repeated = self._follow(self.original, recording, criteria)
            if recording.result.judge(repeated, criteria).status.failed:
                return not_judged("the original gives another result each time")
        is_in_doubt = recording.result.calibration.failed or first_not_finite(recording.result.observed.leaves, False)
        if verdict.status.is_wrong and is_in_doubt and not self.check and self._agrees_with_float64(criteria, enter):
            return Verdict(Status.PASS, "it differs from the original, and float64 shows that the original is wrong")
        return verdict

    def _without_float64(self, recording: Recording, observed: Observed, criteria: Criteria, rough: Verdict) -> Verdict:
        """Judges again a call that is wrong by the limits of its type alone, since float64 did not run or did not fit.

        A trained model's massive activations magnify rounding past those limits.
        """
        with may_fail():
            self._calibrate_once(recording, nudges=True)
        if recording.result.is_calibrated:
            return _essentials_first(recording.result, observed, criteria)
        is_gross = (rough.margin or math.inf) > limits.UNMEASURED_MARGIN
        return rough if is_gross else not_judged("it differs, and the original's own rounding could not be measured")

    def _agrees_with_float64(self, criteria: Criteria, enter: Enter) -> bool:
        """Tells whether the replacement gives what the original does in float64, and the original itself does not."""
        with may_fail():
            types = {name: leaf.dtype for name, leaf in self.outputs(self.original).items()}
            rounding = roundoff(self.autocast or torch.float32)
            wide = replace(self, original=InFloat64(self.original, types), check=Check.FLOAT64, rounding=rounding)
            verdicts = (
                replace(wide, replacement=each).judge(criteria, enter) for each in (self.original, self.replacement)
            )
            return next(verdicts).status.is_wrong and next(verdicts).status == Status.PASS
        return False

    def with_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Call":
        """Returns the call with each tensor among its arguments changed."""
        args, kwargs = map_tensors(change, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def outputs(self, function: Callable[..., Any]) -> Leaves:
        """Returns the tensors that a function gives for a copy of the arguments, with no backward pass."""
        with self.copy() as instance, torch.no_grad(), autocast_of(instance.hunt, instance.device_type):
            instance.seed_call()
            return named_tensors(self.bound(function)(*instance.args, **instance.kwargs), "output")

    def backward_function(self) -> Function | None:
        """Returns the hand-written backward pass behind the replacement's outputs, if there is exactly one."""
        found = set()
        with may_fail(), self.copy() as instance, torch.enable_grad(), autocast_of(instance.hunt, instance.device_type):
            output = self.bound(self.replacement)(*instance.args, **instance.kwargs)
            nodes, seen = [each.grad_fn for each in named_tensors(output, "").values()], set[Any]()
            while nodes:
                if (node := nodes.pop()) is not None and node not in seen:
                    seen.add(node)
                    nodes += [each for each, _ in node.next_functions]
                    found.add(internals.written_backward(node))
        own = [each for each in found if each and home_of(each)[0] not in ("torch", *OWN_PACKAGES)]
        return own[0] if len(own) == 1 else None

    @property
    def draws(self) -> bool:
        """Whether the original draws random numbers."""
        with may_fail(), replace(self, backward=False).copy() as instance:
            return bool(observe(instance, self.bound(self.original)).draws)
        return False

    def judge_draws(self, enter: Enter) -> Verdict | None:
        """Judges the replacement by its statistics, or returns None if it draws the same numbers as the original."""

        def draw(function: Callable[..., Any], seed: int) -> Draw:
            roots: Leaves = {}
            enter("run" if function is self.replacement else "reference")
            with self.copy() as instance:
                instance.seed = seed + 1
                inputs = instance.inputs.items()
                given = {GRADIENT + name: leaf.detach().clone() for name, leaf in inputs if is_inexact(leaf)}
                observed = observe(instance, partial(_noting_roots, roots, self.bound(function)))
            cotangents = cotangents_for(roots_among(roots, instance), 0, self.incoming)
            return Draw(observed.outputs, cotangents, observed.gradients, given, observed.narrowest, observed.draws)

        try:
            return judge_draws(partial(draw, self.original), partial(draw, self.replacement))
        except Exception as error:
            return users_failure(error)

    def _follow(self, function: Callable[..., Any], recording: Recording, criteria: Criteria) -> Observed:
        player = Player(recording.tape, criteria)
        with self.copy() as instance:
            return player.marked(observe(instance, self.bound(function), lockstep=Lockstep(player)))

    @contextmanager
    def copy(self) -> Iterator[_CallInstance]:
        """Yields a copy of the arguments, and afterwards puts the module and the random generators back."""
        arguments = (*self.args, *self.kwargs.values())
        # Tensors are copied before the deep copy, in which a Parameter would copy itself.
        loose = [each for each in arguments if isinstance(each, torch.Tensor)]
        known: dict[int, Any] = dict(zip(map(id, loose), map_aliased(copied_argument, loose), strict=True))
        modules = [each for each in (self.module, *arguments) if isinstance(each, torch.nn.Module)]
        known |= {id(part): part for module in modules for part in modules_of(module)}
        instance = self._subject(*deep_copy((self.args, self.kwargs), copied_argument, known))
        with ExitStack() as stack:
            stack.enter_context(refusing_collectives(CollectiveError()))
            if self.generators:
                stack.callback(random.setstate, random.getstate())
                stack.callback(np.random.set_state, np.random.get_state())
                stack.callback(set_generators, generator_states())
            for module in modules:
                stack.enter_context(left_as_it_was(module))
            stack.enter_context(torch.autocast(instance.device_type, enabled=False))
            yield instance

    def _subject(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _CallInstance:
        rules = Hunt(lambda: self.module, lambda: args, backward=self.backward, autocast=self.autocast, **self.picks)
        instance = _CallInstance(rules, (), self.module, args, kwargs, generators=self.generators)
        instance.left_out, instance.incoming, instance.is_poisoned = self.left_out, self.incoming, not self.check
        return instance


def _noting_roots(roots: Leaves, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function, and adds to `roots` the outputs that a backward pass starts from."""
    output = function(*args, **kwargs)
    roots |= {name: leaf for name, leaf in flatten(output, "output").items() if getattr(leaf, "requires_grad", False)}
    return output


def copied_argument(tensor: torch.Tensor) -> torch.Tensor:
    return exact_copy(tensor).requires_grad_(tensor.requires_grad)


@contextmanager
def left_as_it_was(module: torch.nn.Module) -> Iterator[None]:
    tables: list[dict[str, Any]] = [
        table for part in modules_of(module) for table in (vars(part), part._parameters, part._buffers)
    ]
    contents = [dict(table) for table in tables]
    buffers = [(buffer, buffer.data) for buffer in buffers_of(module)]
    weights = [(weight, weight.data, weight.grad) for weight in parameters_of(module)]
    for buffer, data in buffers:
        buffer.data = exact_copy(data)
    for weight, _, _ in weights:
        weight.grad = None
    try:
        yield
    finally:
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
        for buffer, data in buffers:
            buffer.data = data
        for weight, data, gradient in weights:
            weight.grad, weight.data = None, data
            weight.grad = gradient


def _is_filled(leaf: Any) -> bool:
    """Tells whether a leaf was computed. An empty tensor stands in otherwise, as for logits beside a fused loss."""
    return isinstance(leaf, torch.Tensor) and leaf.numel() > 0


def _filled(observed: Observed) -> set[str]:
    return {name for name, leaf in observed.outputs.items() if _is_filled(leaf)}


def not_judged(reason: str) -> Verdict:
    return Verdict(Status.INVALID, reason, "invalid: no reference")


def _essentials_first(reference: Reference, observed: Observed, criteria: Criteria) -> Verdict:
    """Judges the values first. Any other difference is a side effect: only the model can say if that matters."""
    expected, results = reference.observed.results, dict(observed.results)
    has_output = not _filled(observed).isdisjoint(reference.observed.outputs)
    for name, leaf in expected.items():
        if name.startswith("input") or (has_output and not _is_filled(results.get(name))):
            results[name] = leaf
        elif is_inexact(leaf) and is_inexact(results.get(name)):
            results[name] = results[name].to(leaf.dtype)
    results = {name: leaf for name, leaf in results.items() if name in expected or not has_output}
    essentials = reference.judge(replace(observed, results=results, overwritten=[], subclassed=[]), criteria)
    if essentials.status != Status.PASS or (whole := reference.judge(observed, criteria)).status == Status.PASS:
        return essentials
    return replace(whole, signature=SIDE_EFFECT, margin=essentials.margin)


def _by_an_earlier_call(
    reference: Reference, usual: ErrorProfile, observed: Observed, criteria: Criteria
) -> Verdict | None:
    """Returns the verdict under an earlier call's calibration, if that found mere rounding and it plainly passes."""
    alike = Reference(reference.observed)
    alike.calibration = usual
    noises = [usual.noise.get(name) for name, leaf in reference.observed.leaves.items() if is_inexact(leaf)]
    if not all(each and not each.is_all_rounding and is_rounding(each, alike.narrowest, False) for each in noises):
        return None
    verdict = _essentials_first(alike, observed, replace(criteria, explains=False))
    is_right = verdict.status == Status.PASS or verdict.signature == SIDE_EFFECT
    return verdict if is_right and (verdict.margin or 0) <= limits.PLAIN_MARGIN else None


class Screened(NamedTuple):
    margin: float | None = None  # None unless it is plainly right
    output: torch.Tensor | None = None  # the replacement's, if nothing but its values are in doubt


def screen(call: Call, criteria: Criteria, before_the_replacement: Callable[[], object]) -> Screened:
    """Compares a small, plain call cheaply, without calibration. It raises what the replacement raises."""
    tensors = [each for each in (*call.args, *call.kwargs.values()) if not isinstance(each, _CONSTANTS)]
    if call.backward or call.picks or call.rank or not all(map(_is_screenable, tensors)):
        return Screened()
    if len({each.untyped_storage().data_ptr() for each in tensors}) < len(tensors):
        return Screened()
    weights = list(parameters_of(call.module)) if call.module is not None else []
    sums = list(map(checksum, weights))
    try:
        expected, state = _run_plainly(call, call.original)
    except Exception:
        return Screened()
    if not _is_screenable(expected) or _has_drawn(call):
        return Screened()
    before_the_replacement()
    with poisoned_allocations(sum(each.nbytes for each in tensors)):
        actual, own_state = _run_plainly(call, call.replacement)
    is_alike = len(state) == len(own_state) and all(map(_is_equal, state, own_state))
    if _has_drawn(call) or not (is_alike and _is_screenable(actual) and sums == list(map(checksum, weights))):
        return Screened()
    least = replace(criteria, at_its_least=True, explains=False)
    difference = Reference(Observed({})).difference("output", actual, expected, least, missed_a_tie=False)
    return Screened(difference.margin) if difference.margin <= limits.PLAIN_MARGIN else Screened(output=actual)


def _run_plainly(call: Call, function: Callable[..., Any]) -> tuple[Any, list[torch.Tensor]]:
    """Runs a function on copies, and returns its output, and the inputs and buffers as it left them."""
    args, kwargs = list(map(_copied, call.args)), {name: _copied(each) for name, each in call.kwargs.items()}
    with torch.no_grad(), nullcontext() if call.module is None else left_as_it_was(call.module):
        output = call.bound(function)(*args, **kwargs)
        wait_for_device()
        buffers = [] if call.module is None else [each.data for each in buffers_of(call.module)]
    return output, [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)] + buffers


def outside_checkpoints() -> ExitStack:
    """Hides what runs within from a checkpoint round the caller, which would expect it all to be repeated.

    A checkpoint counts what autograd saves, and a selective one counts the ops too.
    """
    undo = ExitStack()
    undo.enter_context(internals.without_dispatch_modes())
    while pair := internals.saving_hooks(True):
        (hooks := torch.autograd.graph.saved_tensors_hooks(*pair)).__exit__()
        undo.callback(hooks.__enter__)
    return undo


def _copied(argument: Any) -> Any:
    return copied_argument(argument) if isinstance(argument, torch.Tensor) else argument


def _is_screenable(value: Any) -> bool:
    return is_strided(value) and not value.is_quantized and 0 < value.numel() <= _MOST_ELEMENTS


def _is_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)


def _has_drawn(call: Call) -> bool:
    """Tells whether the random generators have moved since the call was met, and if so puts them back."""
    if has_drawn := not all(map(torch.equal, call.generators, generator_states())):
        set_generators(call.generators)
    return has_drawn


@dataclass
class RandomSwaps:
    """Stands at each swap, and judges by its statistics one that does not draw as its original does."""

    driver: Driver
    has_backward: bool
    found: set[str] = field(default_factory=set)  # the changes that draw in their own way
    _calls: Counter[object] = field(default_factory=Counter)
    _draws_otherwise: dict[object, bool] = field(default_factory=dict)
    _is_judging: bool = False

    def around(self, change_id: str, original: Function, replacement: Function) -> Function:
        def site(*args: Any, **kwargs: Any) -> Any:
            lockstep = self.driver.lockstep
            if self._is_judging or lockstep is None:
                return (original if self._is_judging else replacement)(*args, **kwargs)
            module = args[0] if args and isinstance(args[0], torch.nn.Module) else None
            switches = [each for each in (*args, *kwargs.values()) if isinstance(each, bool | float)]
            likeness = (change_id, module, module is not None and module.training, *switches)
            self._calls[likeness] += 1
            # The test takes eighty runs, so it is repeated ever more seldom.
            if self._draws_otherwise.get(likeness, True) and self._calls[likeness].bit_count() == 1:
                with patch(self, "_is_judging", True), lockstep.paused(), lockstep.aside(), outside_checkpoints():
                    call = Call.met(original, replacement, args, kwargs, self.has_backward)
                    self._draws_otherwise[likeness] = self._judge(change_id, call, lockstep.head)
            # With the original's result, the rest of the run can still be held against the reference.
            return (original if self._draws_otherwise[likeness] else replacement)(*args, **kwargs)

        return site

    def _judge(self, change_id: str, call: Call, head: TapeHead) -> bool:
        """Judges a call by its statistics. Returns False if it draws as the original does, and needs no such test."""
        try:
            call = call.alone()
        except CollectiveError:
            return False
        verdict = call.judge_draws(self._enter) if call.draws else None
        if verdict is None:
            return False
        self.found.add(change_id)
        if verdict.status != Status.PASS and isinstance(head, Judge):
            head.part(replace(verdict, detail=f"at {change_id}: {verdict.detail}"))
        return True

    def _enter(self, phase: str) -> None:
        self.driver.reporter.phase("run" if phase == "run" else "compare")
        self.driver.reporter.restart_clock()  # the limit is for one run of a swap, and not for all that its test takes
