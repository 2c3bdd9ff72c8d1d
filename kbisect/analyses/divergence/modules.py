"""Meeting each tensor that goes into or out of a module, forward and backward."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch

from kbisect.changes.births import is_wrapper, unwrapped
from kbisect.execution.lockstep import Lockstep
from kbisect.model.divergence import BACKWARD, FORWARD, OUTSIDE, row_key
from kbisect.oracle.leaves import leaf_name, leaves_with_paths
from kbisect.oracle.observed import GRADIENT
from kbisect.oracle.untraced import untraced

MOST_CALLS_A_STEP = 5000
Tensors = dict[str, torch.Tensor]


@dataclass(eq=False)
class ModuleCall:
    step: int
    site: str
    number: int = 0  # among the module's calls in the step
    caller: "ModuleCall | None" = None
    kernels: list[str] = field(default_factory=list)  # the changes that ran in it, and not in its parts
    has_missed_a_tie: bool = False

    def key(self, direction: str) -> str:
        return row_key(self.step, direction, self.site, self.number)

    @property
    def callers(self) -> list["ModuleCall"]:
        return [self.caller, *self.caller.callers] if self.caller else []


class Edge(NamedTuple):
    """Where tensors cross the border of a call."""

    call: ModuleCall
    direction: str
    is_result: bool  # the call made them; or else its caller did

    @property
    def key(self) -> str:
        return f"{self.call.key(self.direction)} {'made' if self.is_result else 'got'}"

    @property
    def maker(self) -> ModuleCall:
        return self.call if self.is_result else self.call.caller or ModuleCall(self.call.step, OUTSIDE)


@dataclass
class ModuleWatch:
    lockstep: Lockstep
    steps: list[int]
    meet: Callable[[Edge, Tensors], Tensors]  # returns the values to go on with
    enter_step: Callable[[int, Tensors], None]  # with the inputs of the call that begins it
    scope: Callable[[ModuleCall], Any]  # a context round each call
    first_step: int = 0
    is_hooked: bool = False
    has_ended: bool = False  # what the run returns belongs to its last step
    is_over_the_most: bool = False

    def __post_init__(self) -> None:
        self.stack: list[ModuleCall] = []
        self.calls: dict[str, ModuleCall] = {}  # of this step: each module's first
        self.place = (FORWARD, OUTSIDE)  # where the run is
        self.root = "model"
        self._names: dict[torch.nn.Module, str] = {}
        self._counts: Counter[str] = Counter()
        self._counted_step = -1
        self._rounds, self._in_this_round = 0, set[torch.nn.Module]()
        self._waiting: dict[object, list[tuple[Edge, str]]] = {}

    @property
    def step(self) -> int:
        if self.lockstep.trains:
            return self.first_step + max(0, self.lockstep.counts["updates"] - self.has_ended)
        return self.first_step + (self._rounds if self.is_hooked else self.lockstep.run.step)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """In the place of torch's hooks, which modules can see, and which turn their fast paths off."""
        usual = torch.nn.Module._call_impl

        def call_impl(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_watched(module):
                return usual(module, *args, **kwargs)
            call, args, kwargs = self._enter(module, args, kwargs)
            try:
                with self.scope(call):
                    output = usual(module, *args, **kwargs)
            finally:
                self.stack.pop()
            self._leave(call, output)
            return output

        self.is_hooked = True
        with mock.patch.object(torch.nn.Module, "_call_impl", untraced(call_impl, with_callees=False)):
            yield

    def owner_of(self, weight: str) -> ModuleCall:
        """The nearest module round it that was called, since a fused kernel uses its parts' weights."""
        site = weight
        while site := site.rpartition(".")[0]:
            if site in self.calls:
                return self.calls[site]
        return self.calls.get(self.root) or ModuleCall(self.step, self.root)

    @untraced
    def _is_watched(self, module: torch.nn.Module) -> bool:
        return (
            self.lockstep.is_in_workload and not is_wrapper(module) and not torch._C._are_functorch_transforms_active()
        )

    @untraced
    def _enter(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[ModuleCall, Any, Any]:
        inputs, site = _tensors(args, "input") | _tensors(kwargs, "input"), self._name(module)
        has_tokens = any(not each.is_floating_point() and each.dim() == 2 for each in inputs.values())
        # A model that generates by itself calls one of its parts again for each token.
        may_begin_a_step = (not self.stack and _has_weights(module)) or (has_tokens and bool(module._modules))
        if may_begin_a_step and module in self._in_this_round and not self.lockstep.trains:
            self._rounds, self._in_this_round = self._rounds + 1, set()
        self._in_this_round.add(module)
        if (step := self.step) != self._counted_step:
            self._counted_step, self._counts, self.calls, self._waiting = step, Counter(), {}, {}
            with self.lockstep.oracle():
                self.enter_step(step, inputs)
        call = ModuleCall(step, site, self._counts[site], self.stack[-1] if self.stack else None)
        self._counts[site] += 1
        self.calls.setdefault(site, call)
        self.place = (FORWARD, site)
        if self._is_compared(call):
            self._meet_forward(Edge(call, FORWARD, False), inputs)
            args, kwargs = self._with_own_gradients(call, inputs, args, kwargs)
        self.stack.append(call)
        return call, args, kwargs

    @untraced
    def _leave(self, call: ModuleCall, output: Any) -> None:
        self.place = (FORWARD, call.caller.site if call.caller else OUTSIDE)
        # A call that generates by itself spans many steps, and what it returns is judged as the run's result.
        if self._is_compared(call) and call.step == self.step:
            outputs = _tensors(output, "output")
            self._meet_forward(Edge(call, FORWARD, True), outputs)
            for name, tensor in outputs.items():
                self._await_gradient(Edge(call, BACKWARD, False), name, tensor)

    def _is_compared(self, call: ModuleCall) -> bool:
        if call.step not in self.steps:
            return False
        self.is_over_the_most |= (is_over := self._counts.total() > MOST_CALLS_A_STEP)
        return not is_over or call.number == 0

    def _meet_forward(self, edge: Edge, tensors: Tensors) -> None:
        with self.lockstep.oracle():
            for name, values in self.meet(edge, tensors).items():
                tensors[name].data.copy_(values)  # in place, so that the graph and all aliases stay as they are

    def _with_own_gradients(self, call: ModuleCall, inputs: Tensors, args: Any, kwargs: dict[str, Any]) -> Any:
        """A tensor's gradient sums over all its users. That of a view which only this call gets is this call's."""
        views = {
            id(each): each.view_as(each)
            for each in (*args, *kwargs.values())
            if type(each) is torch.Tensor and each.requires_grad and torch.is_grad_enabled() and _is_plain(each)
        }
        for name, tensor in inputs.items():
            if id(tensor) in views:
                self._await_gradient(Edge(call, BACKWARD, True), name, views[id(tensor)])
        return tuple(views.get(id(each), each) for each in args), {k: views.get(id(v), v) for k, v in kwargs.items()}

    def _await_gradient(self, edge: Edge, name: str, tensor: torch.Tensor) -> None:
        if tensor.grad_fn is None:
            return
        # A tensor is often the output of a module and of its parents too. Its gradient meets the outermost first.
        key = (tensor.grad_fn, tensor.output_nr)
        if key not in self._waiting:
            self._waiting[key] = []
            tensor.register_hook(partial(self._meet_backward, self._waiting[key]))
        self._waiting[key].insert(0, (edge, GRADIENT + name))

    @untraced
    def _meet_backward(self, edges: list[tuple[Edge, str]], gradient: torch.Tensor | None) -> torch.Tensor | None:
        self._waiting.clear()
        if gradient is None or not _is_plain(gradient) or torch.is_grad_enabled():
            return None
        with self.lockstep.oracle():
            for edge, name in edges:
                if (values := self.meet(edge, {name: gradient}).get(name)) is not None:
                    gradient = torch.empty_like(gradient).copy_(values)
                inside = edge.call.caller if edge.is_result else edge.call
                self.place = (BACKWARD, inside.site if inside else OUTSIDE)
        return gradient

    def _name(self, module: torch.nn.Module) -> str:
        if module not in self._names:
            holders = (model for model in map(unwrapped, self.lockstep.known_models) if module in model.modules())
            root = next(holders, module)
            is_main = _has_weights(root) and self.root not in self._names.values() and not self.stack
            label = type(root).__name__
            if self.stack:  # made on the spot, or kept out of torch's sight
                label = f"{self.stack[-1].site}.({label})"
            elif is_main:
                self.root = label = label if "model" in root._modules else "model"
            for name, part in root.named_modules():
                name = name.replace("._orig_mod", "").removeprefix("_orig_mod.")
                self._names.setdefault(part, name if is_main and name else f"{label}.{name}".rstrip("."))
        return self._names[module]


def _tensors(value: Any, root: str) -> Tensors:
    found = leaves_with_paths(value, tensors_only=True, opens_objects=False)
    return {leaf_name(root, path): leaf for path, leaf in found if _is_plain(leaf)}


def _is_plain(tensor: torch.Tensor) -> bool:
    is_stored = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    return type(tensor) is torch.Tensor and is_stored and tensor.numel() > 0


def _has_weights(module: torch.nn.Module) -> bool:
    return any(True for _ in module.parameters())
