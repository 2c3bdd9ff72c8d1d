"""A captured call as a script that needs torch and the kernel's own file."""

import inspect
import os
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import keystr

from kbisect.analyses.shrink.capture import Captured
from kbisect.execution.calls import Call
from kbisect.execution.observing import cotangents_for
from kbisect.execution.python_source import REBUILD, InexpressibleError, Source, module_of
from kbisect.model.changes import Patch, Replace
from kbisect.model.options import Options
from kbisect.model.places import is_user_file
from kbisect.model.scripts import Framing, Script
from kbisect.model.trial import SIDE_EFFECT
from kbisect.oracle.leaves import leaf_name, leaves_with_paths
from kbisect.oracle.observed import GRADIENT
from kbisect.oracle.reference import Reference
from kbisect.oracle.rules import Calibrated, Criteria, Fixed

_CHECK = """
def check(name, actual, scale, peak, rms):
    # An error is a difference over (the expected size + scale). The limits are kbisect's own for this call.
    expected = saved[f"expected {name}"]
    if not torch.is_tensor(actual) or actual.shape != expected.shape:
        sys.exit(f"Wrong: {name} is {getattr(actual, 'shape', actual)}; expected {expected.shape}")
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    wide = expected.cdouble()
    errors = ((actual.cdouble() - wide).abs() / (wide.abs() + scale)).masked_fill(same, 0)
    if not (same.all() or (errors.max() <= peak and errors.square().mean().sqrt() <= rms)):
        sys.exit(f"Wrong: {name} is\\n{actual}\\nexpected\\n{expected}")
"""
_WITH_PRIVATE_FILES = """
try:
    from kbisect import protect_files
except ImportError:  # then whatever the script writes before its first call of a model is written for real
    os.chdir({cwd!r})
else:
    protect_files({cwd!r}{options})"""
_UNTIL_THE_MODEL_RUNS = """\
class Started(BaseException):
    pass


def stop(module, _):
    if any(True for _ in module.parameters()):
        raise Started(module)


# The script is run until it first calls a model. By then it has made its swaps.
sys.argv = {argv!r}
sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
repro = sys.modules["__main__"]  # or it would be collected
script = sys.modules["__main__"] = types.ModuleType("__main__")
script.__file__ = os.path.abspath(sys.argv[0])
with torch.nn.modules.module.register_module_forward_pre_hook(stop):
    try:
        exec(compile(Path(sys.argv[0]).read_bytes(), script.__file__, "exec"), vars(script))
    except Started as started:
        model = getattr(started.args[0], "_orig_mod", started.args[0])
"""
_WITHOUT_KBISECT = """\
sys.modules["kbisect"] = Mock(  # the kernel's file also declares a hunt
    spec=["Flag", "Env", "Toggle", "Patcher", "UsageError"],
    Hunt=lambda model=None, inputs=None, changes=(), **_: Mock(changes=list(changes)),
    Replace=lambda target, fn, name=None: Mock(fn=fn),
    Patch=lambda dotted_name, value, name=None: Mock(value=value),
)"""


def call_scripts(
    captured: Captured, criteria: Criteria, hunt_file: str, stem: Path, signature: str, framing: Framing
) -> list[Script]:
    """The leaner first. Only running them shows which will do."""
    call = captured.call
    scripts: list[Script] = []
    reference = call.expected()
    if criteria.is_calibrated:
        call.calibrate(reference)
    for stands_in in (True, False):
        with suppress(InexpressibleError):
            names = {id(tensor): name for name, tensor in reversed(call.tensors.items())}
            source = Source(names, _file_of(call.replacement), stands_in)
            kernel = _kernel(captured, source, hunt_file)
            text = _script(source, _body(call, kernel, source, reference, criteria, signature), stands_in, framing)
            torch.save(source.tensors, tensors := f"{stem}-{len(scripts)}.pt")
            needs = "torch and the kernel's own file" if stands_in else "the kernel and the model's classes"
            scripts.append(Script(text, needs, tensors))
    return scripts


