"""A census: one eager run of a script, in which each kernel that runs is counted at its site, and may be judged.

It watches through Python's profiling hook, which sees compiled extensions' functions too. That hook slows Python
several times, so it is off within imports and Triton's launches, where a first call spends most of its time.
"""

import functools
import inspect
import mmap
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Protocol, cast

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kbisect.changes.module_registry import MODULE_CALL, is_in_a_module
from kbisect.changes.swap_watch import SwapWatch
from kbisect.changes.swaps import Swap, Switchboard, watched
from kbisect.changes.wrappers import OWN_PACKAGES, bare, home_of, inside
from kbisect.execution.kernels import AutogradFunction, CustomOp, Kernel
from kbisect.execution.ops import ATTENTION, TorchOp, checked_ops
from kbisect.execution.optimizers import Delegation
from kbisect.execution.references import TableReference, reference_table
from kbisect.instrument import internals
from kbisect.instrument.patches import Scope, after_import, around_imports, patch, wrap
from kbisect.model import quirks
from kbisect.model.trial import KernelUse, Status, Steps, Verdict
from kbisect.workloads.script.alternatives import OPTIMIZER, GivenReferences, picked
from kbisect.workloads.script.steps import is_loading_data

Leave = Callable[[Any], None]  # is given a call's output
_STOCK_PACKAGES = ("torch", *OWN_PACKAGES)
_STOCK_NAMESPACES = ("aten", "prims", "profiler", "c10d", "_c10d_functional")
# torch's modules that only carry a call on to an op.
_CARRIERS = ("torch._ops", "torch._library.", "torch._compile", "torch._dynamo.eval_frame")
_WAYS_OUT_OF_TORCH = ("data_ptr", "numpy", "__array__", "__dlpack__")
# Taken now, since `--reference` patches them.
_APPLY = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]
_OP_CALLS = (internals.OpOverload.__call__.__code__, internals.OpOverloadPacket.__call__.__code__)
_SWAP, _FUNCTION = "a swap", "an autograd function"


class CallJudge(Protocol):
    """What a census hands the kernels' calls to. Each `meet` returns what to call once that call has returned."""

    aside: Scope  # is set by the census, and held round all that runs a kernel

    def meet(self, site: Callable[[], str], name: str, kernel: Kernel, args: Any, kwargs: Any) -> Leave | None: ...

    def meet_step(self, kernel: str, optimizer: Any, has_closure: bool, is_fused: bool) -> Leave | None: ...

    def meet_layer(self, kernel: str, module: torch.nn.Module, swap: Swap | None) -> None: ...

    def meet_model(self, model: torch.nn.Module, args: Any, kwargs: Any) -> Leave | None: ...

    def note_reads(self, function: Any, args: Any) -> None: ...

    def finish(self) -> None: ...


@dataclass
class _Running:
    """A kernel or a swap that has been entered, and has not yet returned."""

    frame: FrameType
    row: KernelUse | None  # None for a backward pass of a kernel's own
    kernel: Kernel | None = None
    original: CodeType | None = None  # of a swap, for as long as it may be doing no more than to call that
    handed_on: FrameType | None = None
    result: tuple[Any, int] | None = None  # what the original returned to it, and that tensor's version
    delegation: Delegation | None = None  # of an optimizer's step

    @property
    def is_swap(self) -> bool:
        return self.row is not None and self.row["kind"] == _SWAP


class _TorchCalls(TorchFunctionMode):
    def __init__(self, run: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})


