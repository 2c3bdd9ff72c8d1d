"""The swaps in a script's models, and the original code of each, run with the weights that are there."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from kbisect.changes.bindings import ABSENT, Binding, unbound_forward
from kbisect.changes.module_registry import (
    ModuleRecord,
    ModuleRegistry,
    has_weights,
    is_function,
    own_class,
    sites_in,
    size_of,
    unwrapped,
)
from kbisect.changes.swaps import Function, Swap
from kbisect.changes.wrappers import bare, holders_of, home_of, is_other_code, is_users, layers, name_of, switchable
from kbisect.instrument import internals
from kbisect.model import quirks
from kbisect.oracle.leaves import local
from kbisect.oracle.parts import buffers_of, modules_of, parameters_of
from kbisect.oracle.weights import Matching, Weights, print_of


class ModuleSwaps:
    def __init__(
        self,
        registry: ModuleRegistry,
        pristine_forward: Callable[[type], tuple[Function, str]],
        put_here: dict[int, Any],
    ) -> None:
        self.registry, self._put_here = registry, put_here  # `put_here` has the switches that kbisect put there, by id
        self._pristine_forward = pristine_forward  # gives a class's own forward, and the library's module that has it
        self.classes: dict[type, tuple[type, str, str]] = {}  # by the new one: the old one, its module and its name
        self.presets: dict[type, dict[str, Any]] = {}  # by the new one: what a `partial` round it adds to each call
        self._replaced: dict[int, nn.Module] = {}  # by the id of what took its place
        self._gaps: dict[int, dict[str, int]] = {}  # likewise: the sizes of its neighbours that gave way to an Identity

    def scan(self) -> Iterator[Swap]:
        self._note_replacements()
        for top in self.registry.models:
            for site, module in sites_in(top):
                forward = self._swapped_forward(site or "model", module)
                for swap in itertools.chain([forward] if forward else [], self._swapped_functions(site, module)):
                    self.registry.of(module).swaps.append(swap)
                    yield swap
        self._replaced, self._gaps = {}, {}

    def _swapped_functions(self, site: str, module: nn.Module) -> Iterator[Swap]:
        """Yields a swap for each method that is not the class's, and each function that is not the one first given."""
        kind, own = own_class(module), vars(module)
        now = {key: module._modules[key] for key in self.registry.of(module).functions.keys() & module._modules.keys()}
        now = {key: each for key, each in sorted(now.items()) if home_of(each)[0] != "torch"}
        now |= {key: each for key, each in own.items() if is_function(each) or key in now}
        for key, new in now.items():
            if hasattr(nn.Module, key) or key == quirks.PICKED_FORWARD or id(new) in self._put_here:
                continue
            old, owner = self.registry.function(module, key), getattr(new, "__self__", new)
            if isinstance(owner, nn.Module) and owner is not module and has_weights(owner):
                continue  # an adapter, or a wrapper round the model that takes a job over, as PEFT's does
            if not is_other_code(new, old, home_of(kind)[0]):
                continue

            def put(function: Function, key: str = key) -> None:
                own[key] = self._put_here[id(function)] = function

            # A bound method's weights are not among its arguments.
            is_single_call = owner is not module and getattr(old, "__self__", None) is not module
            yield Swap(name_of(new), f"{site}.{key}".lstrip("."), old, new, put, key, is_single_call=is_single_call)

    def _swapped_forward(self, site: str, module: nn.Module) -> Swap | None:
        kind, record = own_class(module), self.registry.of(module)
        own, usual = vars(module).get("forward", ABSENT), getattr(kind, "forward", None)
        if record.examined and own is record.examined[0] and (own is not ABSENT or usual == record.examined[1]):
            return None
        record.examined = (own, usual)
        if usual is None:
            return None  # a TorchScript module, whose class has no forward
        if own is not ABSENT and any(home_of(each)[0] == "kbisect" and not is_users(each) for each in layers(own)):
            return None  # it has its switch already, and has since been copied or wrapped
        present, is_handed_it = (module.forward, False) if own is ABSENT else switchable(own, usual)
        is_wrapped = own is not ABSENT and present is not own
        holders = list(holders_of(own, present)) if is_wrapped else []
        if is_sealed := is_wrapped and not holders:  # a switch in the wrapper's place would drop what the wrapper does
            present, is_handed_it = own, False
        replacement = present if is_handed_it else unbound_forward(module, present)
        swap = Swap(name_of(present), site, None, replacement, lambda _: None, "forward", is_site=True)
        try:
            if not self._find_original(swap, module, record, is_own=bare(present) is not bare(usual)):
                return None
            if _is_an_adapter(getattr(present, "__self__", present), module):
                return None
            if is_sealed:
                raise NoOriginalError("it lies inside a wrapper that kbisect cannot see into")
        except NoOriginalError as error:
            swap.why_stuck = str(error)
        holders += [
            Binding(vars(module), key, each, each)
            for key, each in vars(module).items()
            if holders and callable(each) and bare(each) is bare(present)
        ]

        def put(function: Function) -> None:
            for each in holders:
                is_bound = isinstance(each.old, MethodType) or (each.old is present and not is_handed_it)
                each.put(MethodType(function, module) if is_bound else function)
            if not holders:
                vars(module)["forward"] = MethodType(function, module)
            record.examined = (vars(module)["forward"], usual)

        swap.put = put
        return swap

    def _find_original(self, swap: Swap, module: nn.Module, record: ModuleRecord, is_own: bool) -> bool:
        """Fills in the swap's original. Returns False if the module still runs the code that it was built with."""
        kind = own_class(module)
        if kind in self.classes:
            old, home, key = self.classes[kind]
            swap.kernel, swap.key, swap.watched = kind.__name__, key, [home]
            if record.arguments is None:
                raise NoOriginalError(f"it was built from modules or tensors before it was seen to replace {key}")
            args, kwargs = record.arguments
            preset = self.presets.get(kind, {})
            asked = {name: each for name, each in kwargs.items() if preset.get(name, ABSENT) is not each}
            with self.registry.paused():
                plain = built_anew(old, args, asked)
            swap.original = self._originals_forward(plain, module, by_value=False)
        elif neighbour := self._fused_with(module):
            swap.kernel, swap.key = kind.__name__, swap.what.rpartition(".")[2]
            raise NoOriginalError(f"it may also do the work of `{neighbour}`, which has been taken out beside it")
        elif (plain := self._replaced_by(module)) is not None:  # type: ignore[assignment]
            swap.kernel, swap.key = kind.__name__, swap.what.rpartition(".")[2]
            swap.unquantised = plain if _is_packed(module) else None
            swap.original = self._originals_forward(plain, module, by_value=True)
        elif native := getattr(kind, quirks.NATIVE_FORWARD, None):
            chosen = vars(module).get(quirks.PICKED_FORWARD, swap.replacement)
            swap.kernel, swap.key, swap.original = name_of(chosen), name_of(chosen), native
            return bare(chosen) is not native
        else:
            swap.original, home = self._pristine_forward(record.kind)
            swap.watched = [home]
            if record.kind is not kind and not is_own:
                swap.kernel, swap.key = kind.__name__, "__class__"
            has_another = swap.original is not nn.Module.forward
            return has_another and is_other_code(swap.replacement, swap.original, home_of(record.kind)[0])
        return True

    def _originals_forward(self, plain: nn.Module, module: nn.Module, by_value: bool) -> Function:
        vars(plain)["forward"] = MethodType(self._pristine_forward(type(plain))[0], plain)
        return forward_of(plain, module, by_value)

    def _predecessor(self, module: nn.Module) -> nn.Module | None:
        old = self._replaced.get(id(module))
        return None if type(old) is own_class(module) or home_of(own_class(module))[0] == "torch" else old

    def _replaced_by(self, module: nn.Module) -> nn.Module | None:
        """Returns the module that this one stands in for, if it is a swap."""
        # A new head or an adapter changes the model, and is no swap: it is torch's own, or has other weights.
        if (old := self._predecessor(module)) is None:
            return None
        is_smaller = size_of(module) < size_of(old) and _is_packed(module)
        return old if size_of(module) == size_of(old) or is_smaller else None

    def _fused_with(self, module: nn.Module) -> str | None:
        if (old := self._predecessor(module)) is None:
            return None
        return next(
            (name for name, gone in self._gaps[id(module)].items() if size_of(module) == size_of(old) + gone), None
        )

    def _note_replacements(self) -> None:
        for parent, record in self.registry.living():
            if record.children:
                record.let_go(parent)
            children = [(name, first, parent._modules.get(name)) for name, first in record.children.items()]
            for place, (_, first, now) in enumerate(children):
                if isinstance(first, nn.Module) and now is not None and (new := unwrapped(now)) is not first:
                    near = children[max(0, place - 1) : place + 2]
                    self._replaced[id(new)] = first
                    self._gaps[id(new)] = {
                        name: size_of(old) for name, old, now in near if type(now) is nn.Identity and now is not old
                    }