def script_call_scripts(
    captures: list[Captured],
    criteria: Criteria,
    argv: list[str] | None,
    options: Options,
    stem: Path,
    signature: str,
    framing: Framing,
) -> list[Script]:
    """The kernel lives in a script, which is run as far as its first call of a model."""
    scripts: list[Script] = []
    allowed = {"allow_writes": options.allow_writes, "allow_uploads": options.allow_uploads}
    keywords = "".join(f", {name}={value!r}" for name, value in allowed.items() if value)
    protecting = _WITH_PRIVATE_FILES.format(cwd=os.getcwd(), options=keywords)
    framing = replace(framing, before_torch=[*framing.before_torch, protecting])
    for captured in captures if argv else []:
        call, what = captured.call, captured.change.partition("@")[2]
        reference = call.expected()
        if criteria.is_calibrated:
            call.calibrate(reference)
        source = Source({id(tensor): name for name, tensor in reversed(call.tensors.items())}, "", stands_in=True)
        with suppress(InexpressibleError):
            parts = what.split(".")
            if not all(part.isidentifier() or part.isdigit() for part in parts) or parts[0] in sys.modules:
                path, bracket, key = what.partition("[")
                source.imports.add("import pkgutil")
                body = _body(
                    call, f"pkgutil.resolve_name({path!r}){bracket}{key}", source, reference, criteria, signature
                )
            elif call.module is None:
                source.imports.add("from operator import attrgetter")
                body = _body(call, f"attrgetter({what!r})(model)", source, reference, criteria, signature)
            else:
                given = [
                    f"module = model.get_submodule({what if what != 'model' else ''!r})"
                    + f".train({call.module.training})"
                ]
                tensors = [*call.module.named_parameters(), *call.module.named_buffers()]
                given += [f"attrgetter({name!r})(module).data = {source.of(tensor)}.data" for name, tensor in tensors]
                source.imports.add("from operator import attrgetter")
                body = _body(call, "module", source, reference, criteria, signature, given)
            source.imports |= {"import os", "import types"}
            assert argv is not None
            starting = _UNTIL_THE_MODEL_RUNS.format(argv=argv)
            torch.save(source.tensors, tensors_file := f"{stem}-{len(scripts)}.pt")
            scripts.append(
                Script(
                    _script(source, [starting, *body], False, framing), "the script, up to its first call", tensors_file
                )
            )
    return scripts


def _file_of(function: Any) -> str:
    if path := getattr(function, "defined_in", None):
        return str(path)
    inner = inspect.unwrap(getattr(function, "func", function))
    return getattr(sys.modules.get(getattr(inner, "__module__", "")), "__file__", None) or ""


def _kernel(captured: Captured, source: Source, hunt_file: str) -> str:
    function: Any = captured.call.replacement
    if path := getattr(function, "defined_in", None):
        source.folders += function.search_path
        return f"{source.file_name(str(path), '')}.{function.__name__}"
    with suppress(InexpressibleError):
        if inspect.isroutine(function) or hasattr(function, "func"):
            return source.of(function)
    # A lambda or a closure has no name, but the hunt lists it.
    module = module_of(hunt_file)
    for index, change in enumerate(getattr(getattr(module, "hunt", None), "changes", ())):
        if isinstance(change, Patch) and change.id == captured.change:
            return f"{source.module_name(module)}.hunt.changes[{index}].value"
        if isinstance(change, Replace) and captured.change.startswith(f"{change.kernel}@"):
            return f"{source.module_name(module)}.hunt.changes[{index}].fn"
    raise InexpressibleError


