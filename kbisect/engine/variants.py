"""Trials that run otherwise than the hunt says, to answer a side question. They are no evidence for the search.

A variant is its question, then `=` and some words if it has any.
"""

from collections.abc import Mapping

from kbisect.wire import Message

SHADOW, SPEED, SANITIZE, UNBOUND = "shadow", "speed", "sanitize", "unbound"


def sized(sizes: Mapping[str, int]) -> str:
    return "sizes=" + " ".join(f"{name}:{size}" for name, size in sizes.items())


def capturing(status: str, sizes: Mapping[str, int]) -> str:
    return f"capture={status} {sized(sizes).partition('=')[2]}".strip()


def job_fields(variant: str) -> Message:
    question, _, rest = variant.partition("=")
    words = rest.split()
    if question in ("sizes", "capture"):
        sizes = {name: int(size) for name, _, size in (word.partition(":") for word in words) if size}
        return {"sizes": sizes} | ({"do": "capture", "status": words[0]} if question == "capture" else {})
    if question == "suites":
        return {"first_suite": int(rest)}
    fields: dict[str, Message] = {
        "stage": {"stage": rest},
        "parts": {"parts": words},
        SHADOW: {"do": "shadow"},
        SPEED: {"speed": True},
        UNBOUND: {"unbound": True},
        SANITIZE: {"do": "sanitize"},
    }
    return fields.get(question, {})


def looks_at_calls(variant: str) -> bool:
    return job_fields(variant).get("do") in ("shadow", "capture")
