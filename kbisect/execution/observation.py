"""Running a model once, as one call, a training run, a generation or a test, and recording what the oracle needs."""

import operator
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch

from kbisect.changes.swaps import Function
from kbisect.errors import UsageError
from kbisect.execution.instance import ModelInstance, autocast_of
from kbisect.execution.lockstep import Lockstep, at_the_bottom
from kbisect.execution.trouble import own_work
from kbisect.instrument.patches import Scope
from kbisect.oracle.float64 import Float64Mode, dithered, widen
from kbisect.oracle.layouts import Writable, changed_in_memory, laid_like, map_aliased
from kbisect.oracle.leaves import (
    GRADIENT,
    Leaves,
    Observed,
    checksum,
    dense,
    flatten,
    generator_hash,
    map_tensors,
    narrowest,
    tensors_among,
)
from kbisect.oracle.nudges import NudgingMode
from kbisect.oracle.poison import poisoned_allocations
from kbisect.oracle.suites import GIVEN
from kbisect.oracle.tape import CALL

_STEPS_BY_DEFAULT = 10
Enter = Callable[[str], None]  # is told each phase


def run_program(instance: ModelInstance, call: Callable[..., Any], autocast: Scope) -> Any:
    """Runs a hunt's test, generation or training. `call` is the model, or its compiled form."""
    hunt, model = instance.hunt, instance.model
    if hunt.test:
        return call()
    if hunt.generate is not None:
        if not hasattr(model, "generate"):
            raise UsageError(f"generate= calls the model's generate method, and a {type(model).__name__} has none.")
        with torch.no_grad(), autocast():
            return model.generate(*instance.args, **{**instance.kwargs, **hunt.generate})
    assert hunt.optimizer is not None
    optimizer = hunt.optimizer(model)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"optimizer= must return a torch optimizer, not a {type(optimizer).__name__}.")
    for step in range(hunt.steps or _STEPS_BY_DEFAULT):
        if step:
            instance.load(GIVEN, step)
        with torch.enable_grad(), autocast():
            output = call(*instance.args, **instance.kwargs)
            loss = (hunt.loss or _own_loss)(output)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return None


def _own_loss(output: Any) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
        raise UsageError("optimizer= needs a loss, and the model returns none. Give one: loss=lambda output: ...")
    return loss


def wait_for_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def observe(
    instance: ModelInstance,
    call: Function,
    enter: Enter = lambda _: None,
    scope: AbstractContextManager[Any] | None = None,
    lockstep: Lockstep | None = None,
) -> Observed:
    """Runs the model once, and returns what it did. `scope` is held round the user's code, and not the oracle's."""

    def checksums() -> dict[str, str]:
        weights = {f"parameter {name}": weight for name, weight in instance.parameters.items()}
        return {name: checksum(leaf) for name, leaf in (weights | instance.inputs | instance.buffers).items()}

    lockstep, device_type = lockstep or Lockstep(), instance.device_type
    autocast = partial(autocast_of, instance.hunt, device_type)
    with own_work():
        before = checksums()
    if dtype := getattr(autocast(), "fast_dtype", None):
        lockstep.note_autocast(dtype)
    size = sum(tensor.nbytes for tensor in instance.input_tensors)
    with scope or nullcontext(), poisoned_allocations(size) if instance.is_poisoned else nullcontext():
        observed = at_the_bottom(partial(_run, instance, call, autocast, enter, lockstep))
    enter("compare")
    observed.before, observed.narrowest = before, narrowest(*instance.float_types, lockstep.narrowest)
    observed.autocast = lockstep.head.autocast
    if instance.hunt.outputs or lockstep.counts["updates"]:
        return observed
    with own_work():
        # A kernel may lay its weights out anew on its first call. That changes their shape or type, and is no damage.
        changed = [(name, now) for name, now in checksums().items() if before.get(name, now) != now]
        observed.overwritten = [
            name for name, now in changed if now.partition(":")[0] == before[name].partition(":")[0]
        ]
    return observed


def plain_call(instance: ModelInstance, call: Function) -> Callable[[], object]:
    """Returns a function that does the hunt's work and nothing else, for timing."""
    hunt, device_type = instance.hunt, instance.device_type

    def run() -> None:
        if not hunt.is_one_call:
            run_program(instance, call, partial(autocast_of, hunt, device_type))
            return
        with torch.set_grad_enabled(hunt.judges_gradients), autocast_of(hunt, device_type):
            outputs = instance.outputs_of(call)
            if not hunt.judges_gradients:
                return
            roots = list(map(hunt.loss, outputs) if hunt.loss else flatten(outputs, "").values())
        roots = [root for root in roots if getattr(root, "requires_grad", False)]
        torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])

    return run


def observe_in_float64(
    instance: ModelInstance, whole: bool, call: Function, lockstep: Lockstep | None = None
) -> Observed:
    """Runs the model once in float64, where a single call leaves no trace on it, or nudged if the head asks for that.

    `whole` widens all weights first, for layers that check types in Python.
    """
    lockstep = lockstep or Lockstep()
    if lockstep.head.tape.has(CALL):  # only the model's calls are wide: the rest must run as the reference's did
        lockstep.whole = whole
        return observe(instance, call, lockstep=lockstep)
    if lockstep.head.is_nudged:
        nudging = NudgingMode(drawn_in=instance.float_types[0])
        observed = observe(instance, call, scope=nudging, lockstep=lockstep)
        return replace(observed, narrowest=narrowest(observed.narrowest, nudging.narrowest))
    mode = Float64Mode(drawn_in=instance.float_types[0])
    given = instance.args, instance.kwargs
    # A convolution checks the type of its bias before it dispatches, and biases are small.
    weights = {name: weight for name, weight in instance.parameters.items() if whole or weight.dim() <= 1}
    state = [(tensor, tensor.data) for tensor in (instance.buffers | weights).values()]
    instance.args, instance.kwargs = map_aliased(lambda x: dithered(x.detach()).requires_grad_(x.requires_grad), given)
    try:
        for tensor, data in state:
            tensor.data = widen(data)
        with mode:
            run = partial(_run, instance, call, nullcontext, lambda _: None, lockstep)
            observed = at_the_bottom(run)
    finally:
        instance.args, instance.kwargs = given
        for tensor, data in state:
            tensor.grad, tensor.data = None, data
    observed.narrowest = mode.narrowest
    return observed


