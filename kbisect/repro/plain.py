"""A captured call as a person would write it: the kernel's source, a constructor, seeded inputs and an assertion."""

import inspect
import itertools
import os
import re
import textwrap
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kbisect.execution.calls import Call
from kbisect.execution.trouble import may_fail, users_failure
from kbisect.model.places import is_user_file
from kbisect.model.trial import SIDE_EFFECT, Cause
from kbisect.oracle.layouts import layout_in_words
from kbisect.oracle.leaves import GRADIENT, leaf_name, leaves_with_paths, pytree
from kbisect.oracle.parts import modules_of, parameters_of
from kbisect.oracle.reference import Reference
from kbisect.oracle.tolerance import Calibrated, Criteria, Fixed
from kbisect.repro.call import SHOW_UNWRITTEN, as_one_rank, tensor_names
from kbisect.repro.script import Script, path_literal
from kbisect.repro.source import InexpressibleError, SourceWriter, excerpt

_MOST_LITERALS = 64
_TAKEN = {"module", "expected", "actual", "cotangent", "leaves", "torch", "sys"}
_FOLLOWING = """\
# The above is a copy, so this runs without {name}. Once that file has been edited, its own kernel is tested.
source = Path({file})
if source.exists() and zlib.crc32(source.read_bytes()) != {checksum}:
    sys.path.insert(0, str(source.parent))
    kept = [
        each
        for each in ast.parse(source.read_bytes()).body
        if {is_kept}
    ]
    exec(compile(ast.Module(kept, []), source, "exec"))"""
_DECLARES_NO_HUNT = (
    'isinstance(each, ast.FunctionDef) or not re.search(r"^hunt\\b|kbisect|__main__", ast.unparse(each))'
)
_ONLY_DEFINES = "isinstance(each, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef) or {names}"


def plain_scripts(call: Call, criteria: Criteria, signature: str, is_script: bool) -> Iterator[Script]:
    """Yields a script with random values, and then one with the call's own, if those are few."""
    kernel = call.replacement
    if not inspect.isfunction(kernel) or not kernel.__qualname__.isidentifier() or signature == SIDE_EFFECT:
        return
    if any(map(layout_in_words, call.incoming.values())):
        return
    if not is_user_file(file := inspect.unwrap(kernel).__code__.co_filename) or not os.path.isfile(file):
        return
    for is_literal in (False, True):
        with suppress(InexpressibleError):
            yield _Writer(call, file, is_literal).script(criteria, signature, is_script)


