"""What a user's module holds.

Models take these methods' plain names for things of their own, such as `self.modules` for a list, or `parameters()` for
an optimizer's groups. So each is read through its `named_` form, on which torch itself relies.
"""

from collections.abc import Iterator

from torch import Tensor, nn


def modules_of(module: nn.Module) -> Iterator[nn.Module]:
    return (part for _, part in module.named_modules())


def parameters_of(module: nn.Module) -> Iterator[nn.Parameter]:
    return (weight for _, weight in module.named_parameters())


def own_parameters_of(module: nn.Module) -> list[nn.Parameter]:
    """Returns a module's weights, without those of its children."""
    return [weight for weight in module._parameters.values() if weight is not None]


def buffers_of(module: nn.Module) -> Iterator[Tensor]:
    return (buffer for _, buffer in module.named_buffers())
