"""A call of a distributed job as one that this rank can make by itself, on copies of its own shards."""

import importlib
import os
import weakref
from types import MethodType
from typing import Any

import torch

from kbisect.changes.module_registry import is_wrapper, own_class, unwrapped
from kbisect.changes.wrappers import bare
from kbisect.instrument import internals
from kbisect.model import quirks
from kbisect.oracle.guards import CollectiveError
from kbisect.oracle.layouts import exact_copy
from kbisect.oracle.leaves import is_inexact, local, map_tensors, named_tensors
from kbisect.oracle.parts import parameters_of


def is_a_rank() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class Lease:
    """Copies of modules keep their own methods for as long as this object lives.

    A module that holds one of its methods is in a reference cycle, so its weights would stay until a full collection.
    """


def on_own_shards(
    args: tuple[Any, ...], kwargs: dict[str, Any], lease: Lease
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the arguments with plain modules and tensors, which neither FSDP nor DDP knows of."""
    modules = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.nn.Module)]
    given = list(named_tensors((args, kwargs), "").values())
    weights = [each for module in modules for each in parameters_of(module)]
    is_cut = any(local(each).shape != each.shape for each in (*given, *weights))
    if is_cut and any(not is_inexact(each) and each.dtype != torch.bool for each in given):
        raise CollectiveError("its indices may point into another rank's shard")
    copies: dict[int, Any] = {}
    weakref.finalize(lease, _drop_methods, copies)
    args, kwargs = map_tensors(local, (args, kwargs))

    def plain(value: Any) -> Any:
        return _plain_module(value, copies) if isinstance(value, torch.nn.Module) else value

    return tuple(map(plain, args)), {name: plain(each) for name, each in kwargs.items()}


def _plain_module(module: torch.nn.Module, copies: dict[int, Any], is_part: bool = False) -> torch.nn.Module:
    """Returns a copy of a module with this rank's weights, and without the hooks that talk to other ranks."""
    is_unit = own_class(module) is not type(module) or (is_wrapper(module) and hasattr(module, internals.FLAT_WEIGHT))
    if is_part and is_unit:
        raise CollectiveError("it calls modules whose weights FSDP has sharded")
    module = unwrapped(module)
    if id(module) in copies:
        return copies[id(module)]  # type: ignore[no-any-return]
    copy: Any = object.__new__(own_class(module))
    copies[id(module)] = copy
    weights = dict(module._parameters)
    for name, value in vars(module).items():
        if isinstance(value, torch.Tensor) and value.requires_grad:  # as FSDP1 hands a module its weights
            weights[name] = value  # type: ignore[assignment]
        elif isinstance(value, MethodType) and value.__self__ is module:
            vars(copy)[name] = MethodType(value.__func__, copy)
        elif isinstance(value, dict):
            vars(copy)[name] = own = value.copy()
            for key in [key for key, each in own.items() if _is_distributed(each)]:
                del own[key]
        elif not _is_distributed(value):
            vars(copy)[name] = value
    weights.pop(internals.FLAT_WEIGHT, None)
    vars(copy)["_parameters"] = {name: _plain_weight(each, copies) for name, each in weights.items()}
    vars(copy)["_buffers"] = map_tensors(local, dict(module._buffers))
    vars(copy)["_modules"] = {
        name: each if each is None else _plain_module(each, copies, True) for name, each in module._modules.items()
    }
    return copy  # type: ignore[no-any-return]


def _drop_methods(copies: dict[int, Any]) -> None:
    for own in (vars(each) for each in copies.values() if isinstance(each, torch.nn.Module)):
        for name in [name for name, value in own.items() if isinstance(value, MethodType)]:
            del own[name]


def _plain_weight(weight: torch.Tensor | None, copies: dict[int, Any]) -> Any:
    if weight is not None and id(weight) not in copies:
        copies[id(weight)] = torch.nn.Parameter(exact_copy(local(weight)), weight.requires_grad)
    return copies.get(id(weight))


def _is_distributed(value: Any) -> bool:
    """Tells whether a hook, or something that a module holds, is torch.distributed's."""
    if isinstance(value, dict):
        return any(map(_is_distributed, value.values()))
    homes = (getattr(bare(value), "__module__", None) if callable(value) else None, type(value).__module__)
    return not isinstance(value, torch.Tensor) and any(
        str(each).startswith(quirks.DISTRIBUTED_PACKAGE) for each in homes
    )


def stand_as_rank(number: int, size: int) -> None:
    """Makes this process one rank of a group that has no other, for code that asks which rank it is."""
    os.environ.update(RANK=str(number), WORLD_SIZE=str(size))
    store = importlib.import_module(internals.FAKE_GROUP).FakeStore()
    torch.distributed.init_process_group("fake", rank=number, world_size=size, store=store)
