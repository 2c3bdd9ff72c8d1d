"""The loss and the gradient's norm of the step in progress, kept on the device until they are asked for."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch

from kbisect.instrument import internals
from kbisect.instrument.internals import scale_of, untraced, version_of
from kbisect.instrument.patches import Scope, wrap
from kbisect.oracle.layouts import is_strided
from kbisect.oracle.leaves import local, map_plain
from kbisect.oracle.weights import loss_scale_of, weights_of

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Reading:
    """Values on their way from the device. Asking for them waits for no work that was queued later."""

    def __init__(self, values: list[Any]) -> None:
        devices = set()

        def copied(tensor: torch.Tensor) -> torch.Tensor:
            devices.add(tensor.device)
            return tensor.to("cpu", non_blocking=tensor.is_cuda)

        self._copies: list[Any] = map_plain(copied, values)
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
    for tensor in (each if type(each) in _PLAIN else local(each).detach() for each in tensors if each is not None):
        if type(tensor) in _PLAIN:
            groups.setdefault((tensor.device, tensor.dtype, tensor.layout), []).append(tensor)
    floats = (own for own in groups.values() if is_strided(own[0]) and own[0].is_floating_point())
    with torch.no_grad():  # the norm of a float16 tensor may be too large for that type
        wide = ([each.float() for each in own] if own[0].dtype == torch.float16 else own for own in floats)
        return [torch.stack(internals.each_norm(own)).norm() for own in wide if own[0].element_size() > 1]


def _states_of_gradients(weights: Iterable[torch.Tensor]) -> set[tuple[int, int]]:
    gradients = (each.grad for each in weights)
    return {(id(each), version_of(each)) for each in gradients if each is not None}


class Vitals:
    def __init__(self, own_work: Scope = nullcontext) -> None:
        self.has_scaler, self._own_work = False, own_work
        self._losses: list[torch.Tensor] = []
        self._scale: torch.Tensor | None = None
        self._unclipped: torch.Tensor | None = None
        self._clipped: set[tuple[int, int]] = set()  # the gradients that this is the norm of, as clipping left them

    def install(self) -> None:
        """Hooks what would hide the true numbers: a loss scaler, and clipping."""

        def scale(usual: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
            scaled = usual(scaler, outputs)
            if scaler.is_enabled() and not torch.compiler.is_compiling():
                with self._own_work():
                    self.has_scaler, self._scale = True, scale_of(scaler).clone()
            return scaled

        def clip(usual: Callable[..., torch.Tensor], parameters: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
            if torch.compiler.is_compiling():
                return usual(parameters, *args, **kwargs)
            weights = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            norm = usual(weights, *args, **kwargs)
            with self._own_work():
                self._unclipped, self._clipped = local(norm).detach(), _states_of_gradients(weights)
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
        weights = {id(each): each for own in optimizers for each in weights_of(own)}
        is_known = self._unclipped is not None and _states_of_gradients(weights.values()) <= self._clipped
        norms = [] if is_known else norms_of(each.grad for each in weights.values())
        scale = next((own for each in optimizers if (own := loss_scale_of(each)) is not None), None)
        norms = [each if scale is None else each / scale.to(each.device) for each in norms]
        count, unclipped = len(self._losses), [] if self._unclipped is None else [self._unclipped]
        reading = Reading([*self._losses, *unclipped, *norms])
        self._losses, self._unclipped = [], None

        def read() -> tuple[float | None, float]:
            values = list(map(float, reading.values))
            norm = math.hypot(*values[count + len(unclipped) :])
            return sum(values[:count]) if count else None, values[count] if unclipped and math.isfinite(norm) else norm

        return read
