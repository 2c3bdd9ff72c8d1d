"""An architecture, a type and a workload as a hunt, with every kernel that fits it as a change."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import kbisect

STEPS, TOKENS = 8, 10
TEXT = [
    "The kernel was fast, but after a few hundred steps the loss began to drift and nobody could say why it did so.",
    "She turned the flags off one by one, and went home long after the last train had left the station that night.",
]


class Architecture(NamedTuple):
    load: Callable
    inputs: Callable  # from the step, with labels
    workloads: tuple[str, ...] = ("call", "training")
    prompt: Callable | None = None
    generate: dict = {}  # noqa: RUF012


class Kernel(NamedTuple):
    target: object  # a dotted name, or what tells the modules that it serves
    function: Callable
    workloads: tuple[str, ...] = ("call", "training", "generation")


def pretrained(kind, name, **config):
    import transformers

    transformers.logging.set_verbosity_error()
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **config)


def untrained(kind, **config):
    import transformers

    model = getattr(transformers, kind)
    model = model(model.config_class(initializer_range=0.08, **config))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.2 * torch.randn_like(weight)
    return model


def text(name, step, length=16):
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(name)(" ".join(TEXT * 2), return_tensors="pt").input_ids[0]
    return tokens[step : step + 2 * length].view(2, length).clone()


def hunt_of(cases, name, dtype, work):
    architecture = cases.ARCHITECTURES[name]
    torch.manual_seed(0)
    model = architecture.load().to(getattr(torch, dtype))
    batches = [architecture.inputs(step) for step in range(STEPS)]
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings > 10_000:
            module.requires_grad_(False)  # most of the time would go to comparing its gradient
    changes = []
    for label, kernel in (cases.RIGHT | cases.WRONG).items():
        if work in kernel.workloads and isinstance(kernel.target, str):
            changes.append(kbisect.Patch(kernel.target, kernel.function, name=label))
        elif work in kernel.workloads:
            sites = [site for site, module in model.named_modules() if kernel.target(module)]
            changes += [kbisect.Replace(site, kernel.function, name=label) for site in sites]
    keywords = {
        "call": {"inputs": lambda: dict(batches[0]), "outputs": lambda output: output.logits},
        "training": {
            "inputs": lambda step: dict(batches[step]),
            "optimizer": lambda model: torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr=1e-4),
            "steps": STEPS,
        },
        "generation": {
            "inputs": lambda: architecture.prompt(batches[0]),
            "generate": {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, **architecture.generate},
        },
    }
    return kbisect.Hunt(lambda: model, changes=changes, dtype=dtype, **keywords[work])
