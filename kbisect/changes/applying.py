"""Turning on the changes of one trial."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch

from kbisect.changes.bindings import ABSENT, Binding, plain_function, unbound_forward
from kbisect.changes.configs import resolve
from kbisect.changes.inventory import binding_of, site_id, sites_of
from kbisect.changes.patchers import is_module_class, pieces_of, takes_model
from kbisect.changes.watching import mark_ran, never_ran, start_watching, watched
from kbisect.model.changes import Change, Env, Flag, Patch, Patcher, Replace, Toggle

Function = Callable[..., Any]
Interposer = Callable[[str, Function, Function], Function]  # from a change, the original and its replacement


class AppliedChanges:
    """Where two changes claim one place, the later wins and the earlier is idle.

    With `interpose`, what that returns stands at each swap, in the place of the replacement.
    """

    def __init__(self, changes: Sequence[Change], on: Sequence[str], interpose: Interposer | None = None) -> None:
        start_watching()
        self._changes, self._on, self._interpose = changes, set(on), interpose
        # Also a site that this build lacks, which will never run.
        self._must_run = self._on - {change.id for change in changes if not isinstance(change, Replace)}
        self._claims: dict[Any, str] = {}
        self._overridden: set[str] = set()
        self._patches: list[Binding] = []
        self._forwards: list[Binding] = []
        self._classes: list[tuple[str, type]] = []
        self._entries: dict[Any, dict[Any, Any]] = {}
        self.around: Interposer | None = None  # like `interpose`, but the replacement is still watched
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
            if not isinstance(model, torch.nn.Module) or any(isinstance(part, kind) for part in model.modules()):
                mark_ran(change_id)

    @contextmanager
    def patches(self) -> Iterator[None]:
        """Only around the user's code: the oracle must not judge with the very functions that are on trial."""
        with ExitStack() as undo:
            for binding in self._patches:
                undo.callback(binding.put, binding.old)
                binding.put(binding.new)
            yield

    @contextmanager
    def lifted(self, forwards_too: bool = True) -> Iterator[None]:
        """Within `patches`: for a moment, no function is swapped."""
        with ExitStack() as redo:
            for binding in reversed(self._patches + self._forwards * forwards_too):
                redo.callback(binding.put, binding.new)
                binding.put(binding.old)
            yield

    def _set(self, flag: Flag) -> None:
        slot = resolve(flag.dotted_name)
        if flag.is_entry:
            self._claim((slot.identity, *flag.value), flag.id)
            slot.set(self._entries.setdefault(slot.identity, {}))
            self._entries[slot.identity].update(flag.value)
        else:
            self._claim(slot.identity, flag.id)
            slot.set(flag.value)

    def _patch(self, change_id: str, binding: Binding, is_swap: bool = True) -> None:
        self._claim((id(binding.owner), binding.key), change_id)
        if binding.is_function:
            self._must_run.add(change_id)
            old, new = binding.hidden, plain_function(binding.new)
            value: Any = functools.wraps(new)(self._swap(change_id, plain_function(old), new, is_swap))
            marked = next((each for each in (binding.new, old) if isinstance(each, staticmethod | classmethod)), None)
            binding = dataclasses.replace(binding, new=type(marked)(value) if marked else value)
        elif is_module_class(binding.new):
            self._classes.append((change_id, binding.new))
        else:
            mark_ran(change_id)
        self._patches.append(binding)

    def _replace_forward(self, change_id: str, module: Any, function: Function, is_swap: bool = True) -> None:
        old = vars(module).get("forward", ABSENT)
        module.forward = MethodType(self._swap(change_id, unbound_forward(module, old), function, is_swap), module)
        self._forwards.append(Binding(vars(module), "forward", old, module.forward))

    def _swap(self, change_id: str, original: Any, replacement: Function, is_swap: bool) -> Function:
        if self.around and is_swap and callable(original):
            return self.around(change_id, original, watched(change_id, replacement))
        if not (self._interpose and is_swap and callable(original)):
            return watched(change_id, replacement)
        # A kernel behind an adapter is compared on its own arguments, so that its repro needs no adapter.
        if adapted := getattr(replacement, "adapted", None):
            return adapted.around(self._interpose(change_id, adapted.reference, adapted.kernel))  # type: ignore[no-any-return]
        return self._interpose(change_id, original, replacement)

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
