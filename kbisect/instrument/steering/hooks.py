"""A hook at each place where the compiler decides. All of those are private to torch, so each is checked for."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

from .. import internals
from ..patches import after_import, patch
from .caches import CACHES
from .decisions import Decider, Decision, Step, current_graph, places_of

# AOTAutograd's optional work. It has no hook but these flags.
AOT_FLAGS = ("cse", "view_replay_for_aliased_outputs", "donated_buffer")
_MOST_RECOMPILES = 1000


def install(decider: Decider, note: Callable[[str], Any]) -> None:
    """Has the decider asked at each place where the compiler decides."""

    def note_missing(name: str) -> None:
        note(f"This torch has no {name}, so the decisions that are made there cannot be named.")

    hooks = _Hooks(decider)
    after_import("torch._dynamo", hooks.dynamo)
    for name, hook in {
        "backend_is_called": hooks.backend,
        "inductor_starts": hooks.inductor,
        "op_is_decomposed": hooks.decomposition,
        "module_pass_runs": hooks.graph_pass,
        "graph_pass_runs": hooks.graph_pass,
        "patterns_are_applied": hooks.patterns,
        "graph_is_compiled": hooks.graph,
        "op_is_lowered": hooks.lowering,
        "fusion_is_weighed": hooks.can_fuse,
        "fusion_is_made": hooks.fuse,
        "reuse_is_weighed": hooks.reuse,
        "subsystem_is_weighed": hooks.subsystem,
    }.items():
        internals.intercept(name, hook, note_missing)  # type: ignore[arg-type]


def distrust_guards() -> None:
    def never_again(make: Callable[..., Any], code: Any, guards: Any, *args: Any, **kwargs: Any) -> Any:
        config: Any = sys.modules["torch._dynamo.config"]
        config.recompile_limit = config.accumulated_recompile_limit = _MOST_RECOMPILES
        given = (lambda _: False, ["kbisect"])
        try:
            guards.root.add_lambda_guard(*given, None)
        except TypeError:  # before torch gave each guard the user's stack
            guards.root.add_lambda_guard(*given)
        return make(code, guards, *args, **kwargs)

    internals.intercept("guards_are_made", never_again)


class _Hooks(threading.local):
    """The hooks, with state that says where in the compiler's pipeline this thread is."""

    direction = ""
    passes = 0  # how many are under way
    matches = 0
    is_checking = False  # a pattern's check is under way, which traces it anew and runs passes on that

    def __init__(self, decider: Decider) -> None:
        self.decider, self.allows = decider, decider.allows

    def _decision(self, step: Step, kind: str = "", name: str = "", nodes: Any = ()) -> Decision:
        places = places_of(node.meta for node in nodes)
        return Decision(int(step), kind, name, current_graph(), self.direction, places)

    @property
    def _pass_step(self) -> Step:
        return Step.LATE_PASS if self.direction else Step.EARLY_PASS

    def dynamo(self, _: Any) -> None:
        if not self.allows(Decision(int(Step.DYNAMO))):
            internals.run_eagerly()

    def backend(self, compile_: Callable[..., Any], output: Any, gm: Any, inputs: Any) -> Any:
        backend = inspect.unwrap(output.compiler_fn)
        name = getattr(backend, "compiler_name", None) or getattr(backend, "__name__", type(backend).__name__)
        code = output.root_tx.f_code
        # Inductor's own steps follow, so its entry only says which function the graph is from.
        is_stock = name == "inductor"
        decision = self._decision(Step.BACKEND) if is_stock else self._decision(Step.BACKEND, "pass", name)
        decision.places = places_of([{"stack_trace": f'File "{code.co_filename}", line {code.co_firstlineno}, in '}])
        decision.is_dynamic = _is_dynamic(gm)
        if not (self.allows(decision) or is_stock):
            return gm.forward
        return compile_(output, gm, inputs)

    def inductor(self, compile_: Callable[..., Any], gm: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        for name, cache in CACHES.items():
            if getattr(sys.modules[cache.config], cache.key):
                self.allows(Decision(int(Step.CACHE), "cache", name))
        if not self.allows(self._decision(Step.AOT)):
            return gm.forward
        config = importlib.import_module("torch._functorch.config")
        flags = [flag for flag in AOT_FLAGS if getattr(config, flag, False)]
        off = {flag: False for flag in flags if not self.allows(self._decision(Step.AOT_PASS, "pass", flag))}
        with config.patch(off):
            if self.allows(self._decision(Step.INDUCTOR)):
                return compile_(gm, inputs, *args, **kwargs)
            run = internals.run_graph
            with config.patch(unlift_effect_tokens=True):
                return internals.aot_autograd(
                    fw_compiler=run,
                    bw_compiler=run,
                    decompositions=internals.decompositions.select_decomp_table(),
                    partition_fn=internals.partition,
                    keep_inference_input_mutations=True,
                )(gm, inputs)

    def decomposition(self, decompose: Callable[..., Any], mode: Any, op: Any, *args: Any) -> Any:
        traceback, table = importlib.import_module("torch.fx.traceback"), getattr(mode, "decomposition_table", None)
        if table is None:
            table = internals.decomposition_table
        # Patterns and lowerings are traced too, and are no part of the user's graph.
        places = op in table and not (self.passes or self.direction) and places_of([traceback.get_current_meta()])
        if not places:
            return decompose(mode, op, *args)
        decision = self._decision(Step.DECOMPOSITION, "decomposition", str(op))
        decision.places = places
        decision.direction = "forward" if internals.backward_task() == -1 else "backward"
        with self.decider.tentatively(decision) as outcome:
            result = decompose(mode, op, *args) if self.allows(decision) else NotImplemented
            outcome.is_void = result is NotImplemented
        return result

    def graph_pass(self, apply: Callable[..., Any], observer: Any, *args: Any) -> Any:
        def lines() -> dict[Any, str]:
            nodes = observer.gm.graph.nodes if self.decider.steering.lists else ()
            return {node: f"{node.target}{node.args}{node.kwargs}" for node in nodes}

        if self.passes:
            return apply(observer, *args)
        decision = self._decision(self._pass_step, "pass", observer.passname)
        with self.decider.tentatively(decision) as outcome, patch(self, "passes", 1):
            before, matches = lines(), self.matches
            result = apply(observer, *args) if self.allows(decision) else None
            after = lines()
            # A pattern is the narrower decision.
            outcome.is_void = self.matches > matches or list(after.values()) == list(before.values())
            outcome.changed = places_of(node.meta for node, line in before.items() if after.get(node) != line)
        return result

    def patterns(self, apply: Callable[..., Any], patterns: Any, *args: Any) -> Any:
        for entries in patterns.patterns.values():
            for entry in entries:
                if getattr(entry.extra_check, "func", None) != self._match:
                    entry.extra_check = functools.partial(self._match, _name_of(entry), entry.extra_check)
        with patch(self, "passes", self.passes + 1):
            return apply(patterns, *args)

    def _match(self, name: str, check: Callable[[Any], Any], match: Any) -> Any:
        with patch(self, "is_checking", True):
            answer = check(match)
        if answer is False or answer is None or self.is_checking:
            return answer
        self.matches += 1
        nodes = sorted(sorted(match.nodes), key=lambda node: _op_of(node) not in name.split("_"))  # its namesake first
        return self.allows(self._decision(self._pass_step, "pattern", name, nodes)) and answer

    def graph(self, compile_: Callable[..., Any], gm: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with patch(self, "direction", "backward" if kwargs.get("is_backward") else "forward"):
            if self.allows(self._decision(Step.GRAPH)):
                return compile_(gm, inputs, *args, **kwargs)
        return internals.run_graph(gm, inputs)

    def lowering(self, lower: Callable[..., Any], graph: Any, op: Any, args: Any, kwargs: Any) -> Any:
        lowering = internals.lowerings
        if not isinstance(op, internals.OpOverload) or op in lowering.fallbacks or not self.direction:
            return lower(graph, op, args, kwargs)
        if op in lowering.lowerings:
            is_lowered = self.allows(self._decision(Step.LOWERING, "lowering", str(op), [graph.current_node]))
        else:  # it falls back anyway, unless Inductor counts on a decomposition that has been turned off
            is_lowered = not (self.decider.steering.steers and op in internals.decompositions.decompositions)
        if not is_lowered:
            try:
                return lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
            except Exception:
                if op not in lowering.lowerings:
                    raise
        return lower(graph, op, args, kwargs)

    def can_fuse(self, can_fuse: Callable[..., Any], scheduler: Any, *nodes: Any, **kwargs: Any) -> Any:
        # Asked first, since a yes may reorder loops. Far more fusions are weighed than made, so these are not listed.
        if self.decider.steering.steers and not self.allows(self._fusion(*nodes[:2])):
            return False
        return can_fuse(scheduler, *nodes, **kwargs)

    def fuse(self, fuse: Callable[..., Any], scheduler: Any, *nodes: Any) -> Any:
        self.allows(self._fusion(*nodes[:2]))
        return fuse(scheduler, *nodes)

    def _fusion(self, first: Any, second: Any) -> Decision:
        sides = [[node.node for node in each.get_nodes() if node.node is not None] for each in (first, second)]
        name = "fusion of {} with {}".format(*map(_ops_in, sides))
        buffers = sides[0] + sides[1]
        return self._decision(Step.FUSION, "fusion", name, _last_ops(buffers) + _origins(buffers))

    def reuse(self, can_reuse: Callable[..., Any], wrapper: Any, buffer: Any, *args: Any) -> Any:
        buffers = [getattr(buffer, "node", None) or buffer]
        name = f"reuse of the buffer of {_ops_in(buffers)}"
        return can_reuse(wrapper, buffer, *args) and self.allows(
            self._decision(Step.CODEGEN, "codegen", name, _origins(buffers)[::-1])
        )

    def subsystem(self, is_off: Callable[..., Any], backend: str, subsystem: str, *args: Any) -> Any:
        if subsystem == "cudagraphs":
            return not self.allows(self._decision(Step.CODEGEN, "codegen", subsystem))
        return is_off(backend, subsystem, *args)


def _origins(buffers: list[Any]) -> list[Any]:
    nodes = {node for buffer in buffers for node in getattr(buffer, "origins", ())}
    return sorted(nodes, key=lambda node: node._sort_key)


def _last_ops(buffers: list[Any]) -> list[Any]:
    return [node for buffer in buffers for node in _origins([buffer])[-1:]]


def _op_of(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.op)).partition(".")[0]


def _ops_in(buffers: list[Any]) -> str:
    return "+".join(dict.fromkeys(map(_op_of, _last_ops(buffers)))) or "?"


def _name_of(entry: Any) -> str:
    named = getattr(entry, "handler", None)
    if named is None and inspect.isfunction(entry.extra_check):
        named = inspect.getclosurevars(entry.extra_check).nonlocals.get("search_fn")
    return str(getattr(entry, "pattern_name", None) or getattr(named, "__name__", type(entry).__name__))


def _is_dynamic(gm: Any) -> bool:
    symbols = importlib.import_module("torch.fx.experimental.symbolic_shapes").free_symbols
    torch = sys.modules["torch"]
    values = (node.meta.get("example_value") for node in gm.graph.nodes)
    return any(symbols(each) for each in values if isinstance(each, (torch.Tensor, torch.SymInt, torch.SymFloat)))
