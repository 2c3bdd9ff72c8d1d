"""What each swap really ran: its calls, their types and shapes, the kernels it launched, and any silent fallback."""

import inspect
import sys
from types import FrameType
from typing import Any

from kbisect.changes.swaps import Function
from kbisect.changes.wrappers import bare
from kbisect.instrument import internals
from kbisect.model import quirks
from kbisect.model.divergence import CallRow, RanRow
from kbisect.model.places import is_kbisect_file
from kbisect.oracle.leaves import named_tensors

_MOST_KINDS = 8
_EVERYDAY = (LookupError, AttributeError, StopIteration, GeneratorExit)  # ordinary control flow, and no failure


class CallLog:
    """Counts each swap's calls by the kind of their inputs, and watches some of them."""

    def __init__(self) -> None:
        self._rows: dict[str, dict[tuple[str, ...], CallRow]] = {}

    @property
    def rows(self) -> list[RanRow]:
        return [
            RanRow(change=change, calls=sum(row["calls"] for row in rows.values()), by_inputs=list(rows.values()))
            for change, rows in self._rows.items()
        ]

    def call(self, change_id: str, original: Function, replacement: Function, /, *args: Any, **kwargs: Any) -> Any:
        tensors = named_tensors((args, kwargs), "").values()
        kind = tuple(f"{str(each.dtype).removeprefix('torch.')}{list(each.shape)}" for each in tensors)
        rows = self._rows.setdefault(change_id, {})
        kind = kind if kind in rows or len(rows) < _MOST_KINDS else ("others",)
        row = rows.setdefault(kind, CallRow(inputs=list(kind), calls=0, launches=[], fallback=""))
        row["calls"] += 1
        if row["calls"].bit_count() > 1:  # watching is slow, so it is repeated ever more seldom
            return replacement(*args, **kwargs)
        return _Watch(row, original).run(replacement, args, kwargs)


class _Watch:
    """A watch on the Python frames of one call, but not on those of the modules and swaps that it calls in turn."""

    def __init__(self, row: CallRow, original: Function) -> None:
        self._row, self._original = row, inspect.unwrap(bare(original))  # a decorator's code is shared
        self._depth = 0  # how many calls of modules are in progress within this call
        self._caught = self._home = ""
        self._has_fallen_back = False

    def run(self, replacement: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = sys.getprofile(), sys.gettrace()
        sys.setprofile(self._on_call)
        sys.settrace(self._on_frame)
        try:
            output = replacement(*args, **kwargs)
        finally:
            sys.setprofile(outer[0])
            sys.settrace(outer[1])
        words = (self._caught and f"caught {self._caught}", "called the original" if self._has_fallen_back else "")
        self._row["fallback"] = self._row["fallback"] or " and ".join(filter(None, words))
        return output

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if code is internals.outer_module_call.__code__:
            self._depth += {"call": 1, "return": -1}.get(event, 0)
        elif self._depth:
            return
        elif event == "c_call":
            self._has_fallen_back |= argument is self._original
        elif event == "call":
            self._has_fallen_back |= code is getattr(self._original, "__code__", None)
            if code.co_name in ("run", "__call__") and (name := _launched(frame.f_locals.get("self"))):
                self._row["launches"] = list(dict.fromkeys([*self._row["launches"], name]))

    def _on_frame(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and not issubclass(argument[0], _EVERYDAY):
            self._caught = f"{argument[0].__name__}: {argument[1]}".partition("\n")[0][:120]
        frame.f_trace_lines = False
        path = frame.f_code.co_filename
        is_inner = self._depth or path.startswith("<") or is_kbisect_file(path)
        # Only the replacement's own package is traced: what a library catches inside itself is no fallback.
        if event == "call" and not is_inner:
            self._home = self._home or _package(frame)
        return self._on_frame if not is_inner and _package(frame) == self._home else None


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _launched(callee: Any) -> str:
    if internals.is_op(callee):
        return "" if str(callee).startswith(("aten.", "prim")) else f"torch.ops.{callee}"
    is_triton = type(callee).__module__.startswith(quirks.TRITON_RUNTIME) and hasattr(callee, "run")
    return f"Triton {name}" if is_triton and (name := getattr(getattr(callee, "fn", None), "__name__", "")) else ""
