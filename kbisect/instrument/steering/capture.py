"""Saving one of Dynamo's graphs as lines of Python, with the values that flowed through it in its first calls."""

from __future__ import annotations

import copy
import inspect
import math
import operator
import os
import sys
from contextlib import suppress
from typing import Any

from .. import internals
from .decisions import current_graph, places_of

# In a line, these stand round each whole number and each earlier value's name.
NUMBER, NAME = "\x01", "\x02"
_MOST_CALLS = 3
# Beyond this a tensor is kept without its values.
_MOST_BYTES, _MOST_BYTES_IN_ALL = 64 << 20, 1 << 30
_HOMES = ("torch", "torch.nn.functional", "torch.linalg", "torch.fft", "torch.special", "operator", "math", "builtins")
_CONFIGS = ("_dynamo", "_functorch", "_inductor")


class _Inexpressible(Exception):
    pass


class Capture:
    def __init__(self, graph: str, path: str) -> None:
        self._graph, self._path = graph, path
        self._earlier: list[dict[str, Any]] = []  # the variables that the function's earlier graphs were traced with
        self._room = _MOST_BYTES_IN_ALL

    def compile(self, _: Any, output: Any, gm: Any, inputs: Any) -> Any:
        self._torch = sys.modules["torch"]
        # Without Inductor a function may recompile less often, so each graph stands until a later one is made.
        (frame, _, number), (wanted, _, last) = (each.rpartition("/") for each in (current_graph(), self._graph))
        if frame != wanted or int(number) > int(last):
            return gm.forward
        saved = {"lines": self._lines(gm), "calls": [], **self._settings(output)}
        arguments = {node.name: node.meta["grapharg"] for node in gm.graph.nodes if node.op == "placeholder"}
        scalars = {name: each.pass_arg_as_tensor for name, each in arguments.items()}
        sources = [each.source for each in arguments.values()]
        earlier = [self._arguments(sources, scope) for scope in self._earlier[1 - _MOST_CALLS :]]
        self._earlier.append({"L": {**output.local_scope}, "G": output.global_scope})
        self._latest = gm
        seen: list[object] = []

        def record(args: Any) -> None:
            likeness = [each.shape if getattr(each, "ndim", 0) else repr(each) for each in args]
            if self._latest is gm and likeness not in seen and len(seen) < _MOST_CALLS:
                with self._torch.random.fork_rng(devices=range(self._torch.cuda.is_initialized())):
                    saved["calls"].append(self._values(gm, args, scalars))
                seen.append(likeness)
                self._torch.save(saved, f"{self._path}.{os.getpid()}")
                os.replace(f"{self._path}.{os.getpid()}", self._path)

        def run(*args: Any) -> Any:
            while earlier:
                with suppress(Exception):  # an earlier call need not fit this graph
                    record(earlier.pop(0))
            record(args)
            return gm.forward(*args)

        return run

    def _arguments(self, sources: list[Any], scope: dict[str, Any]) -> list[Any] | None:
        helpers = internals.guard_helpers()
        try:
            return [eval(each.name() if callable(each.name) else each.name, {**helpers, **scope}) for each in sources]
        except Exception:
            return None

    def _settings(self, output: Any) -> dict[str, Any]:
        torch, backend = self._torch, inspect.unwrap(output.compiler_fn)
        flags = []
        for name in _CONFIGS:
            config = sys.modules.get(f"torch.{name}.config")
            given = getattr(backend, "config", {}) if name == "_inductor" else {}
            changed = {key: getattr(config, key) for key in getattr(config, "_config", ()) if _is_set(config, key)}
            flags += [
                f"torch.{name}.config.{key} = {value!r}"
                for key, value in {**changed, **given}.items()
                if isinstance(value, (bool, int, float, type(None))) or (isinstance(value, str) and os.sep not in value)
            ]
        name = getattr(backend, "compiler_name", "inductor")
        devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
        return {
            "flags": flags,
            "backend": name if name in torch.compiler.list_backends(exclude_tags=()) else "inductor",
            "autocast": [f"torch.autocast({device!r}, {torch.get_autocast_dtype(device)})" for device in devices],
            "precision": torch.get_float32_matmul_precision(),
        }

    def _values(self, gm: Any, args: Any, scalars: dict[str, bool]) -> dict[str, Any]:
        """Runs the graph on copies of its arguments. Returns each node's value, and the nodes that mutate."""
        torch, values, mutating = self._torch, {}, list[str]()
        tensors = [each.detach() if isinstance(each, torch.Tensor) else each for each in args]
        shared: dict[int, Any] = {}  # so that views of one memory stay so
        for name, given, tensor in zip(scalars, args, tensors):  # noqa: B905
            is_scalar = scalars[name] and isinstance(tensor, torch.Tensor)
            values[name] = tensor.item() if is_scalar else self._kept(given, shared)
        fresh = copy.deepcopy(tensors)
        for given, tensor in zip(args, fresh):  # noqa: B905
            if getattr(given, "requires_grad", False):
                tensor.requires_grad_()

        def run_node(node: Any) -> Any:
            read = [each for each in map(runner.env.get, node.all_input_nodes) if isinstance(each, torch.Tensor)]
            versions = [0 if each.is_inference() else each._version for each in read]
            value = torch.fx.Interpreter.run_node(runner, node)
            if versions != [0 if each.is_inference() else each._version for each in read]:
                mutating.append(node.name)
            if node.op not in ("placeholder", "output"):
                values[node.name] = torch.fx.node.map_aggregate(value, lambda each: self._kept(each, {}))
            return value

        runner = torch.fx.Interpreter(gm)
        runner.run_node = run_node
        with torch.set_grad_enabled(torch.is_grad_enabled()):  # which the graph may set
            runner.run(*(each.clone() if getattr(each, "requires_grad", False) else each for each in fresh))
        return {"values": values, "mutating": mutating}

    def _kept(self, value: Any, shared: dict[int, Any]) -> Any:
        torch = self._torch
        if not isinstance(value, torch.Tensor):
            return value if isinstance(value, (bool, int, float, str, torch.dtype, torch.device)) else None
        if type(value.detach()) is not torch.Tensor or value.layout != torch.strided:
            return None
        size = value.untyped_storage().nbytes()
        if size <= min(_MOST_BYTES, self._room):
            self._room -= size
            kept = copy.deepcopy(value.detach(), shared)
        else:
            kept = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        return {"tensor": kept, "device": value.device.type, "requires_grad": value.requires_grad}

    def _lines(self, gm: Any) -> list[dict[str, Any]]:
        nodes = list(gm.graph.nodes)
        sizes = {
            str(size): f"{NAME}{node.name}{NAME}.size({dim})"
            for node in reversed(nodes)
            if node.op == "placeholder"
            for dim, size in enumerate(getattr(node.meta.get("example_value"), "shape", ()))
        }
        lines = []
        for node in nodes[:-1]:
            value = node.meta.get("example_value")
            try:
                is_size = node.op == "placeholder" and isinstance(value, self._torch.SymInt)
                code = sizes.get(str(value)) if is_size else self._code(node)
            except _Inexpressible:
                code = None
            is_returned = nodes[-1] in node.users
            place = [list(each) for each in places_of([node.meta])]
            lines.append({"name": node.name, "code": code, "place": place, "is_returned": is_returned})
        return lines

    def _code(self, node: Any) -> str:
        args = [self._text(each) for each in node.args]
        rest = [f"{name}={self._text(each)}" for name, each in node.kwargs.items()]
        if node.op not in ("call_function", "call_method") or _is_a_python_number(node):
            raise _Inexpressible
        if node.op == "call_method":
            return f"{args[0]}.{node.target}({', '.join(args[1:] + rest)})"
        if node.target in (operator.getitem, operator.setitem):
            is_many = isinstance(node.args[1], tuple) and len(node.args[1]) > 1
            index = ", ".join(map(self._index, node.args[1] if is_many else node.args[1:2]))
            return f"{args[0]}[{index}]" + "".join(f" = {value}" for value in args[2:])
        if node.target is getattr and str(node.args[1]).isidentifier():
            return f"{args[0]}.{node.args[1]}"
        name = getattr(node.target, "__name__", "")
        infix = self._torch.fx.graph.magic_methods.get(name) if getattr(operator, name, None) is node.target else None
        if infix:
            operands = [f"({each})" if each.startswith(("-", f"{NUMBER}-")) else each for each in args]
            return str(infix.format(*operands))
        return f"{self._function(node.target)}({', '.join(args + rest)})"

    def _function(self, function: Any) -> str:
        name = getattr(function, "__name__", "")
        if internals.is_op(function):
            return f"torch.ops.{function}"
        for home in (*_HOMES, getattr(function, "__module__", None) or ""):
            for spelling in (name, name.partition("_")[2]):  # torch.linalg.norm calls itself linalg_norm
                if home.partition(".")[0] in _HOMES and getattr(sys.modules.get(home), spelling, None) is function:
                    return f"{home}.{spelling}".replace("builtins.", "")
        raise _Inexpressible

    def _index(self, index: Any) -> str:
        if not isinstance(index, slice):
            return self._text(index)
        parts = ["" if each is None else self._text(each) for each in (index.start, index.stop, index.step)]
        return ":".join(parts if parts[2] else parts[:2])

    def _text(self, value: Any) -> str:
        torch = self._torch
        if isinstance(value, torch.fx.Node):
            return f"{NAME}{(value.args[0] if _is_a_python_number(value) else value).name}{NAME}"
        if isinstance(value, (tuple, list)):
            items = ", ".join(map(self._text, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' if len(value) == 1 else ''})"
        if isinstance(value, slice):
            return f"slice{self._text((value.start, value.stop, value.step))}"
        if type(value) is int:
            return f"{NUMBER}{value}{NUMBER}"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float({str(value)!r})"
        if isinstance(value, torch.device):
            return repr(value.type)
        if value is ...:
            return "..."
        if isinstance(value, (type(None), bool, float, complex, str, torch.dtype, torch.memory_format, torch.layout)):
            return repr(value)
        raise _Inexpressible


def _is_a_python_number(node: Any) -> bool:
    """Returns whether a node unwraps a Python number, which Dynamo hands into a graph as a tensor."""
    given = node.args[0].meta.get("grapharg") if node.target == "item" else None
    return bool(getattr(given, "pass_arg_as_tensor", False))


def _is_set(config: Any, key: str) -> bool:
    entry = config._config[key]
    is_of_the_machine = "cache" in key or "threads" in key
    return not (entry.alias or is_of_the_machine) and getattr(config, key) != entry.default
