"""Catching the call that fails, keeping it in the scratch folder, and running variations of it without the model."""

import copyreg
import inspect
import marshal
import math
import os
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
import torch
from torch.overrides import TorchFunctionMode

from kbisect.analyses.kernels.child import KernelJudge
from kbisect.analyses.shadow.child import Shadow, with_outcome
from kbisect.analyses.shrink.prompt import Prompt
from kbisect.changes.module_registry import has_weights
from kbisect.execution.calls import Call, copied_argument
from kbisect.execution.checks import KernelChecks, judge_call, odd_layout
from kbisect.execution.ops import TorchOp
from kbisect.execution.unsharded import is_a_rank, stand_as_rank
from kbisect.execution.workload import SwapWorkload
from kbisect.instrument import internals
from kbisect.model import quirks
from kbisect.model.places import is_user_file, real_path
from kbisect.model.trial import SIDE_EFFECT, Check, Report, SavedCall, SiteRow, Status, TensorRow, Verdict
from kbisect.oracle import limits
from kbisect.oracle.heads import StopRun
from kbisect.oracle.layouts import deep_copy, laid_like, layout_in_words
from kbisect.oracle.leaves import ABOUT_THE_SHAPE, is_inexact, map_tensors, pytree
from kbisect.oracle.parts import buffers_of, modules_of, parameters_of
from kbisect.oracle.tolerance import Criteria
from kbisect.process.jobs import Worker
from kbisect.process.messages import Progress
from kbisect.repro.call import call_scripts, op_script, script_within, slope_script
from kbisect.repro.plain import plain_scripts
from kbisect.repro.script import Script
from kbisect.repro.source import InexpressibleError
from kbisect.search.shrink import MADE_UP, Variation

Place = tuple[str, int]  # a tensor's name, and one of its dimensions
_MOST_PLACES_TO_PROBE = 24


@dataclass
class Axis:
    """Dimensions that must keep one size."""

    name: str
    size: int
    places: list[Place]
    is_named: bool = True  # an equal number among the arguments or the module's attributes stands for it


def axes_of(call: Call) -> list[Axis]:
    """Returns the axes of a call's tensors. Equal sizes share one, but for those that the original lets differ."""
    tensors, alike = call.tensors, defaultdict(list)
    for name, tensor in tensors.items():
        for dim, size in enumerate(tensor.shape):
            if size > 1:
                alike[size].append((name, dim))

    def axis(size: int, places: list[Place], is_named: bool) -> Axis:
        name, dim = places[0]
        words = "the last dimension" if dim == tensors[name].dim() - 1 else f"dimension {dim}"
        if name != next(iter(tensors)):
            words += f" of {call.names.get(name, name)}"
        return Axis(words, size, places, is_named)

    if getattr(call.replacement, "is_opaque", False):
        # Only torch's own ops refuse sizes that they cannot take. Such a kernel is cut along its batch alone.
        whole = {name for name, each in tensors.items() if not is_inexact(each)}
        return [
            axis(size, places, True)
            for size, places in alike.items()
            if all(dim < tensors[name].dim() - 1 or name in whole for name, dim in places)
            and whole <= {name for name, _ in places}
        ]
    axes = []
    for size, places in alike.items():
        # From 2 to 1 anything broadcasts.
        may_split = size > 2 and 1 < len(places) <= _MOST_PLACES_TO_PROBE
        # Queries and keys may differ in length as far as the original goes, although this model's never do.
        groups = defaultdict(list)
        for name, dim in places:
            is_batched = name.startswith("input") and tensors[name].dim() > 2
            groups[tensors[name].dim() if is_batched else name, dim].append((name, dim))
        free = [group for group in groups.values() if may_split and _runs_with_one_less(call, group)]
        tied = [place for group in groups.values() if group not in free for place in group]
        # A number that only happens to be equal, such as a stride of 2 beside a batch of 2, must stay.
        is_named = any(not name.startswith("input") for name, _ in tied) or not _runs_with_one_less(call, tied)
        axes += [axis(size, group, False) for group in free] + ([axis(size, tied, is_named)] if tied else [])
    return axes


def read_by_one_side(call: Call, may_run: bool) -> str:
    """Returns a mask, an index or a length that only the original reads, or only the replacement; or else "".

    The other side then has the same fact in another form, as a window's width says what a mask does. A variation would
    make the two disagree, and a right kernel would fail on it. Without `may_run`, only the signatures are looked at.
    """
    declared = [_parameters_of(call.bound(each)) for each in (call.original, call.replacement)]
    for name, value in call.kwargs.items():
        if type(value) is int and all(declared) and (name in declared[0]) != (name in declared[1]):
            return name
    structural = {name for name, each in call.tensors.items() if name.startswith("input") and _is_structural(each)}
    if not (may_run and structural):
        return ""
    unshared = _read_by(call, call.original) ^ _read_by(call, call.replacement)
    return next((call.names.get(name, name) for name in sorted(unshared & structural)), "")