class _Writer(SourceWriter):
    def __init__(self, call: Call, file: str, is_literal: bool) -> None:
        super().__init__(tensor_names(call), file, stands_in=False)
        self.call, self.file, self.is_literal = call, file, is_literal
        self.copied = {call.replacement.__name__}
        self.variables: dict[str, str] = {}  # by the oracle's name for the tensor
        self.lines = ["torch.manual_seed(0)"]

    def saved(self, name: str, tensor: torch.Tensor) -> str:
        if name not in self.variables:
            wanted = self.call.names.get(name, "x")
            names = (f"{wanted if wanted.isidentifier() else 'x'}{number or ''}" for number in itertools.count())
            self.variables[name] = next(each for each in names if each not in {*_TAKEN, *self.variables.values()})
            gradient = ".requires_grad_()" if self.call.backward and tensor.requires_grad else ""
            self.lines.append(f"{self.variables[name]} = {self._values(tensor)}{gradient}")
        return self.variables[name]

    def name_of(self, thing: Any) -> str:
        with suppress(TypeError, OSError):
            is_own = getattr(thing, "__code__", None) and thing.__code__.co_filename == self.file
            if (is_own or inspect.getsourcefile(thing) == self.file) and thing.__qualname__.isidentifier():
                self.copied.add(thing.__name__)
                return str(thing.__name__)
        return super().name_of(thing)

    def script(self, criteria: Criteria, signature: str, is_script: bool) -> Script:
        call, kernel = self.call, self.call.replacement.__name__
        if call.module is not None:
            self._construct(call.module)
        given = self.arguments(call.args, call.kwargs)
        original = "module" if call.module is not None else self.name_of(call.original)
        if self.rebuilds or self.local_imports:
            raise InexpressibleError
        # The copy runs outside the private view of the files, and a script's own calls may open those or read argv.
        copy = excerpt(self.file, self.copied, may_call=not is_script)
        if copy.names & {*_TAKEN - {"torch", "sys"}, "source", "kept", *self.variables.values()}:
            raise InexpressibleError
        imports = list({*self.imports, *copy.imports})
        scope = [f"with torch.autocast({call.device_type!r}, {call.autocast}):"] if call.autocast else []

        def body(tested: str, checks: list[str]) -> list[str]:
            calls = [f"expected = {original}({given})", f"actual = {tested}"]
            return [*self.lines, *scope, *(f"    {line}" if scope else line for line in calls), *checks]

        made: dict[str, Any] = {"__name__": "repro"}
        preparing = Script("", imports=imports, definitions=copy.definitions, body=self.lines)
        try:
            exec(preparing.render(has_exit_codes=False), made)
            checks = self._checks(made, given, criteria, signature)
            exec("\n".join(body(f"{original}({given})", checks)), made)  # the original must pass against itself
        except Exception as error:
            users_failure(error)
            raise InexpressibleError from error
        if call.rank and re.search("rank|world_size", "".join(copy.definitions), re.IGNORECASE):
            self.lines.insert(0, as_one_rank(call.rank))
        if Cause.of(signature) == Cause.NAN:
            self.lines.insert(0, SHOW_UNWRITTEN)
        arguments = given if call.module is None else f"module, {given}".removesuffix(", ")
        lines, path = body(f"{kernel}({arguments})", checks), Path(self.file)
        wanted = f"any(getattr(name, 'id', '') in {sorted(copy.names)} for name in getattr(each, 'targets', []))"
        script = replace(preparing, needs="torch and the kernel's own file", body=lines, assertion="assert_close(")
        script.following = _FOLLOWING.format(
            name=ascii(path.name)[1:-1],
            file=path_literal(self.file),
            checksum=zlib.crc32(path.read_bytes()),
            is_kept=_ONLY_DEFINES.format(names=wanted) if is_script else _DECLARES_NO_HUNT,
        )
        if not is_script and path.stem.isidentifier():
            finding = f"sys.path.insert(0, {path_literal(str(path.parent))})"
            setup = [finding, f"from {path.stem} import {', '.join(sorted(self.copied))}  # noqa: E402"]
            test = [f"def test_{kernel}():", textwrap.indent("\n".join(lines), "    ")]
            script.test = Script(script.needs, imports=list(self.imports), setup=setup, body=test)
        return script

    def _construct(self, module: torch.nn.Module) -> None:
        """Adds the lines that build a module and give it its settings and weights."""
        # Each argument is what the module keeps under that parameter's name, or else one of its weights' sizes.
        choices: dict[str, list[Any]] = {}
        for name, parameter in inspect.signature(type(module)).parameters.items():
            kept = getattr(module, name, parameter.default)
            kept = kept is not None if isinstance(parameter.default, bool) and not isinstance(kept, bool) else kept
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or isinstance(kept, torch.Tensor):
                continue
            if kept is parameter.empty:
                choices[name] = list(dict.fromkeys(size for each in parameters_of(module) for size in each.shape))
            elif repr(kept) != repr(parameter.default):
                choices[name] = [kept]
        for values in itertools.islice(itertools.product(*choices.values()), 64):
            given = dict(zip(choices, values, strict=True))
            with may_fail():
                if _shapes(fresh := type(module)(**given)) == _shapes(module):
                    break
        else:
            raise InexpressibleError
        weight = next(parameters_of(module), torch.empty(0))
        placing = [] if weight.is_cpu else [repr(weight.device.type)]
        placing += [] if weight.dtype == torch.float32 else [str(weight.dtype)]
        line = f"module = {self.name_of(type(module))}({self.arguments((), given)})"
        line += f".to({', '.join(placing)})" if placing else ""
        self.lines.append(line if self.call.backward else f"{line}.requires_grad_(False)")
        self.lines += [] if module.training else ["module.eval()"]
        for name, value in vars(module).items():
            is_setting = type(value) in (bool, int, float, str) and not name.startswith(("_", "training"))
            if is_setting and name.isidentifier() and vars(fresh).get(name) != value:
                self.lines.append(f"module.{name} = {self.of(value)}")
        for name, tensor in module.state_dict().items():
            usual = fresh.state_dict()[name]
            is_plain = usual.unique().numel() == 1 or name not in dict(module.named_parameters())
            if (is_plain or self.is_literal) and not usual.equal(tensor.to(usual)):
                self.lines.append(f"{_attribute(name)}.data = {self._values(tensor)}")

    def _values(self, tensor: torch.Tensor) -> str:
        tensor, usual = tensor.detach(), torch.float32 if tensor.is_floating_point() else torch.int64
        extras = "" if tensor.dtype == usual else f", dtype={tensor.dtype}"
        extras += "" if tensor.is_cpu else f", device={tensor.device.type!r}"
        shape, laid_out = tuple(tensor.shape), ""
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or not tensor.numel():
            raise InexpressibleError
        if not tensor.is_contiguous():
            length = 1 + sum((size - 1) * stride for size, stride in zip(shape, tensor.stride(), strict=True))
            laid_out, shape = f".as_strided({shape}, {tensor.stride()})", (length,)
            tensor = tensor.as_strided(shape, (1,))
        is_ordinary = tensor.is_floating_point() and tensor.numel() > 1 and bool(tensor.isfinite().all())
        if tensor.numel() <= _MOST_LITERALS and (self.is_literal or not is_ordinary):
            return f"torch.tensor({self.of(_rounded(tensor.tolist()))}{extras}){laid_out}"
        if self.is_literal or tensor.dtype == torch.bool or not (is_ordinary or usual == torch.int64):
            raise InexpressibleError
        if not is_ordinary:
            return f"torch.randint({int(tensor.min())}, {int(tensor.max()) + 1}, {shape}{extras}){laid_out}"
        size = float(tensor.double().square().mean().sqrt())
        drawn = f"torch.{'rand' if tensor.min() >= 0 else 'randn'}({', '.join(map(str, shape))}{extras})"
        return drawn + laid_out if 0.1 < size < 10 else f"{drawn}.mul({size:.1g}){laid_out}"

    def _checks(self, made: dict[str, Any], given: str, criteria: Criteria, signature: str) -> list[str]:
        """Returns the assertions, with kbisect's own limits for the values that the script makes."""
        args, kwargs = eval(f"(lambda *args, **kwargs: (args, kwargs))({given})", made)
        call = replace(self.call, module=made.get("module"), args=args, kwargs=kwargs)
        call.original = self.call.original if call.module is None else type(call.module).forward
        if (reference := call.reference(criteria)).observed.finite_share < 1:
            raise InexpressibleError
        with call.copy() as instance:
            returned = call.bound(call.original)(*instance.args, **instance.kwargs)
        if not (outputs := list(leaves_with_paths(returned, tensors_only=True))):
            raise InexpressibleError
        checks = []
        for place, (path, _) in enumerate(outputs):
            actual, limits = f"actual{pytree.keystr(path)}", _limits(reference, [leaf_name("output", path)], criteria)
            check = f"torch.testing.assert_close({actual}, expected{pytree.keystr(path)}, {limits}, check_dtype=False)"
            checks += [f"if {actual} is not None:", f"    {check}"] if place else [check]
        if signature.startswith("wrong_gradient") or (call.backward and not signature.startswith("wrong_result")):
            gradients = [name for name, gradient in reference.observed.gradients.items() if gradient.any()]
            names = [name.removeprefix(GRADIENT) for name in gradients]
            leaves = [self.variables.get(name) or _attribute(name) for name in names]
            root, limits = pytree.keystr(outputs[0][0]), _limits(reference, gradients, criteria)
            checks += [
                f"leaves, cotangent = [{', '.join(leaves)}], torch.randn_like(expected{root})",
                f"expected = torch.autograd.grad(expected{root}, leaves, cotangent)",
                f"actual = torch.autograd.grad(actual{root}, leaves, cotangent, materialize_grads=True)",
                f"torch.testing.assert_close(actual, expected, {limits})",
            ]
        return checks


def _limits(reference: Reference, names: list[str], criteria: Criteria) -> str:
    pairs = [(0.0, 0.0)]
    for name in names:
        match reference.rule(name, reference.observed.leaves[name], criteria):
            case Calibrated(tolerance):
                pairs.append((tolerance.peak * tolerance.scale, tolerance.peak))
            case Fixed(atol, rtol):
                pairs.append((atol, rtol))
    return "atol={:.1e}, rtol={:.1e}".format(*map(max, zip(*pairs, strict=True)))


def _attribute(name: str) -> str:
    return "module" + "".join(f".{part}" if part.isidentifier() else f"._modules[{part!r}]" for part in name.split("."))


def _shapes(module: torch.nn.Module) -> object:
    return {name: each.shape for name, each in module.state_dict().items()}, [type(each) for each in modules_of(module)]


def _rounded(values: Any) -> Any:
    if isinstance(values, list):
        return list(map(_rounded, values))
    return float(f"{values:.6g}") if isinstance(values, float) else values
