"""Tensors with a band on either side, so that a kernel which strays shows itself."""

import math

import torch

# Bytes. A multiple of every alignment that a kernel may count on.
_BAND = 1 << 16
_PATTERN = 0x5A


class StrayWriteError(RuntimeError):
    outputs: object = None  # as the kernel left them


class Guarded:
    """An input's bands hold infinity, which neither a maximum nor a product with 0 swallows."""

    def __init__(self, like: torch.Tensor, name: str, is_output: bool, device: torch.device) -> None:
        self.name = name
        size = like.element_size()
        span = like.numel() and 1 + sum((n - 1) * stride for n, stride in zip(like.shape, like.stride(), strict=True))
        self._bytes = torch.full((2 * _BAND + span * size,), _PATTERN, dtype=torch.uint8, device=device)
        values = self._bytes.view(like.dtype)
        self.tensor = values.as_strided(like.shape, like.stride(), _BAND // size)
        if is_output:
            self._bytes[_BAND:-_BAND] = 0xFF  # NaN in every floating-point type, and -1
        else:
            if like.is_floating_point() and size > 1:
                values.fill_(math.inf)
            values[_BAND // size : -_BAND // size] = like.detach().as_strided((span,), (1,))
        self._band = self._bytes[:_BAND].clone()

    @property
    def is_breached(self) -> torch.Tensor:
        """On the device, so that all buffers cost one wait."""
        return ((self._bytes[:_BAND] != self._band) | (self._bytes[-_BAND:] != self._band)).any()

    def complaint(self) -> str:
        size = self.tensor.element_size()
        if (after := (self._bytes[-_BAND:] != self._band).nonzero()).numel():
            return f"it wrote past the end of {self.name}, first at {int(after[0]) // size + 1} beyond its last element"
        before = (self._bytes[:_BAND] != self._band).nonzero()
        return f"it wrote before the start of {self.name}, at index -{(_BAND - 1 - int(before[-1])) // size + 1}"


def check_bands(buffers: list[Guarded], outputs: object) -> None:
    for buffer, is_breached in zip(buffers, torch.stack([each.is_breached for each in buffers]).tolist(), strict=True):
        if is_breached:
            error = StrayWriteError(buffer.complaint())
            error.outputs = outputs
            raise error
