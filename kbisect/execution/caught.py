"""Catching a step before its update, and putting it into a new run of the script in the place of the first.

A step is its weights, its optimizers' state, its generators and its batch. A script mostly works out its loss from more
than the model is given, so the batch includes the tensors in the variables of the functions that call the model.
"""

import inspect
import io
import random
import sys
import traceback
from collections import Counter, UserDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch.optim import Optimizer

from kbisect.changes.module_registry import has_weights
from kbisect.errors import OwnTrouble
from kbisect.execution.calls import set_generators
from kbisect.instrument import internals
from kbisect.instrument.ranks import this_rank
from kbisect.model import quirks
from kbisect.model.places import is_kbisect_file
from kbisect.oracle import limits
from kbisect.oracle.layouts import is_strided
from kbisect.oracle.leaves import generator_states, local, map_plain, map_tensors, pytree
from kbisect.oracle.weights import weights_of
from kbisect.process.jobs import Replay

Caught = dict[str, Any]  # only what `torch.load` reads without running any code
_PLAIN = (bool, int, float, str, type(None))
_MOST_CALLS, _MOST_CALLS_WITHOUT_GRADIENTS = 256, 8  # calls without gradients are an evaluation's, between two steps
_MOST_ITEMS, _DEEPEST = 64, 3