class Census:
    def __init__(
        self, board: Switchboard, watch: SwapWatch, references: GivenReferences, judge: CallJudge | None, aside: Scope
    ) -> None:
        self._watch, self._references, self._judge, self._outer_aside = watch, references, judge, aside
        self._board, self._rows, self._running = board, dict[str, KernelUse](), list[_Running]()
        self._leaving: dict[FrameType, Leave | None] = {}
        self._delegating: dict[FrameType, _Running] = {}  # the outer optimizer's step, by the frame of an inner one's
        self._launchers: set[FrameType] = set()  # the keys of `_leaving` whose functions have launched a kernel
        self._compiled_ops: list[FrameType] = []  # custom ops in progress, in which no Python of theirs has run yet
        self._backwards, self._is_paused = 0, True
        self._tabled: set[str] = set()  # the names of functions that have a reference
        self._on_call: dict[CodeType, Callable[[FrameType], None]] = {
            watched("", len).__code__: self._on_swap,
            MODULE_CALL: self._on_module,
            _APPLY: self._on_function,
            **dict.fromkeys(_OP_CALLS, self._on_op),
            internals.function_backward.__code__: self._on_backward,
            picked.__code__: self._on_picked,
            torch.optim.Optimizer.profile_hook_step(len).__code__: self._on_step,
        }
        if judge:
            judge.aside = functools.partial(self.unwatched, aside)
            _TorchCalls(self._run_torch).__enter__()  # now, so that it lies beneath any mode of the script's

    @property
    def verdict(self) -> Verdict:
        if self._judge:
            self._judge.finish()
        rows = [row for row in self._rows.values() if row["calls"]]
        return Verdict(Status.PASS, kernels=rows, judged=Steps(backwards=self._backwards))

    @contextmanager
    def running(self) -> Iterator[None]:
        self._tabled = {each.rpartition(".")[2] for each in reference_table()}
        around_imports(lambda _: _profiled(None))
        for home, kind in (*quirks.TRITON_KERNELS, *quirks.TRITON_WRAPPERS):
            after_import(home, functools.partial(self._watch_launches, kind))
        # A GPU's backward pass would otherwise run in a thread that the hook does not see.
        with (
            _profiled(self._profile),
            patch(self, "_is_paused", False),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield

    def look_for_classes(self) -> None:
        """Starts to watch the methods of each class that has taken the place of a library's."""
        for swap in self._watch.other_classes.values():
            for code in swap.methods:
                self._on_call.setdefault(code, functools.partial(self._on_method, swap.kernel, swap.what))

    @contextmanager
    def unwatched(self, scope: Scope) -> Iterator[None]:
        """Holds a scope for kbisect's own work, which has no kernel to count and is far quicker without the hook."""
        with _profiled(None), patch(self, "_is_paused", True), scope():
            yield

    def _profile(self, frame: FrameType, event: str, value: Any) -> None:
        if self._is_paused:
            return
        self._is_paused = True
        try:
            if event == "call":
                self._on_python_call(frame)
            elif event == "return":
                self._on_return(frame, value)
            elif event == "c_call":
                self._on_c_call(frame, value)
        finally:
            self._is_paused = False

    def _on_python_call(self, frame: FrameType) -> None:
        code, top = frame.f_code, self._running[-1] if self._running else None
        if top and top.original and not (top.handed_on or top.result):
            _follow_relay(top, frame)
        if self._compiled_ops and _package_of(frame) not in (*_STOCK_PACKAGES, *sys.stdlib_module_names):
            self._compiled_ops.clear()
        if handle := self._on_call.get(code):
            handle(frame)
        elif code.co_name in self._tabled and (function := frame.f_globals.get(code.co_name)):
            self._on_tabled(frame, function)

    def _on_c_call(self, frame: FrameType, function: Any) -> None:
        if function.__name__ == "run_backward":
            self._backwards += not is_in_a_module(frame)
            for launcher in self._launchers:  # it is a whole step of training, and must not be run again
                self._leaving[launcher] = None
        elif function.__name__ in _WAYS_OUT_OF_TORCH and _package_of(frame) not in _STOCK_PACKAGES:
            self._mark_opaque()
        elif function.__module__ and _is_extension(function.__module__, cast(Any, type(function.__self__))):
            self._mark_opaque()
            if row := self._count(function.__name__, "a compiled extension's function", frame):
                self._meet_launcher(row, frame)

    def _on_return(self, frame: FrameType, value: Any) -> None:
        for each in self._running:
            if each.handed_on is frame:
                each.handed_on, each.result = None, (value, _version(value))
        if frame in self._compiled_ops:
            self._compiled_ops.remove(frame)
            self._mark_opaque()
        leave = self._leaving.pop(frame, None)
        self._launchers.discard(frame)
        if self._running and self._running[-1].frame is frame and (row := (running := self._running.pop()).row):
            if running.is_swap:
                result = running.result
                row["is_relay"] &= result is not None and result[0] is value and result[1] == _version(value)
            elif row["kind"] == _FUNCTION and _is_passed_through(value, frame.f_locals.get("args", ())):
                row["calls"] -= 1  # it computes nothing, and is how a framework hooks into the backward pass
                leave = None
            elif running.delegation and running.delegation.has_delegated:
                with self._outer_aside():
                    has_worked = not running.delegation.is_whole
                row["calls"], leave = row["calls"] + has_worked, leave if has_worked else None
        if leave:
            leave(value)
        if (outer := self._delegating.pop(frame, None)) and outer.delegation:
            self._running.append(outer)
            with self._outer_aside():
                outer.delegation.take_back()

    def _run_torch(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a function of torch's, and has it judged if it is one of the ops that are."""
        if self._is_paused or self._judge is None or sys.getprofile() is None:
            return function(*args, **kwargs)
        if getattr(function, "__name__", "") in _WAYS_OUT_OF_TORCH:
            self._mark_opaque()
        if self._is_covered:
            return function(*args, **kwargs)
        self._judge.note_reads(function, args)
        if function is functional.multi_head_attention_forward:  # a mode sees nothing of what a function calls
            with wrap(functional, ATTENTION, lambda usual, *args, **kwargs: self._run_torch(usual, args, kwargs)):
                return function(*args, **kwargs)
        if (name := checked_ops().get(function)) is None:
            return function(*args, **kwargs)
        with patch(self, "_is_paused", True):
            op = TorchOp(name, is_opaque=False)
            leave = (
                None if internals.is_transforming() else self._meet_stock(op.name, op, sys._getframe(), args, kwargs)
            )
        output = function(*args, **kwargs)
        if leave:
            with patch(self, "_is_paused", True):
                leave(output)
        return output

    def _meet_stock(self, name: str, kernel: Kernel, frame: FrameType, args: Any, kwargs: Any) -> Leave | None:
        def site() -> str:
            return "" if is_loading_data() else self._watch.registry.site_of(frame)

        return self._judge.meet(site, name, kernel, args, kwargs) if self._judge else None

    def _on_swap(self, frame: FrameType) -> None:
        change = frame.f_locals["change_id"]
        swap, row = self._board.swaps.get(change), self._row(change, _SWAP)
        if swap and swap.unquantised and self._judge:
            self._judge.meet_layer(change, frame.f_locals["args"][0], swap)
        row["calls"] += 1
        self._running.append(_Running(frame, row, original=getattr(bare(swap and swap.original), "__code__", None)))

    def _on_function(self, frame: FrameType) -> None:
        own = frame.f_locals
        if (package := home_of(kind := own["cls"])[0]) not in _STOCK_PACKAGES:
            kernel = AutogradFunction(kind, is_opaque=False)
            kernel.reference = self._reference_of(kernel, package, kind.__name__)
            self._enter(kind.__name__, _FUNCTION, frame, kernel, own["args"], own["kwargs"])

    def _on_backward(self, frame: FrameType) -> None:
        """Covers what a kernel's backward pass runs. A checkpoint's runs modules, whose kernels are their own."""
        kind = frame.f_locals["self"]._forward_cls
        if home_of(kind)[0] not in _STOCK_PACKAGES or kind.__name__.startswith(internals.GENERATED_FUNCTION):
            self._running.append(_Running(frame, None))

    def _on_op(self, frame: FrameType) -> None:
        own = frame.f_locals
        namespace, name, *_ = str(own["self"]).split(".")
        if namespace not in _STOCK_NAMESPACES:
            callers = (str(each.f_globals.get("__name__")) for each, _ in traceback.walk_stack(frame))
            caller = next((each for each in callers if not each.startswith(_CARRIERS)), "")
            is_relayed = caller == __name__  # by this census's mode, which the op's own call has led to
            if caller.partition(".")[0] != "torch" and not is_relayed:
                kernel = CustomOp.of(own["self"])
                self._compiled_ops.append(frame)
                kernel.reference = self._reference_of(kernel, namespace, name)
                self._enter(f"{namespace}::{name}", "a custom op", frame, kernel, own["args"], own["kwargs"])

    def _on_tabled(self, frame: FrameType, function: Any) -> None:
        kernel, name = Kernel(function), frame.f_code.co_name
        if getattr(kernel.code, "__code__", None) is frame.f_code:
            kernel.reference = self._reference_of(kernel, _package_of(frame), name)
        if kernel.reference:
            self._enter(name, "a library's op", frame, kernel, *_call_in(frame))

    def _on_picked(self, frame: FrameType) -> None:
        name, kernel, args, kwargs = (frame.f_locals[each] for each in ("name", "kernel", "args", "kwargs"))
        if not kernel.is_stock:
            self._enter(name, "a fast path", frame, kernel, args, kwargs)
        elif not self._is_covered:
            self._leaving[frame] = self._meet_stock(name, kernel, frame, args, kwargs)

    def _watch_launches(self, kind: str, home: ModuleType) -> None:
        def launch(usual: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_paused or sys.getprofile() is None:
                return usual(kernel, *args, **kwargs)
            with _profiled(None), patch(self, "_is_paused", True):
                self._on_launch(kernel, sys._getframe())
                return usual(kernel, *args, **kwargs)

        wrap(getattr(home, kind), "run", launch)

    def _on_launch(self, kernel: Any, frame: FrameType) -> None:
        self._mark_opaque()
        is_own = home_of(kernel)[0] not in _STOCK_PACKAGES
        if is_own and (row := self._count(bare(kernel).__name__, "a Triton kernel", frame)):
            callers = (
                each for each, _ in traceback.walk_stack(frame) if _package_of(each) not in ("triton", *OWN_PACKAGES)
            )
            self._meet_launcher(row, next(each for each in callers if each.f_locals.get("self") is not kernel))

    def _meet_launcher(self, row: KernelUse, frame: FrameType) -> None:
        """Has a launch judged by the function that makes it, which is what has inputs and outputs."""
        if not self._judge or frame in self._leaving or (function := _function_in(frame)) is None:
            return
        name, _, site = row["id"].partition("@")
        kernel = Kernel(function, reference=self._references.get(name))
        self._leaving[frame] = self._judge.meet(lambda: site, name, kernel, *_call_in(frame))
        self._launchers.add(frame)

    def _on_step(self, frame: FrameType) -> None:
        optimizer, *others = frame.f_locals["args"]
        name, has_closure = type(optimizer).__name__, any(map(callable, (*others, *frame.f_locals["kwargs"].values())))
        is_foreign = home_of(inside(frame.f_locals["func"]))[0] not in _STOCK_PACKAGES
        if f"{name}@{OPTIMIZER}" in self._board.seen:
            return
        if self._running and (outer := self._running[-1]).delegation:  # which does not cover another optimizer
            self._delegating[frame] = self._running.pop()
            cast(KernelUse, outer.row)["calls"] -= not outer.delegation.has_delegated  # until it is seen to do more
            with self._outer_aside():
                outer.delegation.hand_on()
        is_fused = not is_foreign and any(each.get("fused") for each in optimizer.param_groups)
        if self._judge and (is_foreign or is_fused) and not self._is_covered:
            self._leaving[frame] = self._judge.meet_step(f"{name}@{OPTIMIZER}", optimizer, has_closure, is_fused)
        if is_foreign and has_closure:  # a closure runs the model, whose kernels the optimizer does not cover
            self._count(name, "an optimizer", frame, site=OPTIMIZER)
        elif is_foreign and self._enter(name, "an optimizer", frame, site=OPTIMIZER):
            with self._outer_aside():
                self._running[-1].delegation = Delegation(optimizer)

    def _on_module(self, frame: FrameType) -> None:
        module, own = frame.f_locals["self"], frame.f_locals
        if self._running and self._running[-1].row is None:
            self._running.pop()  # a backward pass that calls a module is a checkpoint's
        if self._judge and not is_in_a_module(cast(FrameType, frame.f_back)):
            self._leaving[frame] = self._judge.meet_model(module, own["args"], own["kwargs"])
        for weight in (*module._parameters.values(), *module._buffers.values()):
            if (kind := cast(Any, type(weight))) is not torch.nn.Parameter and weight is not None and _computes(kind):
                if (row := self._enter(kind.__name__, "a weight that is a tensor subclass", frame)) and self._judge:
                    self._judge.meet_layer(row["id"], module, None)
                return

    def _on_method(self, kernel: str, what: str, frame: FrameType) -> None:
        """Counts a call of a swapped class's method, which covers none of its callees: a trainer's is a whole step."""
        if any(isinstance(each, torch.Tensor | torch.nn.Module) for each in _arguments(frame)):
            self._count(kernel, "a class in the place of a library's", frame, what)

    def _reference_of(self, kernel: Kernel, package: str, name: str) -> Any:
        if not self._judge or self._is_covered:
            return None
        with self._outer_aside() if self._references.names else nullcontext():
            given = self._references.get(name, kernel.dotted_name)
        plain = reference_table().get(f"{package}.{name}")
        return given or (plain and TableReference(plain, inspect.signature(kernel)))

    @property
    def _is_covered(self) -> bool:
        return bool(self._running) and not all(each.is_swap for each in self._running)

    def _mark_opaque(self) -> None:
        for each in self._running:
            if each.kernel:
                each.kernel.is_opaque = True

    def _enter(
        self, name: str, kind: str, frame: FrameType, kernel: Kernel | None = None, *call: Any, site: str = ""
    ) -> KernelUse | None:
        """Counts a kernel's call, and has it cover its callees. `call` are its `args` and `kwargs`."""
        if row := self._count(name, kind, frame, site):
            self._running.append(_Running(frame, row, kernel))
            if kernel and self._judge and not internals.is_transforming():
                self._leaving[frame] = self._judge.meet(lambda: row["id"].partition("@")[2], name, kernel, *call)
        return row

    def _count(self, name: str, kind: str, frame: FrameType, site: str = "") -> KernelUse | None:
        """Counts a call and returns its row, or None for a kernel that another covers or that works on the data."""
        if self._is_covered or is_loading_data():
            return None
        row = self._row(f"{name}@{site or self._watch.registry.site_of(frame)}", kind)
        outer, row["is_relay"] = self._running[-1].row if self._running else None, False
        if outer is row:  # `--reference` has made it a swap, which has been counted
            return None
        row["calls"] += 1
        if (within := outer["id"] if outer else "") not in row["within"]:
            row["within"].append(within)
        return row

    def _row(self, kernel: str, kind: str) -> KernelUse:
        return self._rows.setdefault(kernel, KernelUse(id=kernel, kind=kind, calls=0, within=[], is_relay=True))


@contextmanager
def _profiled(hook: Any) -> Iterator[None]:
    usual = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(usual)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _function_in(frame: FrameType) -> Any:
    """Returns the function that runs in a frame, if its module or a class there has it under its own name."""
    first, *path = frame.f_code.co_qualname.split(".")
    found = functools.reduce(lambda owner, name: getattr(owner, name, None), path, frame.f_globals.get(first))
    function = inspect.unwrap(found) if callable(found) else None
    return function if isinstance(function, FunctionType) and function.__code__ is frame.f_code else None


def _call_in(frame: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the arguments that give a frame's parameters the values that they now have."""
    names, varargs, keywords, own = inspect.getargvalues(frame)
    count, rest = frame.f_code.co_argcount, own.get(varargs or "", ())
    kwargs = {name: own.get(name) for name in names[count:]} | own.get(keywords or "", {})
    return (*map(own.get, names[:count]), *rest), kwargs


def _follow_relay(swap: _Running, frame: FrameType) -> None:
    """Notes the frame in which a swap's original runs, if that is on the very arguments that the swap was given."""
    package, name = _package_of(frame), frame.f_code.co_name
    if frame.f_code is not swap.original:
        # A context, such as autocast, or a helper, such as a checkpoint, makes the original do something else.
        is_helper = package == "torch" and name != "__getattr__" and any(map(callable, _arguments(frame)[:1]))
        if name == "__enter__" or is_helper:
            swap.original = None
        return
    given = [*swap.frame.f_locals["args"], *swap.frame.f_locals["kwargs"].values()]
    others = [each for each in _arguments(frame) if not any(each is own for own in given)]
    if all(each is None or each is False for each in others):
        swap.handed_on = frame


def _arguments(frame: FrameType) -> list[Any]:
    names = inspect.getargvalues(frame)
    named = [names.locals.get(name) for name in names.args]
    return [*named, *names.locals.get(names.varargs or "", ()), *names.locals.get(names.keywords or "", {}).values()]


def _version(value: Any) -> int:
    return internals.version_of(value) if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def _is_passed_through(result: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether an autograd function has returned its inputs as they were, of which autograd then makes views.

    One that keeps back an input with a gradient has to compute that gradient.
    """
    outputs = [each for each in (result if isinstance(result, tuple) else [result]) if isinstance(each, torch.Tensor)]
    inputs = [each for each in arguments if type(each) in (torch.Tensor, torch.nn.Parameter)]

    def shows(output: torch.Tensor, own: torch.Tensor) -> bool:
        is_view = type(output) is torch.Tensor and internals.view_test_of(output)() and output is not own
        return is_view and output.device == own.device and output.is_set_to(own)

    is_kept_back = any(own.requires_grad and not any(shows(each, own) for each in outputs) for own in inputs)
    return bool(outputs) and not is_kept_back and all(any(shows(each, own) for own in inputs) for each in outputs)


@functools.cache
def _computes(kind: Any) -> bool:
    """Whether a tensor's class takes torch's ops over, with code from outside torch."""
    own = (base for base in kind.__mro__ if home_of(base)[0] != "torch")
    return any({"__torch_function__", "__torch_dispatch__"} & vars(base).keys() for base in own)


@functools.cache
def _is_extension(name: str, holder: Any) -> bool:
    """Whether the compiled functions of this module can take tensors."""
    if not isinstance(name, str) or name.partition(".")[0] in ("torch", "triton", *sys.stdlib_module_names):
        return False
    top = next((each for each in (name, name.rpartition(".")[0]) if each in sys.modules), None)
    if top is None:  # as `torch.utils.cpp_extension.load` makes one, with pybind11
        return not issubclass(holder, ModuleType | type(None))
    with suppress(OSError, TypeError, ValueError), open(getattr(sys.modules[top], "__file__", ""), "rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return data[:4] == b"\x7fELF" and any(data.find(each) >= 0 for each in (b"libc10.so", b"libtorch"))
    return False