def _run(instance: ModelInstance, call: Function, autocast: Scope, enter: Enter, lockstep: Lockstep) -> Observed:
    hunt = instance.hunt
    has_own_backward = hunt.judges_gradients and hunt.is_one_call
    sources = _track_input_gradients(instance) if has_own_backward else {}
    instance.seed_call()
    generators = generator_hash()
    enter("run")
    with ExitStack() as forward, lockstep.whole_run():
        if instance.may_hold_steps:
            forward.enter_context(lockstep.steps(instance.model, meets_calls=not hunt.is_one_call))
        if hunt.is_one_call:
            forward.enter_context(torch.set_grad_enabled(has_own_backward))
            forward.enter_context(autocast())
            outputs = instance.outputs_of(call)
        else:
            outputs = [run_program(instance, call, autocast)]
        picked = list(map(hunt.outputs, outputs)) if hunt.outputs and not hunt.optimizer else outputs
        by_call = {f"call {number}": each for number, each in enumerate(picked, 1)}
        results = flatten(by_call if hunt.later_inputs else picked[0], "output", drains=True)
        loss = reduce(operator.add, map(hunt.loss, outputs)) if hunt.loss and has_own_backward else None
        wait_for_device()
        forward.close()
        draws = now if (now := generator_hash()) != generators else ""
        gradients = _gradients(instance, loss, results, sources, enter) if has_own_backward else {}
    plain = (torch.Tensor, torch.nn.Parameter, str)
    subclassed = [name for name, leaf in results.items() if type(leaf) not in plain]
    if not hunt.outputs:
        results |= instance.inputs | instance.buffers
    results |= {name: dense(leaf) for name, leaf in tensors_among(results).items()}
    return Observed(results, gradients, subclassed=subclassed, draws=draws)


def _gradients(instance: ModelInstance, loss: Any, results: Leaves, sources: Leaves, enter: Enter) -> Leaves:
    enter("backward")
    roots = {"loss": loss} if loss is not None else roots_among(results, instance)
    if not roots:
        raise RuntimeError("No output needs a gradient, so backward=True has nothing to judge.")
    cotangents = (
        None if loss is not None else list(cotangents_for(roots, instance.hunt.seed, instance.incoming).values())
    )
    torch.autograd.backward(list(roots.values()), cotangents)
    wait_for_device()
    return {
        GRADIENT + name: dense(torch.zeros_like(tensor) if tensor.grad is None else tensor.grad)
        for name, tensor in (instance.parameters | sources).items()
        if tensor.requires_grad
    }


def _track_input_gradients(instance: ModelInstance) -> Leaves:
    """Returns the inputs whose gradients are judged: those that the user marked, or else every floating-point one."""
    floats = {name: leaf for name, leaf in tensors_among(instance.inputs).items() if leaf.is_floating_point()}
    marked = {name: leaf for name, leaf in floats.items() if leaf.requires_grad}
    if instance.marks_its_gradients:
        floats = marked
    elif marked:
        for leaf in marked.values():
            leaf.retain_grad()
            leaf.grad = None
        return marked
    leaves = {id(leaf): leaf.detach().requires_grad_() for leaf in floats.values()}

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        return Writable.apply(leaves[id(tensor)]) if id(tensor) in leaves else tensor

    sources = {name: leaves[id(leaf)] for name, leaf in floats.items()}
    with torch.enable_grad():
        instance.args, instance.kwargs = map_tensors(stand_in, (instance.args, instance.kwargs))
    return sources


def roots_among(results: Leaves, instance: ModelInstance) -> Leaves:
    """Returns the results that a backward pass starts from."""
    names = (name for name in instance.incoming or results if name in results and name not in instance.left_out)
    return {name: results[name] for name in names if getattr(results[name], "requires_grad", False)}


def cotangents_for(roots: Leaves, seed: int, incoming: Leaves) -> Leaves:
    """Returns gradients to start from: random, since a plain sum hides faults, and exact in every float type.

    Where `incoming` shows a root's real gradient, they have its layout, and are zero where it is, as on padding.
    """

    def drawn(index: int, root: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        generator = torch.Generator(root.device).manual_seed(seed + 3 + index)
        return (
            torch.randint(-127, 128, shape, generator=generator, device=root.device, dtype=torch.int16).to(root.dtype)
            / 64
        )

    def cotangent(index: int, root: torch.Tensor, real: torch.Tensor | None) -> torch.Tensor:
        if real is not None and real.shape == root.shape:
            return changed_in_memory(real, lambda is_used: drawn(index, root, is_used.shape) * is_used)
        values = drawn(index, root, root.shape)
        return laid_like(values, real) if real is not None and real.dim() == root.dim() else values

    return {name: cotangent(index, roots[name], incoming.get(name)) for index, name in enumerate(roots)}