class StepLog:
    """The calls of the step in progress, from which that step can be caught at any time before its update."""

    def __init__(self) -> None:
        self.scale: Any = None  # of a loss scaler
        self._bytes, self.is_whole = 0, True  # False once there has been no room for a call
        self._calls: dict[bool, deque[Caught]] = {
            True: deque(maxlen=_MOST_CALLS),
            False: deque(maxlen=_MOST_CALLS_WITHOUT_GRADIENTS),
        }

    def clear(self) -> None:
        for calls in self._calls.values():
            calls.clear()
        self._bytes, self.is_whole = 0, True

    @property
    def calls(self) -> list[Caught]:
        return [*self._calls[False], *self._calls[True]]

    def note_call(self, called: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {name: each for name, each in [*enumerate(args), *kwargs.items()] if _is_data(each)}
        if torch.is_grad_enabled():
            self._bytes += size_of(given)
            if self._calls[True] and (self._bytes > limits.STEP_BATCH_BYTES or len(self._calls[True]) == _MOST_CALLS):
                self.is_whole = False
                return
        elif self._calls[False] and size_of(given) * (len(self._calls[False]) + 1) > limits.STEP_BATCH_BYTES:
            self._calls[False].clear()
        # The script may write the next batch over this one's arguments, as it does for a CUDA graph.
        copies: dict[int, torch.Tensor] = {}
        given = map_plain(lambda each: copies.setdefault(id(each), each.clone()), given)
        self._calls[torch.is_grad_enabled()].append(
            {
                "key": _key(called),
                "given": given,
                "nearby": {name: copies.get(id(each), each) for name, each in _nearby_tensors()},
                "generators": generator_states(),
                **_other_generators(),
            }
        )

    def batch(self, last_only: bool = False) -> Caught:
        """Returns the step without its weights and its optimizers' state."""

        def alone(tensor: torch.Tensor) -> torch.Tensor:  # a view would be saved with all that it is a view of
            return tensor if tensor.nbytes == tensor.untyped_storage().nbytes() else tensor.clone()

        return {"calls": map_plain(alone, self.calls[-1:] if last_only else self.calls)}

    def whole(self, models: Iterable[torch.nn.Module], optimizers: list[Optimizer], with_frozen: bool = True) -> Caught:
        held = {id(each) for optimizer in optimizers for each in weights_of(optimizer)}
        states: dict[str, list[dict[str, torch.Tensor]]] = defaultdict(list)
        for model in models:
            weights = [each for each in model.named_parameters() if with_frozen or each[1].requires_grad]
            own = {
                name: local(each).detach() for name, each in (*weights, *model.named_buffers()) if id(each) not in held
            }
            states[_name(model)].append({name: each for name, each in own.items() if type(each) is torch.Tensor})
        scale = None if self.scale is None else float(self.scale)
        return self.batch() | {"models": dict(states), "optimizers": list(map(_state_of, optimizers)), "scale": scale}


def size_of(caught: Any) -> int:
    sizes: list[int] = []
    map_plain(lambda each: sizes.append(each.nbytes), caught)
    return sum(sizes)


def as_bytes(caught: Caught) -> bytes:
    torch.save(caught, data := io.BytesIO())
    return data.getvalue()


def save(caught: Caught, path: Path) -> None:
    """Writes a caught step, whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    try:
        torch.save(caught, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class StepReplay:
    """Puts a caught step into a running script, piece by piece, as the script gets to each."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._samples, self._calls = replay, replay.samples, Counter[object]()
        self._loaded: set[int] = set()  # models, optimizers and loss scalers, by their ids
        self._models = Counter[str]()

    @cached_property
    def _caught(self) -> Caught:
        """The step, which is read only once the process knows its rank."""
        path = self._replay.file(int(this_rank().number or 0))
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)  # type: ignore[no-any-return]
        except Exception as error:  # a damaged file can raise nearly anything
            raise OwnTrouble(f"The caught step {path} cannot be read ({error}). Monitor the job again.") from error

    @cached_property
    def batch(self) -> int | None:
        """How many samples it has."""
        given = (each for call in self._caught["calls"][::-1] for each in pytree.tree_leaves(call["given"]))
        return next((len(each) for each in given if isinstance(each, torch.Tensor) and each.dim()), None)

    @torch.no_grad()
    def load_optimized_weights(self, optimizers: list[Optimizer]) -> None:
        for optimizer, saved in zip(optimizers, self._caught.get("optimizers", []) if optimizers else [], strict=False):
            if id(optimizer) not in self._loaded:
                self._loaded.add(id(optimizer))
                for number, (weight, values) in enumerate(zip(weights_of(optimizer), saved["weights"], strict=False)):
                    _load(f"weight {number} of the optimizer", weight, values)

    def load_state(self, optimizer: Optimizer, number: int) -> None:
        """Gives an optimizer that is about to step the state and the hyperparameters that it had."""
        for saved in self._caught.get("optimizers", [])[number:][:1]:
            for group, settings in zip(optimizer.param_groups, saved["groups"], strict=False):
                group.update({name: _like(each, group.get(name)) for name, each in settings.items()})
            for weight, state in zip(weights_of(optimizer), saved["states"], strict=False):
                if state:
                    optimizer.state[weight] = {name: _restored(each, weight) for name, each in state.items()}

    def load_scale(self, scaler: Any) -> None:
        if id(scaler) not in self._loaded and scaler.is_enabled() and (scale := self._caught.get("scale")):
            self._loaded.add(id(scaler))
            scaler.load_state_dict(scaler.state_dict() | {"scale": scale})

    def call(self, called: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: Any) -> Any:
        """Returns the arguments that this call had in the caught step, and puts all else back as it was then."""
        key = _key(called)
        with torch.no_grad():
            if isinstance(called, torch.nn.Module) and id(called) not in self._loaded:
                self._load_model(called)
            calls = [each for each in self._caught["calls"] if each["key"] == key][self._calls[key] :]
            self._calls[key] += 1
            if not calls:
                return args, kwargs
            caught, own = calls[0], dict[Any, Any](enumerate(args)) | kwargs
            given = {
                name: map_tensors(partial(self._placed, own.get(name), device), value)
                for name, value in caught["given"].items()
            }
            for name, tensor in _nearby_tensors():
                if (values := caught["nearby"].get(name)) is not None and values.dtype == tensor.dtype:
                    tensor.data = self._placed(tensor, device, values)
        set_generators(caught["generators"])
        (version, words, spare), (name, keys, *others) = caught["random"], caught["numpy"]
        random.setstate((version, tuple(words.tolist()), spare))
        np.random.set_state((name, keys.numpy().astype(np.uint32), *others))
        return tuple(given.get(place, each) for place, each in enumerate(args)), kwargs | {
            name: each for name, each in given.items() if isinstance(name, str)
        }

    def _placed(self, beside: Any, device: Any, values: torch.Tensor) -> torch.Tensor:
        """Returns a copy of a tensor of the batch with only the wanted samples, on the device of its stand-in."""
        if self._samples is not None and values.dim() and len(values) == self.batch:
            values = values[self._samples]
        own = (each.device for each in pytree.tree_leaves(beside) if isinstance(each, torch.Tensor))
        return values.to(next(own, device), copy=True)

    def _load_model(self, model: torch.nn.Module) -> None:
        self._loaded.add(id(model))
        if not has_weights(model):
            return
        name, own = _name(model), dict(model.named_parameters()) | dict(model.named_buffers())
        for state in self._caught.get("models", {}).get(name, [])[self._models[name] :][:1]:
            for each in own.keys() & state.keys():
                if isinstance(own[each], torch.nn.Parameter) or own[each].shape == state[each].shape:
                    _load(each, own[each], state[each])
        self._models[name] += 1


