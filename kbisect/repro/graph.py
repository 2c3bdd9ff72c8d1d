"""A form of a captured graph as a script that needs torch alone, and compares eager with compiled."""

import builtins
import keyword
import math
import re
from collections import Counter
from typing import Any

import torch

from kbisect.instrument.steering.capture import NAME, NUMBER
from kbisect.model.sections import GraphForm
from kbisect.oracle.layouts import dims_by_stride, layout_in_words
from kbisect.repro.script import Script, comparison

_NAMES, _NUMBERS = re.compile(f"{NAME}(.*?){NAME}"), re.compile(f"{NUMBER}(.*?){NUMBER}")
_NOISE = re.compile(r"^[lg]_|self_|modules_|parameters_|buffers_|_+$")
_TAKEN = {"torch", "sys", "math", "operator", "f", "run", "saved", "output", "outputs", "results", "gradients"}
_MOST_IN_A_LITERAL = 32
# By the size of the narrowest floating-point type: the usual tolerance, and the one for a faint fault.
_TOLERANCES = {1: (0.5, 0.2), 2: (5e-2, 1e-2), 4: (1e-3, 1e-5), 8: (1e-7, 1e-11)}
Kept = dict[str, Any]  # a tensor, its device and whether it requires a gradient


class Graph:
    def __init__(self, saved: dict[str, Any]) -> None:
        self.calls = [call["values"] for call in saved["calls"]]
        self.mutating = {name for call in saved["calls"] for name in call["mutating"]}
        self.ops = [line for line in saved["lines"] if line["code"]]
        self.order = [line["name"] for line in saved["lines"]]
        self.numbers = {op["name"]: number for number, op in enumerate(self.ops)}
        self.backend, self.autocast = saved["backend"], saved["autocast"]
        self.flags: list[str] = saved["flags"]
        if saved["precision"] != "highest":
            self.flags.append(f"torch.set_float32_matmul_precision({saved['precision']!r})")

    @staticmethod
    def reads(op: dict[str, Any]) -> list[str]:
        return _NAMES.findall(op["code"])


