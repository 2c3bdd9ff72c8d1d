"""Makes the reference pages and the result's JSON Schema from the code: python docs/generate.py"""

import dataclasses
import enum
import inspect
import json
import re
from pathlib import Path

import msgspec
import typer.main

import kbisect
from kbisect.cli.main import app
from kbisect.model.options import options_of
from kbisect.oracle import limits as oracle_limits
from kbisect.registry import ANALYSES

DOCS = Path(__file__).parent
MADE = "<!-- Made by docs/generate.py. -->"
MODEL = "\n\n\n".join(path.read_text() for path in sorted(DOCS.parent.glob("kbisect/model/*.py")))


def comments_of(name):
    """What the source says beside each field of a class or a TypedDict."""
    body = re.search(rf"^(class {name}\b|{name} = TypedDict).*?\n\n\n", MODEL + "\n\n", re.MULTILINE | re.DOTALL)
    return dict(re.findall(r'^ +"?(\w+)"?: .*  # (.*)$', body[0] if body else "", re.MULTILINE))


def table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def schema():
    def with_null(part):
        """A number that is not finite is printed as null."""
        if isinstance(part, list):
            return list(map(with_null, part))
        if not isinstance(part, dict):
            return part
        own = {"type": ["number", "null"]} if part.get("type") == "number" else {}
        return {key: with_null(value) for key, value in part.items()} | own

    whole = msgspec.json.schema(kbisect.Result)
    for name, definition in whole["$defs"].items():
        for field, comment in comments_of(name).items():
            definition.get("properties", {}).get(field, {})["description"] = comment
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **with_null(whole)}, indent=1) + "\n"


def spelt(parameter):
    words = ", ".join(parameter.opts + parameter.secondary_opts)
    if not words.startswith("-"):
        return f"`{parameter.metavar or words.upper()}`"
    return f"`{words}`" if parameter.is_flag else f"`{words} {parameter.metavar or parameter.name.upper()}`"


def commands():
    def listed(parameters):
        return table(["", "meaning"], [[spelt(each), each.help or ""] for each in parameters])

    every = typer.main.get_command(app).commands
    own = {name: [each for each in command.params if not each.hidden] for name, command in every.items()}
    shared = [each for each in own["run"] if each.name in hunt_options()]
    parts = ["# Commands", MADE, "The exit codes are in [Hunts](hunts.md#the-result)."]
    for name, command in every.items():
        rest = [each for each in own[name] if each.name not in hunt_options()]
        takes_shared = len(own[name]) - len(rest) == len(shared)
        parts += [
            f"## kbisect {name}",
            command.help + (" It takes the [shared options](#shared-options)." if takes_shared else ""),
        ]
        parts.append(listed(rest if takes_shared else own[name]))
    return "\n\n".join([*parts, "## Shared options", listed(shared)]) + "\n"


def hunt_options():
    holders = (kbisect.model.options.Options, *ANALYSES)
    return {name for holder in holders for name, how in options_of(holder).items() if how.help and not how.at_start}


def described(name):
    thing = getattr(kbisect, name)
    parts, text = [f"## {name}"], inspect.getdoc(thing)
    text = re.sub(r"docs/(\w+\.md)", r"[\1](\1)", text)
    if isinstance(thing, enum.EnumType):
        return [*parts, text, ", ".join(f"`{each.value}`" for each in thing)]
    if thing in (kbisect.Result, kbisect.Finding):
        rows = [[f"`{each.name}`", comments_of(name).get(each.name, "")] for each in dataclasses.fields(thing)]
        return [*parts, text, table(["attribute, and key in JSON", "meaning"], rows)]
    if not (isinstance(thing, type) and issubclass(thing, Exception)):
        private = [each.name for each in getattr(thing, "__dataclass_fields__", {}).values() if not each.repr]
        given = inspect.signature(thing).parameters.values()
        parameters = [each.replace(annotation=each.empty) for each in given if each.name not in private]
        parts.append(f"`kbisect.{name}{inspect.Signature(parameters)}`".replace("<factory>", "{}"))
    return [*parts, text]


def api():
    opening = "Where a function takes `**options`, they are the [command's](commands.md), with underscores."
    names = sorted(kbisect.__all__, key=lambda name: name[0].isupper())
    return "\n\n".join(["# Python API", MADE, opening, *(part for name in names for part in described(name))]) + "\n"


def limits():
    """A table for each section of limits.py. A limit's reason is the comment beside it, or else the one above it."""
    parts = [
        "# Limits",
        MADE,
        "The numbers by which [the oracle](oracle.md) judges. A rounding is half a type's epsilon.",
    ]
    for section in Path(oracle_limits.__file__).read_text().split("\n# == ")[1:]:
        title, _, body = section.partition("\n")
        found = re.findall(r"^(?:# (.*)\n)?(\w+) = (.*?)(?:  # (.*))?$", body, re.MULTILINE)
        rows = [[f"`{name}`", f"`{value}`", beside or above] for above, name, value, beside in found]
        parts += [f"## {title}", table(["limit", "value", "meaning"], rows)]
    return "\n\n".join(parts) + "\n"


PAGES = {"api.md": api, "limits.md": limits, "commands.md": commands, "result.schema.json": schema}

if __name__ == "__main__":
    for page, make in PAGES.items():
        (DOCS / page).write_text(make(), encoding="utf-8")
