"""The swaps in a script's models: a module that runs another `forward` or another function than it was built with."""

import itertools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import nn

from kbisect.changes import twins
from kbisect.changes.applying import Function
from kbisect.changes.bindings import ABSENT, Binding, unbound_forward
from kbisect.changes.births import Birth, Births, is_function, sites_in, size_of, unwrapped
from kbisect.changes.swaps import Swap
from kbisect.changes.wrappers import (
    bare,
    holders_of,
    home_of,
    is_other_code,
    is_users,
    layers,
    name_of,
    switchable,
)

_CHOSEN = "_forward_method"  # in a module that has a `forward_native`


class ModuleSwaps:
    def __init__(
        self, births: Births, pristine_forward: Callable[[type], tuple[Function, str]], put_here: dict[int, Any]
    ) -> None:
        """`pristine_forward` gives a class's own, and the library's module that has it. `put_here` are switches."""
        self.births, self._pristine_forward, self._put_here = births, pristine_forward, put_here
        self.classes: dict[type, tuple[type, str, str]] = {}  # by the new one: the old one, its module and its name
        self._replaced: dict[int, nn.Module] = {}  # by the id of what took its place
        self._gaps: dict[int, dict[str, int]] = {}  # likewise: the sizes of its neighbours that gave way to an Identity

    def scan(self) -> Iterator[Swap]:
        self._note_replacements()
        for top in self.births.models:
            for site, module in sites_in(top):
                forward = self._swapped_forward(site or "model", module)
                for swap in itertools.chain([forward] if forward else [], self._swapped_functions(site, module)):
                    self.births.of(module).swaps.append(swap)
                    yield swap
        self._replaced, self._gaps = {}, {}

    def _swapped_functions(self, site: str, module: nn.Module) -> Iterator[Swap]:
        """Where one module has another method than its class, or another function than it was built with."""
        kind, own = type(module), vars(module)
        now = {key: module._modules[key] for key in self.births.of(module).functions.keys() & module._modules.keys()}
        now = {key: each for key, each in sorted(now.items()) if home_of(each)[0] != "torch"}
        now |= {key: each for key, each in own.items() if is_function(each) or key in now}
        for key, new in now.items():
            if hasattr(nn.Module, key) or key == _CHOSEN or id(new) in self._put_here:
                continue
            old, owner = self.births.function(module, key), getattr(new, "__self__", new)
            if isinstance(owner, nn.Module) and owner is not module and any(owner.named_parameters()):
                continue  # an adapter, or a wrapper round the model that takes a job over, as PEFT's does
            if not is_other_code(new, old, home_of(kind)[0]):
                continue

            def put(function: Function, key: str = key) -> None:
                own[key] = self._put_here[id(function)] = function

            # A bound method's weights are not among its arguments.
            is_single_call = owner is not module and getattr(old, "__self__", None) is not module
            yield Swap(name_of(new), f"{site}.{key}".lstrip("."), old, new, put, key, is_single_call=is_single_call)

    def _swapped_forward(self, site: str, module: nn.Module) -> Swap | None:
        kind, birth = type(module), self.births.of(module)
        own, usual = vars(module).get("forward", ABSENT), getattr(kind, "forward", None)
        if birth.examined and own is birth.examined[0] and (own is not ABSENT or usual == birth.examined[1]):
            return None
        birth.examined = (own, usual)
        if usual is None:
            return None  # TorchScript's
        if own is not ABSENT and any(home_of(each)[0] == "kbisect" and not is_users(each) for each in layers(own)):
            return None  # it has its switch already, and has since been copied or wrapped
        present, is_handed_it = (module.forward, False) if own is ABSENT else switchable(own, usual)
        replacement = present if is_handed_it else unbound_forward(module, present)
        swap = Swap(name_of(present), site, None, replacement, lambda _: None, "forward", is_site=True)
        try:
            if not self._find_original(swap, module, birth, is_own=bare(present) is not bare(usual)):
                return None
            if _is_an_adapter(getattr(present, "__self__", present), module):
                return None
        except twins.NoTwinError as error:
            swap.why_stuck = str(error)
        holders = [] if present is own or own is ABSENT else list(holders_of(own, present))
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
            birth.examined = (vars(module)["forward"], usual)

        swap.put = put
        return swap

    def _find_original(self, swap: Swap, module: nn.Module, birth: Birth, is_own: bool) -> bool:
        """False if this module runs the code that it was born with."""
        kind = type(module)
        if kind in self.classes:
            old, home, key = self.classes[kind]
            swap.kernel, swap.key, swap.watched = kind.__name__, key, [home]
            if birth.arguments is None:
                raise twins.NoTwinError(f"it was built from modules or tensors before it was seen to replace {key}")
            with self.births.paused():
                twin = twins.built_anew(old, *birth.arguments)
            swap.original = self._twins_forward(twin, module, by_value=False)
        elif neighbour := self._fused_with(module):
            swap.kernel, swap.key = kind.__name__, swap.what.rpartition(".")[2]
            raise twins.NoTwinError(f"it may also do the work of `{neighbour}`, which has been taken out beside it")
        elif (twin := self._replaced_by(module)) is not None:  # type: ignore[assignment]
            swap.kernel, swap.key = kind.__name__, swap.what.rpartition(".")[2]
            swap.original = self._twins_forward(twin, module, by_value=True)
        elif native := getattr(kind, "forward_native", None):
            chosen = vars(module).get(_CHOSEN, swap.replacement)
            swap.kernel, swap.key, swap.original = name_of(chosen), name_of(chosen), native
            return bare(chosen) is not native
        else:
            swap.original, home = self._pristine_forward(birth.kind)
            swap.watched = [home]
            if birth.kind is not kind and not is_own:
                swap.kernel, swap.key = kind.__name__, "__class__"
            has_another = swap.original is not nn.Module.forward
            return has_another and is_other_code(swap.replacement, swap.original, home_of(birth.kind)[0])
        return True

    def _twins_forward(self, twin: nn.Module, module: nn.Module, by_value: bool) -> Function:
        vars(twin)["forward"] = MethodType(self._pristine_forward(type(twin))[0], twin)
        return twins.forward_of(twin, module, by_value)

    def _predecessor(self, module: nn.Module) -> nn.Module | None:
        old = self._replaced.get(id(module))
        return None if type(old) is type(module) or home_of(type(module))[0] == "torch" else old

    def _replaced_by(self, module: nn.Module) -> nn.Module | None:
        """A new head or an adapter changes the model, and is no swap: it is torch's own, or has other weights."""
        if (old := self._predecessor(module)) is None:
            return None
        is_packed = any(not each.is_floating_point() for each in (*module.parameters(), *module.buffers()))
        return old if size_of(module) == size_of(old) or (size_of(module) < size_of(old) and is_packed) else None

    def _fused_with(self, module: nn.Module) -> str | None:
        if (old := self._predecessor(module)) is None:
            return None
        return next(
            (name for name, gone in self._gaps[id(module)].items() if size_of(module) == size_of(old) + gone), None
        )

    def _note_replacements(self) -> None:
        for parent, birth in self.births.living():
            if birth.children:
                birth.let_go(parent)
            children = [(name, first, parent._modules.get(name)) for name, first in birth.children.items()]
            for place, (_, first, now) in enumerate(children):
                if isinstance(first, nn.Module) and now is not None and (new := unwrapped(now)) is not first:
                    near = children[max(0, place - 1) : place + 2]
                    self._replaced[id(new)] = first
                    self._gaps[id(new)] = {
                        name: size_of(old) for name, old, now in near if type(now) is nn.Identity and now is not old
                    }


def _is_an_adapter(other: Any, module: nn.Module) -> bool:
    """Whether the module that now does the work has weights of its own, and so changes the model."""
    if not isinstance(other, nn.Module) or set(map(id, other.parameters())) <= set(map(id, module.parameters())):
        return False
    if size_of(other) == size_of(module):
        raise twins.NoTwinError("it runs on a copy of the weights")
    return True
