"""Tracing a NaN or an Inf back to the op that made it.

Masks are infinite on purpose, and fresh memory holds anything. So the origin of each NaN and Inf is handed on from op
to op, and only that of the tensor which does the harm is reported.
"""

import operator
import sys
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from kbisect.instrument import internals
from kbisect.model.divergence import BACKWARD, FORWARD, OUTSIDE, UPDATE, NotFinite
from kbisect.model.failures import frames_at
from kbisect.model.places import torch_folder
from kbisect.oracle.leaves import pytree
from kbisect.oracle.poison import is_poison

_TORCH = torch_folder()
_UNSEEN = "a kernel that torch does not dispatch"


class OpPlace(NamedTuple):
    site: str
    source: str
    text: str


class Origin(NamedTuple):
    kind: str  # NaN or Inf; empty for memory that no op has written
    op: str
    step: int
    direction: str
    place: OpPlace
    cause: "Origin | None" = None


def _is_readable(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def kind_in(tensor: Any) -> str:
    if not (_is_readable(tensor) and tensor.is_floating_point() and not tensor.is_meta and not tensor.is_nested):
        return ""
    values = tensor.detach().float() if tensor.element_size() == 1 else tensor.detach()
    return "" if values.isfinite().all() else "NaN" if values.isnan().any() else "Inf"


class Origins(internals.WithoutDynamo, internals.DispatchMode):  # type: ignore[misc]
    def __init__(self, is_due: Callable[[], bool], step: Callable[[], int], site: Callable[[], str]) -> None:
        super().__init__()
        self._is_due, self._step, self._site = is_due, step, site
        self._origins = WeakIdKeyDictionary()  # by storage
        self._places: dict[int, OpPlace] = {}  # by autograd's number, for the backward pass

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or not self._is_due():
            return func(*args, **kwargs)
        allocates = "empty" in func.__name__
        operands = [] if allocates else pytree.tree_leaves((args, {k: v for k, v in kwargs.items() if k != "out"}))
        given = [origin for each in operands if (origin := self._origin_of(each))]
        is_pointwise = given and torch.Tag.pointwise in func.tags
        before = [~each.isfinite() for each in operands if kind_in(each)] if is_pointwise else []
        result = func(*args, **kwargs)
        here = self._here(str(func))
        written = args[0] if result is None and internals.schema_of(func).is_mutable else result  # as `_foreach_add_`
        for tensor in filter(_is_readable, pytree.tree_leaves(written)):
            if allocates:
                self._origins[tensor.untyped_storage()] = here
            elif kind := kind_in(tensor):
                # It is new where no operand had one: an exponential may turn a mask into zeros, and overflow elsewhere.
                is_new = before and (~tensor.isfinite() & ~reduce(operator.or_, before)).any()
                alike = [each for each in given if each.kind == kind and not is_new]
                made = here._replace(kind=kind, cause=given[-1] if given and not is_new else None)
                self._origins[tensor.untyped_storage()] = alike[0] if alike else made
            elif tensor.nbytes == tensor.untyped_storage().nbytes():
                self._origins.pop(tensor.untyped_storage(), None)
        return result

    def traced(self, name: str, tensor: torch.Tensor) -> NotFinite | None:
        if (origin := self._origin_of(tensor)) is None:
            return None
        found: NotFinite = {
            "kind": origin.kind,
            "step": origin.step,
            "pass": origin.direction,
            "site": origin.place.site,
            "op": origin.op,
            "source": origin.place.source,
            "text": origin.place.text,
            "reaches": name,
        }
        if cause := origin.cause:
            found["cause"] = f"an {cause.kind} from {cause.op}, in {cause.place.site} ({cause.place.source})"
        return found

    def _origin_of(self, tensor: Any) -> Origin | None:
        if not (kind := kind_in(tensor)):
            return None
        origin: Origin | None = self._origins.get(tensor.untyped_storage())
        if origin is None:
            return self._here(f"no op: it is in an input or a weight, or comes from {_UNSEEN}")._replace(kind=kind)
        if origin.kind:
            return origin
        is_unwritten = is_poison(tensor.detach().contiguous()).any()
        what = f"{origin.op}, whose memory is never written" if is_unwritten else f"{_UNSEEN}, writing to {origin.op}"
        return origin._replace(kind=kind, op=what)

    def _here(self, op: str) -> Origin:
        frame, stack = sys._getframe(1), list[tuple[str, int, str]]()
        while frame := frame.f_back:  # type: ignore[assignment]
            stack.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        if node := internals.backward_node():
            place = self._places.get(node._sequence_nr(), OpPlace(OUTSIDE, "", ""))
            if isinstance(node, torch.autograd.function.BackwardCFunction):  # its backward pass is written in Python
                place = _placed(place, stack)
            return Origin("", f"{op} in {node.name()}", self._step(), BACKWARD, place)
        place = _placed(OpPlace(self._site(), "", ""), stack)
        self._places.setdefault(internals.next_node_number() - 1, place)
        is_update = any(path.startswith(f"{_TORCH}optim") for path, _, _ in stack)
        return Origin("", op, self._step(), UPDATE if is_update else FORWARD, place)


def _placed(place: OpPlace, stack: list[tuple[str, int, str]]) -> OpPlace:
    """Returns the place, moved to the stack's innermost line that is neither torch's nor kbisect's."""
    frame = next((found[0] for each in stack if not each[0].startswith(_TORCH) and (found := frames_at([each]))), None)
    return place._replace(source=f"{frame.path}:{frame.line}", text=frame.source) if frame else place