def _parameters_of(function: Callable[..., Any]) -> set[str]:
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        return {each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    return set()


def _is_structural(tensor: torch.Tensor) -> bool:
    return not is_inexact(tensor) or (tensor.is_floating_point() and bool((tensor.float() <= -limits.MASK_SIZE).any()))


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in ABOUT_THE_SHAPE:
            self.ids.update(map(id, pytree.tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


def _read_by(call: Call, function: Callable[..., Any]) -> set[str]:
    """Returns the names of the inputs whose values a function uses."""
    with replace(call, backward=False).copy() as instance:
        autocast = torch.autocast(instance.device_type, call.autocast, enabled=bool(call.autocast))
        with torch.no_grad(), autocast, _Reads() as reads, suppress(Exception):
            call.bound(function)(*instance.args, **instance.kwargs)
    return {name for name, each in instance.inputs.items() if id(each) in reads.ids}


def _runs_with_one_less(call: Call, places: list[Place]) -> bool:
    """Returns whether the original runs with these dimensions one smaller, on the meta device, where that is safe."""
    known: dict[int, Any] = {}
    for name, tensor in call.tensors.items():
        shape = [size - ((name, dim) in places) for dim, size in enumerate(tensor.shape)]
        known[id(tensor)] = torch.empty(shape, dtype=tensor.dtype, device="meta")
    try:
        module, args, kwargs = deep_copy((call.module, call.args, call.kwargs), lambda x: x.detach().to("meta"), known)
        with torch.no_grad():
            replace(call, module=module).bound(call.original)(*args, **kwargs)
    except Exception:
        return False
    return True


def vary(call: Call, axes: list[Axis], variation: Variation) -> None:
    """Applies a variation to a call and its module, in place."""
    sizes = variation.sizes or [axis.size for axis in axes]
    starts = variation.starts or [0] * len(axes)
    windows = {
        place: (start, size)
        for axis, start, size in zip(axes, starts, sizes, strict=True)
        if (start, size) != (0, axis.size)
        for place in axis.places
    }
    names = {id(tensor): name for name, tensor in reversed(call.tensors.items())}
    simpler = set(variation.simpler)

    def varied(tensor: torch.Tensor) -> torch.Tensor:
        name = names.get(id(tensor), "")
        values = given = tensor.detach()
        for dim, length in enumerate(tensor.shape):
            if window := windows.get((name, dim)):  # past its end, the tensor repeats itself
                values = values.index_select(dim, (window[0] + torch.arange(window[1], device=tensor.device)) % length)
        is_input = name.startswith("input")
        group = "values" if is_input else "parameters" if isinstance(tensor, torch.nn.Parameter) else ""
        if tensor.is_floating_point() and group in simpler:
            values = _whole_numbers(values, name)
        elif is_input and "indices" in simpler and tensor.dtype in (torch.int32, torch.int64):
            values = torch.zeros_like(values)
        if is_input and "layout" in simpler:
            return values.contiguous()
        return values if values is given else laid_like(values, given)

    def renamed(value: Any) -> Any:
        if type(value) in (tuple, list, torch.Size):
            return type(value)([renamed(item) for item in value])
        return new_sizes.get(value, value) if type(value) is int else value

    new_sizes = {axis.size: size for axis, size in zip(axes, sizes, strict=True) if axis.is_named}
    args, kwargs = map_tensors(lambda x: varied(x).detach().requires_grad_(x.requires_grad), (call.args, call.kwargs))
    call.args, call.kwargs = renamed(args), {key: renamed(value) for key, value in kwargs.items()}
    if "incoming" in simpler:
        call.incoming = {name: each.contiguous() for name, each in call.incoming.items()}
    if call.module is not None:
        for tensor in (*parameters_of(call.module), *buffers_of(call.module)):
            tensor.grad, tensor.data = None, varied(tensor)
        for part in modules_of(call.module):
            vars(part).update({key: renamed(value) for key, value in vars(part).items()})


def _whole_numbers(like: torch.Tensor, name: str) -> torch.Tensor:
    """Returns whole numbers from -5 to 6, without 0 and with no two neighbours alike, so that no row is degenerate."""
    steps = (torch.arange(math.prod(like.shape), device=like.device) * 7 + zlib.crc32(name.encode()) % 11) % 11 - 5
    return steps.masked_fill(steps == 0, 6).to(like.dtype).view(like.shape)


@dataclass
class Captured:
    change: str
    call: Call
    axes: list[Axis]

    @classmethod
    def load(cls, path: Path) -> "Captured":
        # Written by this very run of kbisect, in its private folder.
        return torch.load(path, weights_only=False)  # type: ignore[no-any-return]


class CallCatcher(Shadow):
    """A shadow that saves the first call that fails as wanted."""

    # The model goes on with the replacement's results, since a site may fail only on what another has made.
    follows_replacement, screens, slack = True, False, 1.0

    def __init__(self, worker: Worker, wanted: Status, has_backward: bool) -> None:
        super().__init__(worker, has_backward)
        self.path, self.wanted = worker.scratch / worker.job.leaves, wanted
        self.is_in_script = not worker.workload_as(SwapWorkload).hunt_file

    def _judge(self, call: Call, row: SiteRow) -> Verdict:
        self.reporter.phase("reference")  # saving the call takes time, which is not the kernel's
        self.report(row)
        if may_die := not self.wanted.is_wrong:
            row["kept"] = self._keep(call, row["change"])
        verdict = super()._judge(call, row)
        self.report(row | {"kept": None})  # it is no longer running
        spoils_gradient = verdict.status == Status.WRONG_RESULT and self.wanted == Status.WRONG_GRADIENT
        is_wanted = verdict.status == self.wanted or spoils_gradient
        if not is_wanted or (verdict.signature == SIDE_EFFECT and self._first_bad):
            return Verdict(Status.PASS)
        if not may_die:
            row["kept"] = self._keep(call, row["change"])
        self.report(with_outcome(row, verdict), key="captured")
        self._first_bad = replace(verdict, detail=f"at {row['change']}: {verdict.detail}")
        if verdict.signature == SIDE_EFFECT:
            return Verdict(Status.PASS)  # it will do, unless a call with wrong values follows
        raise StopRun

    def _keep(self, call: Call, change_id: str) -> SavedCall | None:
        with self.lifted():
            return keep(call, change_id, self.path, self.is_in_script, may_run=self.wanted.is_wrong)


class KernelCatcher(KernelJudge):
    """A judge of one kernel with no original, which saves the first call that fails a check."""

    def __init__(self, worker: Worker, step: Callable[[], int], only: list[str]) -> None:
        super().__init__(worker, step, only)
        self._path = worker.scratch / worker.job.leaves

    def found(self, row: SiteRow, verdict: Verdict, checks: KernelChecks) -> None:
        call = replace(checks.judged, incoming=checks.call.incoming)
        row["kept"] = keep(call, row["change"], self._path, is_in_script=True, may_run=True)
        self.reporter.send(Progress("captured", Verdict(Status.PASS, sites=[with_outcome(row, verdict)])))
        raise StopRun


def keep(call: Call, change_id: str, path: Path, is_in_script: bool, may_run: bool) -> SavedCall | None:
    """Saves a call, and returns what there is to shrink in it. Returns None if it cannot be saved."""
    if call.picks or sum(tensor.nbytes for tensor in call.tensors.values()) > limits.CAPTURE_BYTES:
        return None
    try:
        unshared = read_by_one_side(call, may_run) if call.check is None else ""
        axes = [] if unshared else axes_of(call)
        # A script's own modules go by value: importing them would make their swaps again.
        for module in list(sys.modules.values()) if is_in_script else ():
            file = getattr(module, "__dict__", {}).get("__file__") or "<none>"
            if is_user_file(file) and module.__name__ in sys.modules:
                cloudpickle.register_pickle_by_value(module)
        _teach_pickle()
        draft = path.with_suffix(f".{os.getpid()}")  # each rank has its own
        captured = Captured(change_id, call.with_tensors(copied_argument), axes)
        torch.save(captured, draft, pickle_module=cloudpickle, pickle_protocol=5)
        draft.replace(path)
    except Exception as error:
        print(f"kbisect: this call cannot be saved: {error!r}")
        return None
    inputs = list(call.inputs.values())
    # What a kernel with no original does on values that were made up says nothing, unless it is an op of torch's.
    takes_others = not unshared and call.check in (None, Check.FLOAT64)
    return {
        "axes": [(axis.name, axis.size) for axis in axes],
        "layout": next(filter(None, map(layout_in_words, inputs)), ""),
        "incoming": odd_layout(replace(call, args=(), kwargs={})),
        "unshared": unshared,
        "has_indices": takes_others and any(tensor.dtype in (torch.int32, torch.int64) for tensor in inputs),
        "has_values": takes_others and any(tensor.is_floating_point() for tensor in inputs),
        "has_parameters": call.check is None and call.module is not None and has_weights(call.module),
        "elements": sum(math.prod(tensor.shape) for tensor in inputs),
    }


def _teach_pickle() -> None:
    """Has code pickled with its file's name, which pdb and Triton read it by, and a Triton kernel as its function."""
    cloudpickle.Pickler.dispatch_table[CodeType] = lambda code: (
        marshal.loads,
        (marshal.dumps(code.replace(co_filename=real_path(code.co_filename))),),
    )
    for home, name in quirks.TRITON_KERNELS:
        if home in sys.modules:  # the kernel itself holds locks and compiled code
            copyreg.pickle(getattr(sys.modules[home], name), lambda kernel: (sys.modules["triton"].jit, (kernel.fn,)))


def step(worker: Worker, variation: Variation) -> Verdict:
    call = _varied(worker, variation).call
    names = call.names
    inputs = call.inputs
    described = {
        name: TensorRow(
            name=names.get(name, name),
            shape=list(x.shape),
            dtype=str(x.dtype).removeprefix("torch."),
            layout=layout_in_words(x),
        )
        for name, x in inputs.items()
    }
    report = Report(inputs=described, elements=sum(math.prod(x.shape) for x in inputs.values()))
    worker.reporter.send(Progress("call", Verdict(Status.PASS, report=report)))
    # A right kernel need not agree on values that were made up and lie outside the function's domain.
    is_made_up = any(name in MADE_UP for name in variation.simpler)
    return judge_call(call, _criteria(worker, call), worker.reporter.phase, must_be_finite=is_made_up)


def _criteria(worker: Worker, call: Call) -> Criteria:
    criteria = worker.workload_as(SwapWorkload).criteria
    return replace(criteria, slack=limits.SITE_SLACK) if call.check else criteria


def prompt(worker: Worker, variation: Variation, has_to_step: bool, is_fatal: bool) -> None:
    captured = _varied(worker, variation)
    Prompt(captured.change, captured.call, _criteria(worker, captured.call), is_fatal).run(has_to_step)


def scripts(worker: Worker, variation: Variation, signature: str) -> list[Script]:
    """Returns the scripts that might show the captured call's failure, the leanest first."""
    loaded, smallest, stem = worker.workload_as(SwapWorkload), _varied(worker, variation), worker.scratch / "tensors"
    if smallest.call.check:
        return _check_scripts(worker, smallest.call, signature, f"{stem}-0.pt")
    found = list(plain_scripts(smallest.call, loaded.criteria, signature, is_script=not loaded.hunt_file))
    if loaded.hunt_file:
        return found + call_scripts(smallest.call, smallest.change, loaded.criteria, signature, loaded.hunt_file, stem)
    site, options = smallest.change.partition("@")[2], worker.order.spec.options
    for call in (smallest.call, _varied(worker, Variation((), ())).call):
        with suppress(InexpressibleError):
            if argv := loaded.launched_script if call.rank else loaded.script:
                tensors = f"{stem}-{len(found)}.pt"
                found.append(script_within(argv, call, site, loaded.criteria, signature, options, tensors))
    return found


def _check_scripts(worker: Worker, call: Call, signature: str, tensors: str) -> list[Script]:
    """Returns a script for a kernel with no original, if its check says what it should have given."""
    assert call.check is not None
    (checks := KernelChecks(call, _criteria(worker, call))).run(call.check)
    loaded, options = worker.workload_as(SwapWorkload), worker.order.spec.options
    argv = loaded.launched_script if call.rank else loaded.script
    with suppress(InexpressibleError):
        if isinstance(call.replacement, TorchOp):
            return [op_script(checks.judged, checks.criteria, signature, tensors)]
        if argv and call.module is None and checks.proof:
            return [slope_script(argv, checks.judged, checks.proof, options, tensors)]
        if argv and call.module is None and checks.judged.original is not checks.kernel:
            return [script_within(argv, checks.judged, "", checks.criteria, signature, options, tensors)]
    return []


def _varied(worker: Worker, variation: Variation) -> Captured:
    worker.reporter.phase("reference")
    worker.reporter.send(Progress("loading", Verdict(Status.PASS)))  # which stops the clock
    worker.workload_as(SwapWorkload).apply_settings(worker.job.on)
    captured = Captured.load(worker.scratch / worker.job.needs)
    if captured.call.rank and not is_a_rank():
        stand_as_rank(*captured.call.rank)
    if captured.call.check:
        internals.run_eagerly()  # as it was when it was checked
    vary(captured.call, captured.axes, variation)
    return captured
