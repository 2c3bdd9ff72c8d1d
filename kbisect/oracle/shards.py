"""A rank's own shards of the weights and their gradients, and where each lies in the whole tensor."""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from kbisect.instrument import internals
from kbisect.model import quirks
from kbisect.oracle.leaves import local
from kbisect.oracle.weights import Weights


@dataclass(frozen=True)
class Shard:
    """Where one rank's part of a tensor lies."""

    shape: tuple[int, ...]  # of the whole
    starts: tuple[int, ...] = ()  # along each dimension, or none if it is the whole
    is_flat: bool = False  # it is a stretch of the flattened tensor, and has one start
    replicas: tuple[int, ...] = ()  # the ranks that are declared to hold the same values
    is_inferred: bool = False  # nothing declares that, but the model's other weights are tensor parallel
    terms: tuple[int, ...] = ()  # of a gradient that is yet to be reduced: the ranks whose values add up to it
    is_mean: bool = False  # and that sum is then divided by their number

    def within(self, whole: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
        """Returns the view of the whole tensor that this rank's part stands for."""
        if self.is_flat:
            return whole.reshape(-1)[self.starts[0] : self.starts[0] + part.numel()].view(part.shape)
        return whole[tuple(slice(start, start + size) for start, size in zip(self.starts, part.shape, strict=False))]

    def reduced(self, parts: Mapping[int, torch.Tensor], rank: int) -> torch.Tensor:
        """Returns a rank's part as it would be once the ranks' terms had been added up."""
        if not self.terms:
            return parts[rank]
        terms = torch.stack([parts[each] for each in self.terms])
        return terms.mean(0) if self.is_mean else terms.sum(0)


def joined(parts: Mapping[int, torch.Tensor], shards: Mapping[int, Shard]) -> torch.Tensor:
    """Returns the whole tensor, from each rank's part. Where ranks hold the same place, the first counts."""
    rank, first = next(iter(parts.items()))
    if first.numel() == math.prod(shards[rank].shape):
        return shards[rank].reduced(parts, rank).reshape(shards[rank].shape)
    whole = first.new_zeros(shards[rank].shape)
    for rank, part in reversed(list(parts.items())):
        shards[rank].within(whole, part).copy_(shards[rank].reduced(parts, rank))
    return whole


def own_parts(weights: Weights, tensors: Weights | None = None) -> Weights:
    """Returns this rank's shards of the weights, or of `tensors` that go with them, as views with their names."""
    parts: Weights = {}
    for name, tensor in (weights if tensors is None else tensors).items():
        pieces = internals.flat_pieces(weights.get(name))
        if pieces and tensor.shape == weights[name].shape:  # between two synchronisations a gradient is not sharded
            prefix = name.removesuffix(internals.FLAT_WEIGHT)
            parts |= {
                prefix + internals.uncompiled_name(each): tensor.detach()[place] for each, _, _, place, _ in pieces
            }
        elif (own := local(tensor)).numel():
            parts[name] = own
    return parts


def shards_of(weights: Weights, wrappers: Iterable[torch.nn.Module], has_fsdp: bool) -> dict[str, Shard]:
    """Returns where each of `own_parts` lies. `wrappers` are torch's round any module, which know that for some."""
    known: dict[int, Shard] = {}
    for wrapper in wrappers:
        for _, weight, shape, _, start in internals.flat_pieces(getattr(wrapper, internals.FLAT_WEIGHT, None)):
            known[id(weight)] = Shard(shape, (start,), is_flat=True)
        if isinstance(wrapper, torch.nn.parallel.DistributedDataParallel) and not internals.has_own_reduction(wrapper):
            ranks = tuple(torch.distributed.get_process_group_ranks(wrapper.process_group))
            own = (each for name, each in wrapper.module.named_parameters() if name not in wrapper.parameters_to_ignore)
            known |= {id(each): Shard(tuple(each.shape), replicas=ranks) for each in own if not quirks.is_sharded(each)}
    # Tensor parallelism leaves the weights that it does not deal out as they are, to be the same on all its ranks.
    meshes = [each.device_mesh for each in weights.values() if quirks.is_sharded(each)]  # type: ignore[attr-defined]
    beside = tuple(meshes[0].mesh.flatten().tolist()) if meshes and not has_fsdp else ()
    shards = {}
    for name, weight in weights.items():
        if pieces := internals.flat_pieces(weight):
            prefix = name.removesuffix(internals.FLAT_WEIGHT)
            for each, _, shape, _, start in pieces:
                shards[prefix + internals.uncompiled_name(each)] = Shard(shape, (start,), is_flat=True)
        elif quirks.is_sharded(weight):
            shards[name] = _shard_of(weight)
        else:
            shards[name] = known.get(id(weight)) or Shard(tuple(weight.shape), replicas=beside, is_inferred=True)
    return shards


def _shard_of(weight: Any) -> Shard:
    def ranks_along(dims: list[bool]) -> tuple[int, ...]:
        places = zip(dims, weight.device_mesh.get_coordinate() or (), strict=False)
        return tuple(weight.device_mesh.mesh[tuple(slice(None) if on else at for on, at in places)].flatten().tolist())

    starts = tuple(weight.__create_chunk_list__()[0].offsets)
    shard = Shard(
        tuple(weight.shape), starts, replicas=ranks_along([each.is_replicate() for each in weight.placements])
    )
    placements = getattr(weight.grad, "placements", ())
    if not (partial := [each for each in placements if each.is_partial()]):
        return shard
    terms = ranks_along([each.is_partial() for each in placements])
    return replace(shard, terms=terms, is_mean=partial[0].reduce_op == "avg")


def placements_of(tensors: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(each.placements) for name, each in tensors.items() if quirks.is_sharded(each)}


def summed(tensor: Any) -> Any:
    """Returns a tensor with its ranks' terms added up, if each holds only one. Two right runs may have other terms.

    That takes a collective, so it is only for a place that all those ranks reach together.
    """
    if not _term_dims(tensor):
        return tensor
    whole = sys.modules["torch.distributed.tensor"].Replicate()
    return tensor.redistribute(placements=[whole if each.is_partial() else each for each in tensor.placements])


def share_out(total: torch.Tensor, terms: Any) -> None:
    """Overwrites each rank's term, so that they add up to `total`, which `summed` made of them."""
    if total is not terms:
        count = math.prod(
            terms.device_mesh.size(dim) for dim in _term_dims(terms) if terms.placements[dim].reduce_op == "sum"
        )
        local(terms).copy_(local(total) / count)


def _term_dims(tensor: Any) -> list[int]:
    return [dim for dim, each in enumerate(tensor.placements) if each.is_partial()] if quirks.is_sharded(tensor) else []
