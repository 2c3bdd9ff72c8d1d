"""A census: one eager run of a script, in which each kernel that runs is counted at its site.

It watches through Python's profiling hook, which sees compiled extensions' functions too, and patches nothing.
"""

import functools
import inspect
import mmap
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch

from kbisect.changes.module_registry import sites_in
from kbisect.changes.swap_watch import SwapWatch
from kbisect.changes.swaps import Switchboard, watched
from kbisect.changes.wrappers import OWN_PACKAGES, bare, home_of, inside
from kbisect.instrument import internals
from kbisect.model import quirks
from kbisect.model.divergence import OUTSIDE
from kbisect.model.trial import KernelUse, Status, Steps, Verdict
from kbisect.workloads.script.steps import is_loading_data

_STOCK_PACKAGES = ("torch", *OWN_PACKAGES)
_STOCK_NAMESPACES = ("aten", "prims", "profiler", "c10d", "_c10d_functional")
# torch's modules that only carry a call on to an op.
_CARRIERS = ("torch._ops", "torch._library.", "torch._compile", "torch._dynamo.eval_frame")
_MODULE_CALL = internals.module_call.__code__
_SWAP, _FUNCTION = "a swap", "an autograd function"


@dataclass
class _Running:
    """A kernel or a swap that has been entered, and has not yet returned."""

    frame: FrameType
    row: KernelUse
    original: CodeType | None = None  # of a swap, for as long as it may be doing no more than to call that
    handed_on: FrameType | None = None
    result: tuple[Any, int] | None = None  # what the original returned to it, and that tensor's version


