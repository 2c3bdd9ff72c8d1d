"""A captured call as a script that runs the kernel on saved tensors."""

import inspect
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from kbisect.execution.calls import Call
from kbisect.execution.checks import SlopeProof
from kbisect.execution.kernels import Kernel
from kbisect.execution.observation import cotangents_for, roots_among
from kbisect.execution.ops import TorchOp
from kbisect.instrument.internals import FAKE_GROUP
from kbisect.model.changes import Patch, Replace
from kbisect.model.options import Options
from kbisect.model.places import is_user_file
from kbisect.model.trial import SIDE_EFFECT, Cause
from kbisect.oracle.leaves import GRADIENT, leaf_name, leaves_with_paths, pytree
from kbisect.oracle.reference import Reference
from kbisect.oracle.tolerance import Calibrated, Criteria, Fixed
from kbisect.repro.script import Script, path_literal
from kbisect.repro.source import REBUILD, InexpressibleError, SourceWriter, module_of

SHOW_UNWRITTEN = "torch.use_deterministic_algorithms(True, warn_only=True)  # fills torch.empty with NaN"
_CHECK = """\
def check(name, actual, scale, peak, rms):
    # An error is a difference over (the expected size + scale). The limits are kbisect's own for this call.
    expected = saved[f"expected {name}"]
    if not torch.is_tensor(actual) or actual.shape != expected.shape:
        sys.exit(f"Wrong: {name} is {getattr(actual, 'shape', actual)}; expected {expected.shape}")
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    wide = expected.cdouble()
    errors = ((actual.cdouble() - wide).abs() / (wide.abs() + scale)).masked_fill(same, 0)
    if not (same.all() or (errors.max() <= peak and errors.square().mean().sqrt() <= rms)):
        sys.exit(f"Wrong: {name} is\\n{actual}\\nexpected\\n{expected}")"""
_WITH_PRIVATE_FILES = """\
try:
    from kbisect import protect_files
except ImportError:  # then whatever the script writes before its first call of a model is written for real
    os.chdir({cwd})
else:
    protect_files({cwd}{options})"""