def _other_generators() -> Caught:
    """Returns the states of Python's and NumPy's generators, with their hundreds of words as tensors."""
    version, words, spare = random.getstate()
    name, keys, *others = cast(tuple[Any, ...], np.random.get_state())
    return {
        "random": (version, torch.from_numpy(np.array(words, np.int64)), spare),
        "numpy": (name, torch.from_numpy(keys.astype(np.int64)), *others),
    }


def _load(name: str, weight: torch.Tensor, values: torch.Tensor) -> None:
    if (own := local(weight)).shape == values.shape:
        own.copy_(values)
    elif not internals.is_flattened(weight):  # FSDP1 has gathered a frozen one by the time of the call
        raise OwnTrouble(f"The caught step no longer fits the model: {name} has another shape. Monitor the job again.")


def _name(called: Any) -> str:
    own = internals.uncompiled(called)
    return str(getattr(own, "__name__", type(own).__name__))


def _key(called: Any) -> str:
    return f"{_name(called)} {torch.is_grad_enabled()}"


def _is_data(value: Any) -> bool:
    """Tells whether a value is made of plain things alone, and owes nothing to a model."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return type(value) in _PLAIN or (type(value) is torch.Tensor and not value.requires_grad and is_strided(value))


def _state_of(optimizer: Optimizer) -> Caught:
    def kept(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return {"values": local(value).detach(), "is_on_cpu": value.is_cpu, "is_sharded": quirks.is_sharded(value)}

    weights = weights_of(optimizer)
    states = [{name: kept(each) for name, each in optimizer.state.get(weight, {}).items()} for weight in weights]
    groups = [
        {name: each for name, each in group.items() if name != "params" and _is_data(each)}
        for group in optimizer.param_groups
    ]
    return {
        "weights": [local(each).detach() for each in weights],
        "states": states if _is_data(states) else [],
        "groups": groups,
    }


def _like(value: Any, own: Any) -> Any:
    return value.to(own, copy=True) if isinstance(value, torch.Tensor) and isinstance(own, torch.Tensor) else value


def _restored(kept: Any, weight: Any) -> Any:
    if not (isinstance(kept, dict) and "is_sharded" in kept):
        return kept
    values = kept["values"].to("cpu" if kept["is_on_cpu"] else weight.device, copy=True)
    if not kept["is_sharded"]:
        return values
    local(state := torch.empty_like(weight, dtype=values.dtype, requires_grad=False)).copy_(values)
    return state


def _nearby_tensors() -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the plain tensors in the variables of each function that has led here, but for torch's and kbisect's."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        home, code = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code
        # Before Python 3.13, a look at a function's variables would alter the dict that it has got from `locals()`.
        is_shared = code.co_flags & inspect.CO_OPTIMIZED and not {"locals", "vars"}.isdisjoint(code.co_names)
        if home != "torch" and not (is_shared or is_kbisect_file(code.co_filename)):
            variables = frame.f_locals
            found = [
                each for name, value in list(variables.items()) for each in _tensors_in(value, f"{code.co_name}.{name}")
            ]
            # Before Python 3.13 this is a copy that the frame keeps, and it would keep the step's tensors alive.
            if type(variables) is dict and code.co_flags & inspect.CO_OPTIMIZED and not sys.gettrace():
                variables.clear()
            yield from found
        if home == "__main__" and code.co_name == "<module>":
            break


def _tensors_in(value: Any, name: str, depth: int = _DEEPEST) -> Iterator[tuple[str, torch.Tensor]]:
    if (kind := type(value)) is torch.Tensor:
        if _is_data(value) and value.nbytes <= limits.NEARBY_BYTES and not (value.is_meta or value.is_inference()):
            yield name, value
    elif depth and (issubclass(kind, list | tuple | dict | UserDict)) and len(value) <= _MOST_ITEMS:
        for key, each in value.items() if issubclass(kind, Mapping) else enumerate(value):
            if type(key) in (int, str):
                yield from _tensors_in(each, f"{name}[{key}]", depth - 1)
