"""The model and the input that AutoKernel's options describe."""

import importlib
import inspect
import os
import sys
from pathlib import Path
from typing import Any

import torch

from kbisect.errors import UsageError, did_you_mean
from kbisect.execution.importing import import_file
from kbisect.workloads.autokernel.traits import ModelSpec


def load_model(given: ModelSpec, dtype: torch.dtype) -> torch.nn.Module:
    sys.path.append(os.getcwd())
    try:
        module = import_file(Path(given["model"])) if "model" in given else importlib.import_module(given["module"])
    except ModuleNotFoundError as error:
        raise UsageError(f"Cannot import the model: {error}. Install it, or check the name.") from None
    name, where = given["class_name"], given.get("model") or given["module"]
    if (kind := getattr(module, name, None)) is None:
        raise UsageError(f"{where} has no class {name!r}.{did_you_mean(name, dir(module))}")
    if "pretrained" not in given:
        model = kind()
    elif not hasattr(kind, "from_pretrained"):
        raise UsageError(f"{name} has no from_pretrained, so --pretrained cannot be used with it.")
    elif kind.__module__.startswith("transformers."):
        # transformers may put in kernels of its own, and the reference must have none.
        model = kind.from_pretrained(given["pretrained"], dtype=dtype, use_kernels=False)
    else:
        model = kind.from_pretrained(given["pretrained"])
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"{name}() is a {type(model).__name__}, not a torch.nn.Module.")
    return model


def make_inputs(model: Any, shape: list[int]) -> Any:
    """Tokens for a model that starts with an embedding, and normal values otherwise."""
    first = next((part for part in model.modules() if any(True for _ in part.parameters(recurse=False))), None)
    takes_ids = "input_ids" in inspect.signature(model.forward).parameters
    table = next((part for part in model.modules() if isinstance(part, torch.nn.Embedding)), None)
    if table is None or not (takes_ids or first is table):
        return torch.randn(shape)
    tokens = torch.randint(table.num_embeddings, shape)
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return {"input_ids": tokens, **({"decoder_input_ids": tokens} if has_decoder else {})} if takes_ids else tokens