class Census:
    def __init__(self, board: Switchboard, watch: SwapWatch) -> None:
        self._watch = watch
        self._board, self._rows, self._running = board, dict[str, KernelUse](), list[_Running]()
        self._sites = WeakKeyDictionary[torch.nn.Module, str]()
        self._backwards = 0
        self._on_call: dict[CodeType, Callable[[FrameType], None]] = {
            watched("", len).__code__: self._on_swap,
            _MODULE_CALL: self._on_module,
            torch.autograd.Function.apply.__func__.__code__: self._on_function,  # type: ignore[attr-defined]
            internals.OpOverload.__call__.__code__: self._on_op,
            internals.OpOverloadPacket.__call__.__code__: self._on_op,
            torch.optim.Optimizer.profile_hook_step(len).__code__: self._on_step,
        }

    @property
    def verdict(self) -> Verdict:
        rows = [row for row in self._rows.values() if row["calls"]]
        return Verdict(Status.PASS, kernels=rows, judged=Steps(backwards=self._backwards))

    @contextmanager
    def running(self) -> Iterator[None]:
        usual = sys.getprofile()
        sys.setprofile(self._profile)
        try:
            yield
        finally:
            sys.setprofile(usual)

    def look_for_classes(self) -> None:
        """Starts to watch the methods of each class that has taken the place of a library's."""
        for swap in self._watch.other_classes.values():
            for code in swap.methods:
                self._on_call.setdefault(code, functools.partial(self._on_method, swap.kernel, swap.what))

    def _profile(self, frame: FrameType, event: str, value: Any) -> None:
        top = self._running[-1] if self._running else None
        if event == "call":
            code = frame.f_code
            if top and top.original and not (top.handed_on or top.result):
                _follow_relay(top, frame)
            if handle := self._on_call.get(code):
                handle(frame)
            elif code.co_name == "run" and str(frame.f_globals.get("__name__")).startswith(quirks.TRITON_RUNTIME):
                self._on_launch(frame)
        elif event == "return":
            for each in self._running:
                if each.handed_on is frame:
                    each.handed_on, each.result = None, (value, _version(value))
            if top and top.frame is frame:
                self._on_return(self._running.pop(), value)
        elif event == "c_call":
            if value.__name__ == "run_backward":
                self._backwards += not any(_modules_round(frame))
            elif value.__module__ and _is_extension(value.__module__, cast(Any, type(value.__self__))):
                self._count(value.__name__, "a compiled extension's function", frame)

    def _on_swap(self, frame: FrameType) -> None:
        change = frame.f_locals["change_id"]
        swap, row = self._board.swaps.get(change), self._row(change, _SWAP)
        row["calls"] += 1
        self._running.append(_Running(frame, row, getattr(bare(swap and swap.original), "__code__", None)))

    def _on_return(self, running: _Running, value: Any) -> None:
        row, result = running.row, running.result
        if row["kind"] == _SWAP:
            row["is_relay"] &= result is not None and result[0] is value and result[1] == _version(value)
        elif row["kind"] == _FUNCTION and _is_passed_through(value, running.frame.f_locals.get("args", ())):
            row["calls"] -= 1  # it computes nothing, and is how a framework hooks into the backward pass

    def _on_function(self, frame: FrameType) -> None:
        if home_of(kind := frame.f_locals["cls"])[0] not in _STOCK_PACKAGES:
            self._enter(kind.__name__, _FUNCTION, frame)

    def _on_op(self, frame: FrameType) -> None:
        namespace, name, *_ = str(frame.f_locals["self"]).split(".")
        if namespace not in _STOCK_NAMESPACES:
            callers = (str(each.f_globals.get("__name__")) for each, _ in traceback.walk_stack(frame))
            caller = next((each for each in callers if not each.startswith(_CARRIERS)), "")
            if caller.partition(".")[0] != "torch":
                self._enter(f"{namespace}::{name}", "a custom op", frame)

    def _on_launch(self, frame: FrameType) -> None:
        kernel = frame.f_locals.get("self")
        if hasattr(kernel, "fn") and home_of(kernel)[0] not in _STOCK_PACKAGES:
            self._enter(bare(kernel).__name__, "a Triton kernel", frame)

    def _on_step(self, frame: FrameType) -> None:
        if home_of(inside(frame.f_locals["func"]))[0] not in _STOCK_PACKAGES:
            self._enter(type(frame.f_locals["args"][0]).__name__, "an optimizer", frame, "optimizer")

    def _on_module(self, frame: FrameType) -> None:
        module = frame.f_locals["self"]
        for weight in (*module._parameters.values(), *module._buffers.values()):
            if (kind := cast(Any, type(weight))) is not torch.nn.Parameter and weight is not None and _computes(kind):
                self._enter(kind.__name__, "a weight that is a tensor subclass", frame)
                return

    def _on_method(self, kernel: str, what: str, frame: FrameType) -> None:
        """Counts a call of a swapped class's method, which covers none of its callees: a trainer's is a whole step."""
        if any(isinstance(each, torch.Tensor | torch.nn.Module) for each in _arguments(frame)):
            self._count(kernel, "a class in the place of a library's", frame, what)

    def _enter(self, name: str, kind: str, frame: FrameType, site: str = "") -> None:
        if row := self._count(name, kind, frame, site):
            self._running.append(_Running(frame, row))

    def _count(self, name: str, kind: str, frame: FrameType, site: str = "") -> KernelUse | None:
        """Counts a call and returns its row, or None for a kernel that another covers or that works on the data."""
        if any(each.row["kind"] != _SWAP for each in self._running) or is_loading_data():
            return None
        row = self._row(f"{name}@{site or self._site_of(frame)}", kind)
        row["calls"], row["is_relay"] = row["calls"] + 1, False
        if (within := self._running[-1].row["id"] if self._running else "") not in row["within"]:
            row["within"].append(within)
        return row

    def _row(self, kernel: str, kind: str) -> KernelUse:
        return self._rows.setdefault(kernel, KernelUse(id=kernel, kind=kind, calls=0, within=[], is_relay=True))

    def _site_of(self, frame: FrameType) -> str:
        for module in _modules_round(frame):
            if module not in self._sites:
                self._sites[module] = ""
                for top in self._watch.registry.models:
                    root = "model" if any(True for _ in top.parameters()) else type(top).__name__
                    self._sites.update({part: site or root for site, part in sites_in(top)})
            if site := self._sites[module]:
                return site
        return OUTSIDE


def _follow_relay(swap: _Running, frame: FrameType) -> None:
    """Notes the frame in which a swap's original runs, if that is on the very arguments that the swap was given."""
    package, name = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_name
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
    """Whether an autograd function has returned its inputs as they were, of which autograd then makes views."""
    outputs = [each for each in (result if isinstance(result, tuple) else [result]) if isinstance(each, torch.Tensor)]
    inputs = [each for each in arguments if type(each) in (torch.Tensor, torch.nn.Parameter)]
    return bool(outputs) and all(
        type(each) is torch.Tensor
        and internals.view_test_of(each)()
        and any(each is not own and each.device == own.device and each.is_set_to(own) for own in inputs)
        for each in outputs
    )


def _modules_round(frame: FrameType) -> Iterator[torch.nn.Module]:
    """Yields the modules whose calls have led to a frame, the innermost first."""
    return (each.f_locals["self"] for each, _ in traceback.walk_stack(frame) if each.f_code is _MODULE_CALL)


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