def _is_packed(module: nn.Module) -> bool:
    tensors = (*parameters_of(module), *buffers_of(module))
    return any(not each.is_floating_point() or each.element_size() == 1 for each in tensors)


def _is_an_adapter(other: Any, module: nn.Module) -> bool:
    """Returns whether the module that now does the work has weights of its own, and so changes the model."""
    if not isinstance(other, nn.Module) or set(map(id, parameters_of(other))) <= set(map(id, parameters_of(module))):
        return False
    if size_of(other) == size_of(module):
        raise NoOriginalError("it runs on a copy of the weights")
    return True


class NoOriginalError(Exception):
    """The swap cannot be turned off. The message says why."""


class _WithoutDrawingMatrices(TorchFunctionMode):
    """A mode that skips drawing a module's matrices. They are lent to it later, and would cost each trial seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        filled = kwargs.get("tensor") if "generator" in kwargs else None  # as nn.init passes them on
        return filled if isinstance(filled, nn.Parameter) and filled.dim() > 1 else func(*args, **kwargs)


def built_anew(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), _WithoutDrawingMatrices():
            return kind(*args, **kwargs)  # type: ignore[no-any-return]
    except Exception as error:
        raise NoOriginalError(f"{kind.__name__} cannot be built from the same arguments ({error!r})") from None


@torch.no_grad()
def _offset(old: torch.Tensor, new: torch.Tensor, by_value: bool) -> int:
    """Returns what must be added to a vector to give the old one: 1 for a norm that computes with `1 + weight`.

    A module that was built anew has only its class's first values to go by. If the new one's lie round 0 where the old
    one's start at 1, they have been stored in the other way. Weights that were loaded unconverted have not.
    """
    if old.dim() != 1 or old.shape != new.shape or old.is_meta or new.is_meta or type(new.data) is not torch.Tensor:
        return 0
    differences = old.float().cpu() - new.float().cpu()
    offset = round(float(differences.median()))
    if by_value:
        is_shifted = bool((differences - offset).abs().max() < 0.01 * max(1.0, float(old.abs().max())))
    else:
        is_shifted = bool((old == old[0]).all()) and {float(old[0]), float(old[0]) - offset} == {0.0, 1.0}
    return offset if is_shifted and abs(offset) == 1 else 0


def forward_of(plain: nn.Module, module: nn.Module, by_value: bool) -> Callable[..., Any]:
    """Returns a `forward` for `module` that runs `plain`. With `by_value`, `module` was made from `plain`'s weights."""
    if any(part is plain for part in modules_of(module)):
        return lambda _, *args, **kwargs: plain.forward(*args, **kwargs)
    own: Weights = dict(module.named_parameters())
    # What both have stays one thing, so that a swap inside it has a switch of its own.
    common, real = plain._modules.keys() & module._modules.keys(), weakref.ref(module)
    for name in common:
        plain._modules[name] = module._modules[name]
    shared = set(map(id, own.values()))
    wanted = {name: each for name, each in plain.named_parameters(remove_duplicate=False) if id(each) not in shared}
    matching, like = Matching(), next(iter(own.values()), None)

    def sought(name: str, weight: torch.Tensor) -> torch.Tensor:
        if not by_value and name in own and own[name].shape == weight.shape:
            return own[name]
        return weight if like is None else weight.to(like.dtype)

    with torch.no_grad():
        matching.add({name: print_of(sought(name, each)) for name, each in wanted.items()}, own)
    shards = map(local, own.values())
    is_packed = any(type(each.data) is not torch.Tensor or not each.is_floating_point() for each in shards)
    if matching.unmatched or (wanted and is_packed):
        raise NoOriginalError(f"it has no weight like {(matching.unmatched or list(wanted))[0]}")
    offsets = {
        name: offset for name in wanted.keys() & own.keys() if (offset := _offset(wanted[name], own[name], by_value))
    }
    if like is not None:
        internals.mapper_of(plain)(
            lambda each: each if isinstance(each, nn.Parameter) or each.is_meta else each.to(like.device)
        )

    def lend(module: nn.Module) -> None:
        plain.training = module.training
        plain._modules.update({name: module._modules[name] for name in common if name in module._modules})
        weights = matching.gathered(dict(module.named_parameters()))
        weights |= {name: weights[name] + offset for name, offset in offsets.items()}
        buffers = dict(module.named_buffers())
        for path, part in plain.named_modules():
            for table, tensors in ((part._parameters, weights), (part._buffers, buffers)):
                table.update({key: tensors[name] for key in table if (name := f"{path}.{key}".lstrip(".")) in tensors})

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if matching.has_moved or offsets or not torch.compiler.is_compiling():
            lend(module)
        if torch.compiler.is_compiling() or (own := real()) is None or own is module:
            return plain.forward(*args, **kwargs)
        try:  # on a copy of the module, which must not reach the real one's parts
            return plain.forward(*args, **kwargs)
        finally:
            lend(own)

    lend(module)
    return forward