_UNTIL_THE_MODEL_RUNS = """\
class Started(BaseException):
    pass


def stop(module, _):
    if any(True for _ in module.named_parameters()):
        raise Started(module)


# The script is run until it first calls a model. By then it has made its swaps.
sys.argv = [{argv}]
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
_AS_ONE_RANK = """\
# This process stands for rank {0} of {1}. It has no peers, and its collectives do nothing.
os.environ.update(RANK="{0}", LOCAL_RANK="0", WORLD_SIZE="{1}", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
store = importlib.import_module("{2}").FakeStore()
torch.distributed.init_process_group("fake", rank={0}, world_size={1}, store=store)
torch.distributed.init_process_group = lambda *_, **__: None"""
_ON_ITS_OWN_SHARDS = """\
for _, part in module.named_modules():  # these hooks would talk to other ranks
    part._forward_pre_hooks.clear()
    part._forward_hooks.clear()"""
_SLOPES = """\
def loss_of(given):
    with {autocast}:
        output = {call}
    return {loss}


# Between two points close together, the loss must rise by as much as the gradient says.
loss_of(saved).backward()
rises, said = [], []
for above, below in saved["points"]:
    rises.append((loss_of(saved | {{{input}: above}}) - loss_of(saved | {{{input}: below}})).item())
    said.append(((above.double() - below.double()) * saved[{input}].grad).sum().item())
if not math.dist(rises, said) <= {limit} * max(math.hypot(*rises), math.hypot(*said)):
    sys.exit(f"Wrong: the loss rises by\\n{{rises}}\\nand the gradient says\\n{{said}}")"""
_WITHOUT_KBISECT = """\
sys.modules["kbisect"] = Mock(  # the kernel's file also declares a hunt
    spec=["Flag", "Env", "Toggle", "Patcher", "UsageError"],
    Hunt=lambda model=None, inputs=None, changes=(), **_: Mock(changes=list(changes)),
    Replace=lambda target, fn, name=None: Mock(fn=fn),
    Patch=lambda dotted_name, value, name=None: Mock(value=value),
)"""


def call_scripts(
    call: Call, change: str, criteria: Criteria, signature: str, hunt_file: str, stem: Path
) -> list[Script]:
    """Returns scripts that import a hunt file's kernel, the leaner first. Only running them shows which will do."""
    scripts, reference = list[Script](), call.reference(criteria)
    for stands_in in (True, False):
        with suppress(InexpressibleError):
            source = SourceWriter(tensor_names(call), _file_of(call.replacement), stands_in)
            kernel = _kernel(call.replacement, change, source, hunt_file)
            body = _body(call, kernel, source, reference, criteria, signature)
            needs = "torch and the kernel's own file" if stands_in else "the kernel and the model's classes"
            scripts.append(script := _script(needs, source, body, f"{stem}-{len(scripts)}.pt"))
            if stands_in and any(map(_mentions_kbisect, source.local_imports.values())):
                script.setup.insert(0, _WITHOUT_KBISECT)
    return scripts


def script_within(
    argv: list[str], call: Call, site: str, criteria: Criteria, signature: str, options: Options, tensors: str
) -> Script:
    """Returns a script that runs the user's as far as its first call of a model, and then makes the failing call."""
    source, parts, given = SourceWriter(tensor_names(call), "", stands_in=True), site.split("."), list[str]()
    if isinstance(own := getattr(call.replacement, "kernel", call.replacement), Kernel):
        kernel = own.expression
    elif not all(part.isidentifier() or part.isdigit() for part in parts) or parts[0] in sys.modules:
        path, bracket, key = site.partition("[")
        kernel = f"pkgutil.resolve_name({path!r}){bracket}{key}"
    elif call.module is None:
        kernel = f"operator.attrgetter({site!r})(model)"
    else:
        kernel, state = "module", [*call.module.named_parameters(), *call.module.named_buffers()]
        given.append(f"module = model.get_submodule({site if site != 'model' else ''!r})")
        given.append(f"module.train({call.module.training})")  # an override of it may return nothing
        given += [_ON_ITS_OWN_SHARDS] if call.rank else []
        for name, each in state:
            owner, _, last = name.rpartition(".")
            if call.rank and isinstance(each, torch.nn.Parameter):
                weight = f"torch.nn.Parameter({source.of(each)}.data, {each.requires_grad})"
                given.append(f"setattr(module.get_submodule({owner!r}), {last!r}, {weight})")
            else:
                given.append(f"operator.attrgetter({name!r})(module).data = {source.of(each)}.data")
    body = _body(call, kernel, source, call.reference(criteria), criteria, signature, given)
    return _within(argv, call, source, body, options, tensors)


def slope_script(argv: list[str], call: Call, proof: SlopeProof, options: Options, tensors: str) -> Script:
    """Returns a script like that of `script_within`, which holds a kernel's gradient against its own slopes."""
    source, kernel = SourceWriter(tensor_names(call), "", stands_in=True), call.replacement
    assert isinstance(kernel, Kernel)
    arguments = re.sub(r"saved(\['input[^']*'\])", r"given\1.clone()", source.arguments(call.args, call.kwargs))
    terms = [
        f"({name}.double() * {source.saved(f'cotangent of {name}', each)}).sum()"
        for name, each in proof.cotangents.items()
    ]
    source.saved("points", torch.stack([torch.stack(each) for each in proof.points]))
    body = _SLOPES.format(
        autocast=f"torch.autocast({call.device_type!r}, {call.autocast}, enabled={bool(call.autocast)})",
        call=f"{kernel.expression}({arguments})",
        loss=" + ".join(terms),
        input=repr(proof.input),
        limit=f"{proof.limit:.2g}",
    )
    return _within(argv, call, source, [body], options, tensors)


def _within(
    argv: list[str], call: Call, source: SourceWriter, body: list[str], options: Options, tensors: str
) -> Script:
    starting = _UNTIL_THE_MODEL_RUNS.format(argv=", ".join(map(path_literal, argv)))
    if call.rank:
        starting = f"{as_one_rank(call.rank)}\n\n{starting}" + 'model = getattr(model, "module", model)  # within DDP\n'
    script = _script("the script, up to its first call", source, [starting, *body], tensors)
    allowed = {"allow_writes": options.allow_writes, "allow_uploads": options.allow_uploads}
    keywords = "".join(f", {name}={value!r}" for name, value in allowed.items() if value)
    script.before_torch.append(_WITH_PRIVATE_FILES.format(cwd=path_literal(os.getcwd()), options=keywords))
    return script


def as_one_rank(rank: tuple[int, int]) -> str:
    return _AS_ONE_RANK.format(*rank, FAKE_GROUP)


def op_script(call: Call, criteria: Criteria, signature: str, tensors: str) -> Script:
    """Returns a script that holds an op of torch's against what float64 gave."""
    source, op = SourceWriter(tensor_names(call), "", stands_in=True), call.replacement
    assert isinstance(op, TorchOp)
    source.imports |= {"import torch.nn.attention"} if "attention" in op.context else set()
    return _script(
        "torch alone",
        source,
        _body(call, op.expression, source, call.reference(criteria), criteria, signature),
        tensors,
    )


def tensor_names(call: Call) -> dict[int, str]:
    return {id(tensor): name for name, tensor in reversed(call.tensors.items())}


def _file_of(function: Any) -> str:
    if path := getattr(function, "defined_in", None):
        return str(path)
    inner = inspect.unwrap(getattr(function, "func", function))
    return getattr(sys.modules.get(getattr(inner, "__module__", "")), "__file__", None) or ""


def _kernel(function: Any, change_id: str, source: SourceWriter, hunt_file: str) -> str:
    if path := getattr(function, "defined_in", None):
        source.folders += function.search_path
        return f"{source.file_name(str(path), '')}.{function.__name__}"
    with suppress(InexpressibleError):
        if inspect.isroutine(function) or hasattr(function, "func"):
            return source.of(function)
    # A lambda or a closure has no name, but the hunt lists it.
    module = module_of(hunt_file)
    for index, change in enumerate(getattr(getattr(module, "hunt", None), "changes", ())):
        if isinstance(change, Patch) and change.id == change_id:
            return f"{source.module_name(module)}.hunt.changes[{index}].value"
        if isinstance(change, Replace) and change_id.startswith(f"{change.kernel}@"):
            return f"{source.module_name(module)}.hunt.changes[{index}].fn"
    raise InexpressibleError


def _body(
    call: Call,
    kernel: str,
    source: SourceWriter,
    reference: Reference,
    criteria: Criteria,
    signature: str,
    module: list[str] | None = None,
) -> list[str]:
    """Returns the lines that make the call and check it. `module` are lines that fetch a live module as the kernel."""
    inputs = call.inputs
    lines = [
        f"# {ascii(name)[1:-1]}: {x.dtype}, shape {tuple(x.shape)}, strides {x.stride()}" for name, x in inputs.items()
    ]
    arguments = source.arguments(call.args, call.kwargs)
    lines += module or []
    if call.module is not None and not module:
        lines.append(f"module = {source.of(call.module)}")
        arguments = f"module, {arguments}".removesuffix(", ")
    is_op = isinstance(call.replacement, TorchOp)
    for name, tensor in inputs.items():
        # A kernel may write to its input, which autograd forbids for a leaf.
        if call.backward and tensor.requires_grad and tensor.is_contiguous() and not is_op:
            arguments = arguments.replace(f"saved[{name!r}]", f"saved[{name!r}].clone()")
    if reference.observed.draws:
        for owner, state in zip(("torch", "torch.cuda"), call.generators, strict=False):
            lines.append(f"{owner}.set_rng_state({source.saved(f'random state of {owner}', state)})")
    if Cause.of(signature) == Cause.NAN and not call.check:
        lines.append(SHOW_UNWRITTEN)
    scopes = [f"torch.set_grad_enabled({call.backward})"]
    scopes += [f"torch.autocast({call.device_type!r}, {call.autocast})"] if call.autocast else []
    scopes += [context] if (context := getattr(call.replacement, "context", "")) else []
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
        outputs = [(leaf_name("output", path), f"output{pytree.keystr(path)}", tensor) for path, tensor in found]
        started = roots_among({name: tensor for name, _, tensor in outputs}, instance)
    drawn = cotangents_for(started, 0, call.incoming)
    for place, (name, expression, _) in enumerate(outputs):
        if place and signature != SIDE_EFFECT:  # a later output is optional, such as the weights of an attention
            lines += [f"if {expression} is not None:", f"    {check(name, expression)}"]
        else:
            lines.append(check(name, expression))
    if signature == SIDE_EFFECT:
        for name, expression, tensor in outputs:
            lines.append(f"if {expression}.dtype != {tensor.dtype}:\n    sys.exit({f'Wrong: the type of {name}'!r})")
        lines += [check(name, f"saved[{name!r}]") for name in inputs if name in source.tensors]
    if roots := [(name, expression, tensor) for name, expression, tensor in outputs if name in started]:
        saved = [source.saved(f"cotangent of {name}", drawn[name]) for name, _, _ in roots]
        lines.append(f"torch.autograd.backward([{', '.join(root[1] for root in roots)}], [{', '.join(saved)}])")
        for name, gradient in reference.observed.gradients.items():
            if (leaf := name.removeprefix(GRADIENT)) in source.tensors and gradient.any():
                is_live = module and not leaf.startswith("input")
                holder = f"module.get_parameter({leaf!r})" if is_live else f"saved[{leaf!r}]"
                lines.append(check(name, f"{holder}.grad"))
    return lines


def _script(needs: str, source: SourceWriter, body: list[str], tensors: str) -> Script:
    torch.save(source.tensors, tensors)
    setup = [*source.loading, 'saved = torch.load(Path(__file__).with_suffix(".tensors.pt"), weights_only=True)']
    definitions = [REBUILD, _CHECK] if source.rebuilds else [_CHECK]
    return Script(needs, imports=list(source.imports), setup=setup, definitions=definitions, body=body, tensors=tensors)


def _mentions_kbisect(file: str) -> bool:
    return is_user_file(file) and file.endswith(".py") and b"kbisect" in Path(file).read_bytes()
