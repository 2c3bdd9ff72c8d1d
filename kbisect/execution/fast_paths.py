"""Fast paths that transformers picks for a layer, each with the plain path that takes the same arguments."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional

from kbisect.changes.swaps import Function
from kbisect.execution.calls import Call
from kbisect.execution.kernels import Kernel
from kbisect.execution.ops import without_blind_rows
from kbisect.model.trial import Check
from kbisect.oracle import limits


class StockPath(Kernel):
    """A fast path that is plain torch, such as `sdpa`. It is only held against the plain path."""

    checks, is_stock = (Check.REFERENCE,), True

    def made_fit(self, call: Call, output: Any) -> Call | None:
        if not isinstance(self.reference, PlainAttention):
            return call
        if len(call.args) < 3 or math.prod(call.args[0].shape[:-1]) * call.args[1].shape[-2] > limits.OP_ELEMENTS:
            return None
        masks = [each if each is None else without_blind_rows(each) for each in call.args[3:4]]
        kwargs: dict[str, Any] = call.kwargs | {"dropout": 0.0}
        if kwargs.get("attention_mask") is not None:
            kwargs["attention_mask"] = without_blind_rows(kwargs["attention_mask"])
        return replace(call, args=(*call.args[:3], *masks, *call.args[4:]), kwargs=kwargs)


@dataclass
class PlainAttention:
    """A model's eager attention, which is handed as a mask what a fast path is told in other ways."""

    eager: Function
    path: str  # the fast path's name

    def __call__(
        self,
        module: Any,
        query: Any,
        key: Any,
        value: Any,
        attention_mask: Any = None,
        *,
        sliding_window: int | None = None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, None]:
        kwargs |= {"sliding_window": sliding_window} if sliding_window else {}
        is_additive = (
            torch.is_tensor(attention_mask) and attention_mask.dim() > 2 and attention_mask.is_floating_point()
        )
        if is_additive:
            return self.eager(module, query, key, value, attention_mask, **kwargs)[0], None
        seen = self._seen(module, query, key, attention_mask, kwargs)
        mask = query.new_zeros(seen.shape).masked_fill(~seen, torch.finfo(query.dtype).min)
        output = self.eager(module, query, key, value, mask, **kwargs)[0]
        return output * seen.any(-1).transpose(1, 2)[..., None], None  # fast paths give zeros for padding

    def _seen(self, module: Any, query: Any, key: Any, given: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        """Returns which keys each query sees, by batch and head."""
        batch, queries, keys = len(query), query.shape[2], key.shape[2]
        if hasattr(given, "mask_mod"):
            from torch.nn.attention.flex_attention import create_mask

            return create_mask(given.mask_mod, batch, 1, queries, keys, query.device)
        if given is not None and given.dim() > 2:
            return given.bool()[(None,) * (4 - given.dim())]  # type: ignore[no-any-return]
        # SDPA lays a longer row of keys, such as a static cache, from the first query on. The others end at the last.
        end = given.shape[-1] if given is not None else queries if self.path == "sdpa" and queries > 1 else keys
        columns = torch.arange(keys, device=query.device)
        back = torch.arange(end - queries, end, device=query.device)[:, None] - columns
        is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
        seen = (back >= 0 if is_causal else torch.ones_like(back, dtype=torch.bool)).expand(batch, 1, -1, -1)
        if self.path == "sdpa":  # it is given a mask wherever there is more to say
            return seen
        if window := kwargs.get("sliding_window"):
            seen = seen & (back.abs() < window)
        if given is not None:
            is_token = functional.pad(given.bool(), (0, keys - end))
            return seen & is_token[:, None, None] & is_token[:, None, end - queries : end, None]
        if (starts := kwargs.get("cu_seq_lens_k")) is not None and queries == keys:
            sequences = torch.bucketize(torch.arange(batch * keys, device=query.device), starts, right=True)
        elif "flash" in self.path and queries == keys and batch == 1 and kwargs.get("position_ids") is not None:
            sequences = (kwargs["position_ids"].reshape(-1)[:keys] == 0).cumsum(0)
        else:
            return seen
        return seen & (sequences.view(batch, 1, -1, 1) == sequences.view(batch, 1, 1, -1))
