"""The tokens that two generations fed back into their model, as text where the process has a tokenizer."""

import gc
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from kbisect.model.divergence import Texts

Tokens = dict[int, list[list[int]]]  # by step: the end of each sequence of the batch
_MOST_ROWS, _PROMPT, _MOST_TOKENS = 64, 24, 256


def note_tokens(tokens: Tokens, step: int, inputs: dict[str, Any]) -> None:
    for each in inputs.values():
        if isinstance(each, torch.Tensor) and each.dtype in (torch.int32, torch.int64) and each.dim() == 2:
            tokens[step] = each[:_MOST_ROWS, -1 if step else -_PROMPT :].tolist()
            return


def texts_of(expected: Tokens, actual: Tokens) -> Texts | None:
    if len(expected) < 2 or len(actual) < 2 or 0 not in expected:
        return None

    def sequence(tokens: Tokens, row: int) -> list[int]:
        return [rows[row][-1] for step, rows in sorted(tokens.items()) if step and row < len(rows)]

    def first_difference(row: int) -> int | None:
        pairs = zip(sequence(expected, row), sequence(actual, row), strict=False)
        return next((place for place, (one, other) in enumerate(pairs) if one != other), None)

    firsts = {row: first for row in range(len(expected[0])) if (first := first_difference(row)) is not None}
    row = min(firsts, key=firsts.__getitem__, default=0)
    prompt, spell, end = expected[0][row], _speller(), firsts.get(row, 0) + _MOST_TOKENS
    wanted, got = (spell(prompt + sequence(tokens, row)[:end]) for tokens in (expected, actual))
    size = len(prompt)
    return Texts(row=row, prompt=wanted[:size], expected=wanted[size:], actual=got[size:], first=firsts.get(row))


def _speller() -> Callable[[list[int]], list[str]]:
    """Only if the process holds exactly one vocabulary: with two, it is not known which the model speaks."""
    gc.unfreeze()  # what a template has loaded is hidden from the collector
    kinds = {type(each) for each in gc.get_objects()}
    kinds = {
        kind
        for kind in kinds
        if _defines(kind, "decode") and (_defines(kind, "vocab_size") or _defines(kind, "n_vocab"))
    }
    tokenizers: list[Any] = [each for each in gc.get_objects() if type(each) in kinds]

    def spell(ids: list[int]) -> list[str]:
        with suppress(Exception):
            if len({each.decode(ids) for each in tokenizers}) == 1:
                # A token's text can depend on the one before it.
                pairs = [(ids[max(0, place - 1) : place], token) for place, token in enumerate(ids)]
                decode = tokenizers[0].decode
                return [decode([*before, token]).removeprefix(decode(before)) for before, token in pairs]
        return [f" {each}" for each in ids]

    return spell


def _defines(kind: type, name: str) -> bool:
    return any(name in vars(base) for base in kind.__mro__)