def _body(
    call: Call,
    kernel: str,
    source: Source,
    reference: Reference,
    criteria: Criteria,
    signature: str,
    module: list[str] | None = None,
) -> list[str]:
    """`module` are lines that get hold of a live module, which is then the kernel."""
    inputs = {name: tensor for name, tensor in call.tensors.items() if name.startswith("input")}
    lines = [
        f"# {ascii(name)[1:-1]}: {x.dtype}, shape {tuple(x.shape)}, strides {x.stride()}" for name, x in inputs.items()
    ]
    arguments = source.arguments(call.args, call.kwargs)
    lines += module or []
    if call.module is not None and not module:
        lines.append(f"module = {source.of(call.module)}")
        arguments = f"module, {arguments}".removesuffix(", ")
    for name, tensor in inputs.items():
        if call.backward and tensor.requires_grad and tensor.is_contiguous():  # autograd forbids a write to a leaf
            arguments = arguments.replace(f"saved[{name!r}]", f"saved[{name!r}].clone()")
    if reference.observed.draws:
        for owner, state in zip(("torch", "torch.cuda"), call.generators, strict=False):
            lines.append(f"{owner}.set_rng_state({source.saved(f'random state of {owner}', state)})")
    if "NaN" in signature:
        lines.append("torch.use_deterministic_algorithms(True, warn_only=True)  # fills torch.empty with NaN")
    scopes = [f"torch.set_grad_enabled({call.backward})"]
    scopes += [f"torch.autocast({call.device_type!r}, {call.autocast})"] if call.autocast else []
    lines += [f"with {', '.join(scopes)}:", f"    output = {kernel}({arguments})".replace("\n", "\n    ")]
    lines += ["torch.cuda.synchronize()"] if call.device_type == "cuda" else []

    def check(name: str, expression: str) -> str:
        expected = reference.observed.leaves[name]
        source.saved(f"expected {name}", expected.clone())
        match reference.rule(name, expected, criteria):
            case Calibrated(tolerance):
                limits = (tolerance.scale, tolerance.peak, tolerance.rms)
            case Fixed(atol, rtol):
                limits = (atol / (rtol or 1e-12), rtol or 1e-12, rtol or 1e-12)
            case _:
                limits = (1, 0, 0)
        return "check({!r}, {}, scale={:.4g}, peak={:.4g}, rms={:.4g})".format(name, expression, *limits)

    autocast = torch.autocast(call.device_type, call.autocast, enabled=call.autocast is not None)
    with call.copy() as instance, torch.set_grad_enabled(call.backward), autocast:
        found = leaves_with_paths(call.bound(call.original)(*instance.args, **instance.kwargs), tensors_only=True)
        outputs = [(leaf_name("output", path), f"output{keystr(path)}", tensor) for path, tensor in found]
    for place, (name, expression, _) in enumerate(outputs):
        is_optional = place and signature != SIDE_EFFECT  # such as the weights of an attention
        lines.append(f"if {expression} is not None:\n    " * bool(is_optional) + check(name, expression))
    if signature == SIDE_EFFECT:
        for name, expression, tensor in outputs:
            lines.append(f"if {expression}.dtype != {tensor.dtype}:\n    sys.exit({f'Wrong: the type of {name}'!r})")
        lines += [check(name, f"saved[{name!r}]") for name in inputs if name in source.tensors]
    if roots := [(name, expression, tensor) for name, expression, tensor in outputs if tensor.requires_grad]:
        drawn = cotangents_for([tensor for _, _, tensor in roots], seed=0)
        saved = [source.saved(f"cotangent of {root[0]}", each) for root, each in zip(roots, drawn, strict=True)]
        lines.append(f"torch.autograd.backward([{', '.join(root[1] for root in roots)}], [{', '.join(saved)}])")
        for name, gradient in reference.observed.gradients.items():
            if (leaf := name.removeprefix(GRADIENT)) in source.tensors and gradient.any():
                is_live = module and not leaf.startswith("input")
                lines.append(
                    check(name, f"module.get_parameter({leaf!r}).grad" if is_live else f"saved[{leaf!r}].grad")
                )
    return lines


def _script(source: Source, body: list[str], stands_in: bool, framing: Framing) -> str:
    imports = {"import sys", "from pathlib import Path", *source.imports}
    setting_up = [f"sys.path.insert(0, {folder!r})" for folder in reversed(source.folders)]
    if stands_in and any(_mentions_kbisect(file) for file in source.local_imports.values()):
        imports.add("from unittest.mock import Mock")
        setting_up.append(_WITHOUT_KBISECT)
    libraries = {line for line in imports if line.split()[1].partition(".")[0] not in sys.stdlib_module_names}
    parts = [
        "\n".join([*sorted(imports - libraries, key=lambda line: (line[0] == "f", line)), *framing.before_torch]),
        "\n".join(["import torch", *sorted(libraries)]),
        "\n".join([*setting_up, *source.local_imports, *framing.after_torch]),
        'saved = torch.load(Path(__file__).with_suffix(".tensors.pt"), weights_only=True)',
        "".join(filter(None, [REBUILD + "\n" if source.rebuilds else "", _CHECK])),
        "\n".join([*framing.before_call, *body]),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _mentions_kbisect(file: str) -> bool:
    return is_user_file(file) and file.endswith(".py") and b"kbisect" in Path(file).read_bytes()
