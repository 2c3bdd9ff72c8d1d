"""Turning on the changes that a hunt file declares."""

from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch

from kbisect.changes.bindings import ABSENT, Binding, plain_function, unbound_forward
from kbisect.changes.flags import resolve
from kbisect.changes.inventory import binding_of, site_id, sites_of
from kbisect.changes.patchers import is_module_class, pieces_of, takes_model
from kbisect.changes.swaps import Function, Swap, Switchboard, mark_ran, never_ran, start_watching, watched
from kbisect.model.changes import Change, Env, Flag, Patch, Patcher, Replace, Toggle
from kbisect.oracle.parts import modules_of


class DeclaredChanges:
    """Turns on those of a hunt file's changes that are named. Of two that claim one place, the earlier is idle."""

    def __init__(self, changes: Sequence[Change], on: Sequence[str]) -> None:
        start_watching()
        self._changes, self._on, self.board = changes, set(on), Switchboard()
        # The sites that are on. One that this build lacks is among them, and so ends up idle.
        self._must_run = self._on - {change.id for change in changes if not isinstance(change, Replace)}
        self._claims: dict[Any, str] = {}
        self._overridden: set[str] = set()
        self._swaps: list[Swap] = []  # the board holds them weakly
        self._classes: list[tuple[str, type]] = []
        self._entries: dict[Any, dict[Any, Any]] = {}
        self.may_alter_the_build = False
        self.binds_pieces = True  # False to see what a patch function does apart from its pieces

    @property
    def idle(self) -> list[str]:
        return sorted(self._overridden | never_ran(self._must_run))

    def apply_before_build(self, has_model: bool = True) -> None:
        for change in self._changes:
            if isinstance(change, Patcher) and not (has_model and takes_model(change)):
                self._apply_patcher(change, None)
            if isinstance(change, Replace | Patcher) or change.id not in self._on:
                continue
            self.may_alter_the_build = True
            if isinstance(change, Toggle):
                change.apply()
            elif isinstance(change, Env):
                self._claim(change.variable, change.id)
            elif isinstance(change, Flag):
                self._set(change)
            elif isinstance(change, Patch):
                self._patch(change.id, binding_of(change))

    def apply_to(self, model: Any) -> None:
        for change in self._changes:
            if isinstance(change, Patcher) and takes_model(change):
                self._apply_patcher(change, model)
            elif isinstance(change, Replace):
                for site, module in sites_of(change, model).items():
                    if (change_id := site_id(change, site)) in self._on:
                        self._replace_forward(change_id, module, change.fn)
        for change_id, kind in self._classes:
            if not isinstance(model, torch.nn.Module) or any(isinstance(part, kind) for part in modules_of(model)):
                mark_ran(change_id)

    def _set(self, flag: Flag) -> None:
        slot = resolve(flag.dotted_name)
        if flag.is_entry:
            self._claim((slot.identity, *flag.value), flag.id)
            slot.set(self._entries.setdefault(slot.identity, {}))
            self._entries[slot.identity].update(flag.value)
        else:
            self._claim(slot.identity, flag.id)
            slot.set(flag.value)

    def _patch(self, change_id: str, binding: Binding, is_single_call: bool = True) -> None:
        self._claim((id(binding.owner), binding.key), change_id)
        swap = Swap(change_id, "", binding.old, binding.new, binding.put, is_function=binding.is_function)
        if binding.is_function:
            self._must_run.add(change_id)
            swap.original, swap.replacement = plain_function(binding.hidden), plain_function(binding.new)
            swap.put = lambda each: binding.put(binding.old if each is swap.original else binding.value_for(each))
        elif is_module_class(binding.new):
            self._classes.append((change_id, binding.new))
        else:
            mark_ran(change_id)
        self._add(swap, is_single_call)

    def _replace_forward(self, change_id: str, module: Any, function: Function, is_single_call: bool = True) -> None:
        binding = Binding(vars(module), "forward", vars(module).get("forward", ABSENT), None)
        original = unbound_forward(module, binding.old)

        def put(each: Function) -> None:
            binding.put(binding.old if each is original else MethodType(each, module))

        put(self._add(Swap(change_id, "", original, function, put, is_site=True), is_single_call))

    def _add(self, swap: Swap, is_single_call: bool) -> Any:
        swap.is_single_call = is_single_call
        self._swaps.append(swap)
        return self.board.add(swap)

    def _apply_patcher(self, patcher: Patcher, model: Any) -> None:
        if not any(change_id.startswith(f"{patcher.id}@") for change_id in self._on):
            return
        self.may_alter_the_build = True
        for piece in pieces_of(patcher, model):
            if (change_id := f"{patcher.id}@{piece.what}") not in self._on or not self.binds_pieces:
                continue
            for binding in piece.shared:
                self._patch(change_id, binding, piece.is_swap)
            for module, binding in piece.own:
                if binding.owner is vars(module) and binding.key == "forward" and binding.new is not ABSENT:
                    self._replace_forward(change_id, module, unbound_forward(module, binding.new), piece.is_swap)
                    continue
                binding.put(binding.new)
                if isinstance(binding.new, torch.nn.Module):
                    binding.new.forward = watched(change_id, binding.new.forward)
            is_watched = any(isinstance(each.new, torch.nn.Module) or each.key == "forward" for each in piece.bindings)
            if not (is_watched or piece.shared):
                mark_ran(change_id)

    def _claim(self, place: Any, change_id: str) -> None:
        if self._claims.get(place, change_id) != change_id:
            self._overridden.add(self._claims[place])
        self._claims[place] = change_id
