"""Meeting each tensor that goes into or out of a module, forward and backward."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from kbisect.changes.module_registry import has_weights, is_wrapper, own_class, unwrapped
from kbisect.execution.lockstep import Lockstep
from kbisect.instrument import internals
from kbisect.instrument.internals import uncompiled_name, untraced
from kbisect.instrument.patches import patch
from kbisect.model.divergence import BACKWARD, FORWARD, OUTSIDE, Focus
from kbisect.model.quirks import is_sharded
from kbisect.oracle import limits
from kbisect.oracle.conditions import are_same_weights, weight_sums
from kbisect.oracle.leaves import GRADIENT, Leaves, local, named_tensors
from kbisect.oracle.parts import modules_of
from kbisect.oracle.suites import SECOND_CALL
from kbisect.oracle.tape import Edge, ModuleCall

_MOST_ROWS, _PROMPT = 64, 24  # of a generation's tokens


class ModuleWatch:
    """Brings the edges of each module's call to the tape's head, in the steps that a diff looks at."""

    def __init__(self, lockstep: Lockstep, focus: Focus) -> None:
        self.lockstep, self.head, self.steps = lockstep, lockstep.head, focus.steps
        self.first_step = int(focus.suite == SECOND_CALL.name)
        self.is_hooked = self.is_over_the_most = False
        self.has_ended = False  # what the run returns belongs to its last step
        self.raised: tuple[Exception, ModuleCall] | None = None  # the last exception, and the call that it arose in
        self.tokens: dict[int, list[list[int]]] = {}  # by step: the end of each sequence of the batch
        self.stack: list[ModuleCall] = []
        self.calls: dict[str, ModuleCall] = {}  # of this step: each module's first
        self.place = (FORWARD, OUTSIDE)  # where the run is
        self.root = "model"
        self.sums: dict[str, tuple[int, float, float]] = {}  # of each module's weights, where they may be renamed
        self.renamed: dict[str, str] = {}  # the reference's name for each module that has another
        self.classes: dict[str, str] = {}  # by the module's name
        self._names: dict[torch.nn.Module, str] = {}
        self._counts: Counter[str] = Counter()
        self._counted_step = -1
        self._rounds, self._in_this_round = 0, set[torch.nn.Module]()
        self._waiting: dict[object, list[Edge]] = {}

    @property
    def step(self) -> int:
        if self.lockstep.trains:
            return self.first_step + max(0, self.lockstep.counts["updates"] - self.has_ended)
        return self.first_step + (self._rounds if self.is_hooked else self.head.step)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Wraps each module's call. Modules can see torch's own hooks, which also turn their fast paths off."""
        usual = vars(torch.nn.Module)[name := internals.module_call.__name__]

        def call_impl(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_watched(module):
                return usual(module, *args, **kwargs)
            call, args, kwargs = self._enter(module, args, kwargs)
            try:
                output = usual(module, *args, **kwargs)
            except Exception as error:
                self.raised = self.raised if self.raised and self.raised[0] is error else (error, call)
                raise
            finally:
                self.stack.pop()
            self._leave(call, output)
            return output

        self.is_hooked = True
        with patch(torch.nn.Module, name, untraced(call_impl, with_callees=False)):
            yield

    def note_tokens(self, inputs: Leaves) -> None:
        """Keeps the tokens that this step of a generation is fed."""
        tokens = [each for each in inputs.values() if getattr(each, "dtype", None) in (torch.int32, torch.int64)]
        if not self.lockstep.trains and (batches := [each for each in tokens if each.dim() == 2]):
            self.tokens[self.step] = batches[0][:_MOST_ROWS, -1 if self.step else -_PROMPT :].tolist()

    def owner_of(self, weight: str) -> ModuleCall:
        """Returns the call of the nearest module round a weight, since a fused kernel uses its parts' weights."""
        site = self.lockstep.own_name(weight)
        while site := site.rpartition(".")[0]:
            if site in self.calls:
                return self.calls[site]
        return self.calls.get(self.root) or ModuleCall(self.step, self.root)

    @untraced
    def _is_watched(self, module: torch.nn.Module) -> bool:
        return self.lockstep.is_in_workload and not is_wrapper(module) and not internals.is_transforming()

    @untraced
    def _enter(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[ModuleCall, Any, Any]:
        inputs, site = _tensors(args, "input") | _tensors(kwargs, "input"), self._name(module)
        has_tokens = any(not each.is_floating_point() and each.dim() == 2 for each in inputs.values())
        # A model that generates by itself calls one of its parts again for each token.
        may_begin_a_step = (not self.stack and has_weights(module)) or (has_tokens and bool(module._modules))
        if may_begin_a_step and module in self._in_this_round and not self.lockstep.trains:
            self._rounds, self._in_this_round = self._rounds + 1, set()
        self._in_this_round.add(module)
        if (step := self.step) != self._counted_step:
            self._counted_step, self._counts, self.calls, self._waiting = step, Counter(), {}, {}
            with self.lockstep.oracle():
                self.head.enter_step(step)
                self.note_tokens(inputs)
        call = ModuleCall(step, site, self._counts[site], self.stack[-1] if self.stack else None)
        self.classes[site] = own_class(module).__name__
        call.known_as = self.renamed.get(site, "")
        self._counts[site] += 1
        self.calls.setdefault(site, call)
        self.place = (FORWARD, site)
        if self._is_compared(call):
            self._meet_forward(Edge(call, False), inputs)
            args, kwargs = self._with_own_gradients(call, inputs, args, kwargs)
        self.stack.append(call)
        return call, args, kwargs

    @untraced
    def _leave(self, call: ModuleCall, output: Any) -> None:
        self.place = (FORWARD, call.caller.site if call.caller else OUTSIDE)
        # A call that generates by itself spans many steps, and what it returns is judged as the run's result.
        if self._is_compared(call) and call.step == self.step:
            outputs = _tensors(output, "output")
            self._meet_forward(Edge(call, True), outputs)
            for name, tensor in outputs.items():
                self._await_gradient(Edge(call, False, GRADIENT + name), tensor)

    def _is_compared(self, call: ModuleCall) -> bool:
        if call.step not in self.steps:
            return False
        self.is_over_the_most |= (is_over := self._counts.total() > limits.MOST_CALLS_A_STEP)
        return not is_over or call.number == 0

    def _meet_forward(self, edge: Edge, tensors: Leaves) -> None:
        with self.lockstep.oracle():
            tensors = {name: local(each) for name, each in tensors.items()}
            for name, values in self.head.meet_edge(edge, tensors).items():
                tensors[name].data.copy_(values)  # in place, so that the graph and all aliases stay as they are

    def _with_own_gradients(self, call: ModuleCall, inputs: Leaves, args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns the arguments as views, whose gradients are this call's alone and not a sum over all users."""
        views = {
            id(each): each.view_as(each)
            for each in (*args, *kwargs.values())
            if (type(each) is torch.Tensor or is_sharded(each))
            and each.requires_grad
            and torch.is_grad_enabled()
            and _is_comparable(local(each))
        }
        for name, tensor in inputs.items():
            if id(tensor) in views:
                self._await_gradient(Edge(call, True, GRADIENT + name), views[id(tensor)])
        return tuple(views.get(id(each), each) for each in args), {k: views.get(id(v), v) for k, v in kwargs.items()}

    def _await_gradient(self, edge: Edge, tensor: torch.Tensor) -> None:
        if tensor.grad_fn is None:
            return
        # A tensor is often the output of a module and of its parents too. Its gradient meets the outermost first.
        key = (tensor.grad_fn, tensor.output_nr)
        if key not in self._waiting:
            self._waiting[key] = []
            tensor.register_hook(partial(self._meet_backward, self._waiting[key]))
        self._waiting[key].insert(0, edge)

    @untraced
    def _meet_backward(self, edges: list[Edge], gradient: torch.Tensor | None) -> torch.Tensor | None:
        self._waiting.clear()
        if gradient is None or not _is_comparable(gradient) or torch.is_grad_enabled():
            return None
        with self.lockstep.oracle():
            for edge in edges:
                if (
                    values := self.head.meet_edge(edge, {edge.gradient: local(gradient)}).get(edge.gradient)
                ) is not None:
                    local(
                        gradient := gradient.clone() if is_sharded(gradient) else torch.empty_like(local(gradient))
                    ).copy_(values)
                inside = edge.call.caller if edge.is_result else edge.call
                self.place = (BACKWARD, inside.site if inside else OUTSIDE)
        return gradient

    def _name(self, module: torch.nn.Module) -> str:
        if module not in self._names:
            holders = (model for model in map(unwrapped, self.lockstep.known_models) if module in modules_of(model))
            root = next(holders, module)
            is_main = has_weights(root) and self.root not in self._names.values() and not self.stack
            label = type(root).__name__
            if self.stack:  # made on the spot, or kept out of torch's sight
                label = f"{self.stack[-1].site}.({label})"
            elif is_main:
                self.root = label = label if "model" in root._modules else "model"
            for name, part in root.named_modules():
                name = uncompiled_name(name)
                self._names.setdefault(part, name if is_main and name else f"{label}.{name}".rstrip("."))
            if self.lockstep.notes_settings:
                with self.lockstep.oracle():
                    self._find_counterparts(root)
        return self._names[module]

    def _find_counterparts(self, root: torch.nn.Module) -> None:
        """Finds the reference's name for each module by its weights. One without any goes by its parent's."""
        weights, theirs = weight_sums(root), self.head.tape.modules
        for name, part in root.named_modules():
            site, prefix = self._names[part], f"{uncompiled_name(name)}.".lstrip(".")
            own = [each for weight, each in weights.items() if weight.startswith(prefix)]
            sums = self.sums[site] = (
                sum(each[0] for each in own),
                sum(each[1] for each in own),
                sum(each[2] for each in own),
            )
            parent, _, last = site.rpartition(".")
            alike = [each for each, other in theirs.items() if sums[0] and are_same_weights(sums, other)]
            beside = f"{self.renamed.get(parent, parent)}.{last}".lstrip(".")
            if theirs is self.sums or site in alike or part is root:
                continue
            # Norms start out alike, so among several the nearest to its parent's counterpart is meant.
            free = [
                each
                for each in alike
                if each not in self.renamed.values()
                and each not in self.sums
                and each.startswith(self.renamed.get(parent, parent))
            ]
            if (
                found := beside if beside in alike or (not sums[0] and beside in theirs) else next(iter(free), site)
            ) != site:
                self.renamed[site] = found


def _tensors(value: Any, root: str) -> Leaves:
    return {name: leaf for name, leaf in named_tensors(value, root).items() if _is_comparable(leaf)}


def _is_comparable(tensor: torch.Tensor) -> bool:
    """Tells whether a tensor, or this rank's shard of it, can be compared. One term of a sum over ranks cannot."""
    if any(each.is_partial() for each in getattr(tensor, "placements", ())):
        return False
    tensor = local(tensor)
    is_stored = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    return type(tensor) is torch.Tensor and is_stored and tensor.numel() > 0
