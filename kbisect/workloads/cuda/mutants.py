"""Small faults for CUDA source, by rules over its text. The compiler weeds out those that make no sense."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_NOT_CODE = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\])*"|^[ \t]*#(?:\\\n|[^\n])*', re.DOTALL | re.MULTILINE)
_INTEGER = r"(?:int|long|short|unsigned|size_t|u?int\d+_t)"
_FLOAT = r"(?<![\w.])(?:\d+\.\d*|\.\d+|\d+(?=e))(?:e[-+]?\d+)?f?(?![\w.])"
_AFTER_A_VALUE = r"(?:(?<=[\w)\]])|(?<=[\w)\]] ))"
_OPERATORS = {"+": "-", "-": "+", "*": "+", "/": "*", "%": "/", "+=": "-= =", "-=": "+=", "*=": "+=", "/=": "*="}
_FUNCTIONS = {"fmaxf": "fminf", "fminf": "fmaxf", "max": "min", "min": "max", "expf": "exp2f", "exp": "exp2"}
_FUNCTIONS |= {"logf": "log2f", "log": "log2", "rsqrtf": "sqrtf", "sqrtf": "rsqrtf", "erff": "tanhf", "tanhf": "erff"}
_FUNCTIONS |= {"fabsf": ""}

# A family, a pattern, and what may stand for it. The rules for operators, brackets and parameters need more context.
_RULES = [
    ("arithmetic", r"(?<=[(,=?:])\s?-(?=[A-Za-z_(])", [""]),
    ("indexing", r"(?<=Idx\.|Dim\.)x\b", ["y"]),
    ("indexing", r"(?<=Idx\.|Dim\.)[yz]\b", ["x"]),
    ("indexing", r"\bthreadIdx\b", ["blockIdx"]),
    ("indexing", r"\bblockIdx\b", ["threadIdx"]),
    ("indexing", r"\bblockDim\b", ["gridDim"]),
    ("indexing", r"\bgridDim\b", ["blockDim"]),
    ("indexing", r"(?<=>>= |<<= )1\b", ["2"]),
    ("boundary", r"(?<![<\-])<(?![<=])", ["<=", "+ 1 <"]),
    ("boundary", r"(?<![>\-])>(?![>=])", [">="]),
    ("boundary", r"(?<![<])<=", ["<"]),
    ("boundary", r"(?<![>])>=", [">"]),
    ("boundary", r"&&", ["||"]),
    ("boundary", r"\|\|", ["&&"]),
    ("boundary", r"(?<=[^=!<>]= )0(?=;)", ["1"]),
    ("boundary", r"(?:(?<=> )|(?<=== ))0\b(?!\.)", ["1"]),
    ("synchronisation", r"\b__syncthreads\(\)", ["", "__syncwarp()"]),
    ("synchronisation", r"\b__(?:syncwarp|threadfence\w*)\(\)", [""]),
    ("synchronisation", r"\b__shared__ ", [""]),
    ("synchronisation", r"\b__shfl_(?:down|xor)_sync\b", ["__shfl_up_sync"]),
    ("synchronisation", r"\batomicAdd\(([^,;]+), *([^;]+)\)(?=;)", [r"*(\1) += \2"]),
    ("precision", r"\b(expf|logf|sinf|cosf|powf)\b", [r"__\1"]),
    ("precision", r"\bdouble\b", ["float"]),
    ("precision", r"(?<![\w.])(\d*\.\d\d\d)\d+", [r"\1"]),
    ("semantic", r"-(?:INFINITY|FLT_MAX)\b", ["0.0f"]),
    *(("semantic", rf"\b{old}(?=\()", [new]) for old, new in _FUNCTIONS.items()),
]
Edit = tuple[str, int, int, str]  # a family, where it starts and ends, and the new text


@dataclass(frozen=True)
class Mutant:
    label: str
    family: str
    line: int
    before: str  # the whole lines that differ
    after: str
    text: str


def mutants_of(text: str) -> list[Mutant]:
    code = _bodies(text)
    mutants: dict[str, Mutant] = {}
    edits = [*_by_rule(code), *_operators(code), *_brackets(code), *_statements(code), *_values(text, code)]
    for family, start, end, new in sorted(edits, key=lambda edit: edit[1]):
        first, last = text.rfind("\n", 0, start) + 1, (text + "\n").index("\n", end)
        line, old = text.count("\n", 0, start) + 1, text[start:end]
        label = f"{line}:{start - first + 1} {_brief(old)}→{_brief(new)}"
        after = text[first:start] + new + text[end:last]
        mutants.setdefault(label, Mutant(label, family, line, text[first:last], after, text[:start] + new + text[end:]))
    return list(mutants.values())


def _bodies(text: str) -> str:
    """Returns the text with all but the code inside functions blanked out, so that each place in it stays the same."""
    code = _NOT_CODE.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)
    kept, depth = [], 0
    for place, letter in enumerate(code):
        if letter == "{" and (depth or re.search(r"\)[\w\s]*$", code[max(0, place - 80) : place])):
            depth += 1
        kept.append(letter if depth or letter == "\n" else " ")
        depth -= letter == "}" and depth > 0
    return "".join(kept)


def _by_rule(code: str) -> Iterator[Edit]:
    for family, pattern, replacements in _RULES:
        for found in re.finditer(pattern, code):
            yield from ((family, *found.span(), found.expand(new)) for new in replacements)


def _operators(code: str) -> Iterator[Edit]:
    for found in re.finditer(rf"{_AFTER_A_VALUE}(?:[-+*/]=|(?<![-+])[-+*/%](?![-+>=]))", code):
        if not re.fullmatch(r"[\d.]e", code[found.start() - 2 : found.start()]):
            family = "indexing" if _is_about_places(code, found.start()) else "arithmetic"
            yield from ((family, *found.span(), new) for new in _OPERATORS[found[0]].split())


def _is_about_places(code: str, place: int) -> bool:
    line = code[code.rfind("\n", 0, place) + 1 : place]
    in_condition = re.search(r"\b(?:for|if|while) *\(", line) and line.count("(") > line.count(")")
    in_guard = "?" in code[place : (code + "\n").index("\n", place)] and line.count("(") > line.count(")")
    declares = re.match(rf"\s*(?:const\s+)?{_INTEGER}\b", line)
    return bool(line.count("[") > line.count("]") or in_condition or in_guard or declares)


def _brackets(code: str) -> Iterator[Edit]:
    for found in re.finditer(r"(?<=\[)[^\[\]\n]+(?=\])", code):
        if "__shared__" not in code[code.rfind("\n", 0, found.start()) + 1 : found.start()]:
            yield "indexing", *found.span(), f"{found[0]} + 1"
    for found in re.finditer(r"(?<=\bif \()((?:[^()\n]|\([^()\n]*\))+)(?=\))", code):
        yield "boundary", *found.span(), "true"
        yield "semantic", *found.span(), f"!({found[0]})"


def _statements(code: str) -> Iterator[Edit]:
    assignments = r"(?:^ *|(?<=\) ))(?P<declared>(?:const )?float )?"
    assignments += r"(?P<name>\w+(?:\[[^;=\n]*\])?) (?P<sign>\+?=) (?P<value>[^;\n]+);"
    for found in re.finditer(assignments, code, re.MULTILINE):
        name, value, start, end = found["name"], found["value"], found.start("name"), found.end("value")
        if not found["declared"]:
            yield "semantic", start, end, ""
        if not re.search(rf"\b{_INTEGER}\b[^;()]*\b{re.escape(name)}\b *[=,;]", code):
            for rounding in ("as_tf32", "as_bf16")[: 1 + (found["sign"] == "+=")]:
                total = f"{name} + {value}" if found["sign"] == "+=" else value
                yield "precision", start, end, f"{name} = {rounding}({total})"


def _values(text: str, code: str) -> Iterator[Edit]:
    for found in re.finditer(_FLOAT, code):
        yield "semantic", *found.span(), f"{2 * float(found[0].rstrip('f')) or 1.0}f"
    heads = list(re.finditer(r"__global__[^{;]*\{", text))
    for head, following in zip(heads, [*heads[1:], None], strict=False):
        sizes = re.findall(rf"\b{_INTEGER} (\w+) *[,)]", head[0])
        others = {name: ("indexing", sizes[place - 1]) for place, name in enumerate(sizes) if sizes[1:]}
        others |= dict.fromkeys(re.findall(r"\b(?:float|double) (\w+) *[,)]", head[0]), ("semantic", "0.0f"))
        for found in re.compile(r"\b\w+\b").finditer(code, head.end(), following.start() if following else len(code)):
            if found[0] in others:
                yield others[found[0]][0], *found.span(), others[found[0]][1]


def _brief(text: str) -> str:
    text = " ".join(text.split()) or "∅"
    return text if len(text) <= 24 else f"{text[:14]}…{text[-9:]}"