class GraphScript:
    """The script for one form of a graph. An op that is left out becomes an input, with the value that it had."""

    def __init__(self, graph: Graph, form: GraphForm, resizes_numbers: bool) -> None:
        self._graph, self._form, self._resized = graph, form, dict(form.sizes)
        self._calls = graph.calls if form.calls == "all" else graph.calls[-1:]
        ops = [graph.ops[number] for number in form.ops]
        made, read = [op["name"] for op in ops], {name for op in ops for name in graph.reads(op)}
        self.input_names = [name for name in graph.order if name in read and name not in made]
        self._names = _readable([*self.input_names, *made])
        self._mutates = bool(graph.mutating.intersection(made))
        self.saved: dict[str, torch.Tensor] = {}
        last = self._calls[-1]
        returned = [op["name"] for op in ops if op["is_returned"] or op["name"] not in read | graph.mutating]
        self._returned = [name for name in returned if last[name] is not None]
        given = [each for call in self._calls for name in self.input_names for each in _tensors(call[name])]
        self.sizes = sorted({size for each in given for size in each["tensor"].shape if size > 1})
        shares_memory = any(map(self._shared_memories, self._calls))
        self.has_layouts = shares_memory or any(layout_in_words(each["tensor"]) for each in given)
        flowing = [*given, *(each for name in made for each in _tensors(last[name]))]
        widths = [each["tensor"].dtype.itemsize for each in flowing if each["tensor"].is_floating_point()]
        self._tolerance = _TOLERANCES[min(widths, default=4)][form.is_strict]

        def line(op: dict[str, Any]) -> str:
            code = _NUMBERS.sub(
                lambda found: str(self._size(int(found[1])) if resizes_numbers else found[1]), op["code"]
            )
            code = _NAMES.sub(lambda found: self._names[found[1]], code)
            is_used = op["name"] in read or op["name"] in self._returned
            return f"{self._names[op['name']]} = {code}" if is_used else code

        body = [*map(line, ops), f"return {self._listed(self._returned) or None}"]
        self.function = "\n    ".join([f"def f({self._listed(self.input_names)}):", *body])
        self.preparing, self.judging = self._preparing(), self._judging()
        self.text = self.preparing + self.judging

    def _listed(self, names: list[str]) -> str:
        return ", ".join(self._names[name] for name in names)

    def _size(self, size: int) -> int:
        return self._resized.get(size, size)

    def _preparing(self) -> str:
        run = ["def run(f):", "torch.manual_seed(0)", "results = []"]
        for call in self._calls:
            run += self._call(call)
        body = self.function + "\n\n\n" + "\n    ".join([*run, "return results"])
        configs = {found[0] for flag in self._form.flags if (found := re.match(r"torch\.\w+\.config", flag))}
        setup = [*self._form.flags, *self._form.workaround]
        setup += ['saved = torch.load(__file__.removesuffix(".py") + ".tensors.pt")'] if self.saved else []
        imports = [f"import {each}" for each in ("sys", "torch", *configs)]
        script = Script("", imports=imports, setup=setup, definitions=[body], body=["expected = run(f)"])
        return script.render(has_exit_codes=False)

    def _judging(self) -> str:
        options = "" if self._graph.backend == "inductor" else f", backend={self._graph.backend!r}"
        options += ", dynamic=True" if self._form.is_dynamic else ""
        tolerance = f"rtol={self._tolerance:g}, atol={self._tolerance:g}"
        return "\n".join([*comparison(f"run(torch.compile(f{options}))", tolerance), ""])

    def _call(self, values: dict[str, Any]) -> list[str]:
        lines, memories = [], self._shared_memories(values) if self._form.has_layouts else {}
        sources = [name for name in self.input_names if self._needs_gradient(values[name])]
        for memory, names in memories.items():
            lines.append(f"{memory} = {self._memory(names[0], [values[name] for name in names])}")
        for name in self.input_names:
            memory = next((each for each, names in memories.items() if name in names), "")
            text = self._view_of(memory, values[name]) if memory else self._value(name, values[name])
            lines.append(f"{self._names[name]} = {text}{'.requires_grad_()' if name in sources else ''}")
        cloned = sources if self._mutates else []  # autograd forbids a write to a leaf
        arguments = [self._names[name] + (".clone()" if name in cloned else "") for name in self.input_names]
        call = f"output = f({', '.join(arguments)})"
        lines += [f"with {', '.join(self._graph.autocast)}:", f"    {call}"] if self._graph.autocast else [call]
        seen = ["output"] if self._returned else []
        seen += [self._names[name] for name in self.input_names if self._mutates and _tensors(values[name])]
        roots = [place for place, name in enumerate(self._returned) if self._needs_gradient(values[name])]
        if sources and roots:
            outputs = ["output"] if len(self._returned) == 1 else [f"output[{place}]" for place in roots]
            loss = " + ".join(f"({each} * torch.randn({each}.shape).to({each})).sum()" for each in outputs)
            lines.append(f"gradients = torch.autograd.grad({loss}, [{self._listed(sources)}], allow_unused=True)")
            seen.append("gradients")
        return [*lines, f"results += [{', '.join(seen)}]"]

    def _needs_gradient(self, value: Any) -> bool:
        return self._form.has_backward and isinstance(value, dict) and value["requires_grad"]

    def _shared_memories(self, values: dict[str, Any]) -> dict[str, list[str]]:
        """Returns each group of inputs that share a storage, by the variable that holds it in the script."""
        groups: dict[object, list[str]] = {}
        for name in self.input_names:
            if isinstance(values[name], dict) and not (tensor := values[name]["tensor"]).is_meta and tensor.numel():
                groups.setdefault((tensor.untyped_storage().data_ptr(), tensor.dtype), []).append(name)
        shared = (names for names in groups.values() if len(names) > 1)
        return {f"memory{number or ''}": names for number, names in enumerate(shared)}

    def _value(self, name: str, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(self._value(name, each) for each in value)}]"
        if value is None:
            raise ValueError(f"{name} is of a kind that cannot be written down")
        if not isinstance(value, dict):
            return repr(self._size(value) if type(value) is int else value)
        tensor = value["tensor"][tuple(slice(self._size(size)) for size in value["tensor"].shape)]
        layout = layout_in_words(value["tensor"]) if self._form.has_layouts else ""
        if layout == "transposed":
            order = dims_by_stride(value["tensor"])[::-1]
            back = ", ".join(str(order.index(dim)) for dim in range(len(order)))
            return f"{self._tensor(name, tensor.permute(order), value)}.permute({back})"
        return self._view_of(self._memory(name, [value]), value) if layout else self._tensor(name, tensor, value)

    def _memory(self, name: str, views: list[Kept]) -> str:
        def end(tensor: torch.Tensor) -> int:
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            return int(tensor.storage_offset()) + 1 + sum((self._size(size) - 1) * stride for size, stride in steps)

        length = max(end(each["tensor"]) for each in views)
        return self._tensor(name, views[0]["tensor"].as_strided((length,), (1,), 0), views[0])

    def _view_of(self, memory: str, value: Kept) -> str:
        tensor = value["tensor"]
        offset = f", {tensor.storage_offset()}" if tensor.storage_offset() else ""
        return f"{memory}.as_strided({tuple(map(self._size, tensor.shape))}, {tensor.stride()}{offset})"

    def _tensor(self, name: str, values: torch.Tensor, about: Kept) -> str:
        """Returns an expression that makes a contiguous tensor, with these values or with random ones like them."""
        shape, is_known = tuple(values.shape), not values.is_meta and values.numel() > 0
        device = "" if about["device"] == "cpu" else f", device={about['device']!r}"
        how = device if values.dtype in (torch.float32, torch.int64, torch.bool) else f", dtype={values.dtype}{device}"
        if is_known and (self._form.real is None or name in self._form.real):
            if len({_literal(each) for each in values.flatten()[:99].tolist()}) == 1 and _is_constant(values):
                return f"torch.full({shape}, {_literal(values.flatten()[0].item())}{how})"
            if values.numel() <= _MOST_IN_A_LITERAL:
                return f"torch.tensor({_literal(values.tolist())}{how})"
            self.saved[key := f"{self._names[name]} {len(self.saved)}"] = values.contiguous().clone()
            return f"saved[{key!r}].to({about['device']!r}, copy=True)"
        if values.dtype == torch.bool:
            return f"(torch.rand({shape}{device}) < 0.5)"
        if not (values.is_floating_point() or values.is_complex()):
            low, high = (int(values.min()), int(values.max()) + 1) if is_known else (0, 1)
            # They may be indices into an axis that has been cut.
            high = min([high, *(new for old, new in self._resized.items() if low < new and high <= old)])
            return f"torch.randint({low}, {high}, {shape}{how})"
        is_positive = is_known and values.is_floating_point() and values.numel() > 8 and bool((values >= 0).all())
        return f"torch.{'rand' if is_positive else 'randn'}({', '.join(map(str, shape)) or '()'}{how})"


def _is_constant(values: torch.Tensor) -> bool:
    return bool((values == values.flatten()[0]).all() or values.isnan().all())


def _tensors(value: Any) -> list[Kept]:
    if isinstance(value, list | tuple):
        return [each for item in value for each in _tensors(item)]
    return [value] if isinstance(value, dict) else []


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return "torch.nan" if math.isnan(value) else "-torch.inf" if value < 0 else "torch.inf"
    return repr(value)


def _readable(names: list[str]) -> dict[str, str]:
    """Returns a short name for each of Dynamo's, which give a weight's whole path and number each use of an op."""
    counts: Counter[str] = Counter()
    readable = {}
    for name in names:
        words = [word for word in _NOISE.sub("", name).split("_") if word and not word.isdigit()]
        short = "_".join(words[-3:]) or "x"
        is_taken = short in _TAKEN or short.startswith("memory") or keyword.iskeyword(short) or short in dir(builtins)
        counts[short] += 1
        readable[name] = f"{short}_{counts[short]}" if is_taken or counts[short] > 1 else short
    return readable
