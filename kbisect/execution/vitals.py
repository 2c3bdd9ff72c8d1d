"""The loss and the gradient's norm of the step in progress, kept on the device until they are asked for."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from kbisect.instrument.internals import scale_of, untraced
from kbisect.instrument.patches import wrap
from kbisect.oracle.leaves import local, map_tensors


class Reading:
    """Values on their way from the device. Asking for them waits for no work that was queued later."""

    def __init__(self, values: list[Any]) -> None:
        devices = set()

        def copied(tensor: torch.Tensor) -> torch.Tensor:
            devices.add(tensor.device)
            return tensor.to("cpu", non_blocking=tensor.is_cuda)

        self._copies: list[Any] = [map_tensors(copied, each) for each in values]
        self._events = [torch.cuda.current_stream(each).record_event() for each in devices if each.type == "cuda"]

    @property
    def has_arrived(self) -> bool:
        return all(each.query() for each in self._events)

    @property
    def values(self) -> list[Any]:
        for event in self._events:
            event.synchronize()
        return self._copies


def norms_of(tensors: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
    """Returns the norm of these tensors, or of this rank's shards of them, as a number for each device and type."""
    groups: dict[object, list[torch.Tensor]] = {}
    for tensor in (local(each).detach() for each in tensors if each is not None):
        if (
            type(tensor) is torch.Tensor
            and tensor.layout == torch.strided
            and tensor.is_floating_point()
            and tensor.element_size() > 1
        ):
            groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    # The norm of a float16 tensor may be too large for that type.
    return [
        torch.nn.utils.get_total_norm([each.float() for each in own] if own[0].dtype == torch.float16 else own)
        for own in groups.values()
    ]


class Vitals:
    def __init__(self) -> None:
        self.has_scaler = False
        self._losses: list[torch.Tensor] = []
        self._scale: torch.Tensor | None = None
        self._unclipped: torch.Tensor | None = None

    def install(self) -> None:
        """Hooks what would hide the true numbers: a loss scaler, and clipping."""

        def scale(usual: Callable[..., Any], scaler: Any, loss: Any) -> Any:
            scaled = usual(scaler, loss)
            if scaler.is_enabled() and not torch.compiler.is_compiling():
                self.has_scaler, self._scale = True, scale_of(scaler).clone()
            return scaled

        def clip(usual: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
            norm = usual(*args, **kwargs)
            if not torch.compiler.is_compiling():
                self._unclipped = local(norm).detach()
            return norm

        wrap(torch.amp.GradScaler, "scale", untraced(scale))
        wrap(torch.nn.utils, "clip_grad_norm_", untraced(clip, with_callees=False))

    def note_backward(self, roots: Any) -> None:
        if isinstance(roots, torch.Tensor) and roots.numel() == 1:
            loss = local(roots).detach().float().reshape(())
            self._losses.append(loss.clone() if self._scale is None else loss / self._scale.to(loss.device))
            self._losses = (
                [torch.sum(torch.stack(self._losses))]
                if len({each.device for each in self._losses}) == 1
                else self._losses
            )

    def measure(self, optimizers: list[torch.optim.Optimizer]) -> Callable[[], tuple[float | None, float]]:
        """Starts to read the step's loss and its gradient's norm before any clipping. The result waits for those."""
        weights = {id(each): each for own in optimizers for group in own.param_groups for each in group["params"]}
        norms = norms_of(each.grad for each in weights.values())
        # A fused optimizer is handed its gradients with the scale still in them.
        scale = next((own for each in optimizers if (own := getattr(each, "grad_scale", None)) is not None), None)
        norms = [each if scale is None else each / scale.to(each.device) for each in norms]
        count, unclipped = len(self._losses), [] if self._unclipped is None else [self._unclipped]
        reading = Reading([*self._losses, *unclipped, *norms])
        self._losses, self._unclipped = [], None

        def read() -> tuple[float | None, float]:
            values = list(map(float, reading.values))
            norm = math.hypot(*values[count + len(unclipped) :])
            return sum(values[:count]) if count else None, values[count] if unclipped and math.isfinite(norm) else norm

        return read
