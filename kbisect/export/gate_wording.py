"""The gate's lines and the mutation scores, in words."""

from typing import Any

from kbisect.model.result import Result
from kbisect.model.trial import Status

Row = dict[str, Any]


def gate_headline(result: Result) -> str:
    passed, total = sum(row["passed"] for row in result.validation), len(result.validation)
    did = "pass the gate" if any(row["suites"] for row in result.validation) else "compile"
    gate = f"{passed} of {total} kernels {did}"
    if not result.mutation:
        return gate
    refused = f"; {gate}, and only those are mutated" if passed < total else ""
    return f"{_share(result.mutation)} mutants killed{refused}"


def gate_lines(result: Result) -> list[str]:
    lines = []
    for kernel in (row for row in result.validation if not (result.mutation and row["passed"])):
        for suite in kernel["suites"]:
            if suite["status"] == Status.PASS:
                remark = f"{suite['margin']:.2f} of the limit"
            else:
                remark = "" if suite["max_diff"] is None else f"largest difference {suite['max_diff']:.3g}; "
                remark += suite["detail"]
            lines.append(f"{_word(suite['status'])}  {kernel['kernel']:<11} {suite['suite']:<22} {remark}")
        if not kernel["suites"]:
            lines.append(f"{_word(kernel['status'])}  {kernel['kernel']:<11} {kernel['detail'] or 'compiles'}")
    return lines + (_mutation_lines(result.mutation) if result.mutation and result.mutation["total"] else [])


def _mutation_lines(scores: Row) -> list[str]:
    lines = [
        f"\nSurvived: {each['id']} ({each['family']})\n{each['diff'].split(chr(10), 3)[3]}"
        for each in scores["survivors"]
    ]
    lines += ["", *(f"{name:<17}{_share(tally)}" for name, tally in scores["by_family"].items())]
    for name, kernel in scores["by_kernel"].items():
        lines += [
            "",
            f"{name}: {_share(kernel)}. As many are killed by: {'; '.join(kernel['fewest_suites']) or 'none'}.",
        ]
        lines += [f"  {suite:<24}{_share(kernel | {'killed': killed})}" for suite, killed in kernel["by_suite"].items()]
    dropped, theirs = scores["dropped"], scores | {"killed": scores["killed_by_kernelbench_rule"]}
    return [
        *lines,
        "",
        f"KernelBench's rule, on the same runs, kills {_share(theirs)}.",
        f"{scores['crashed_or_hung']} crashed or hung, and {scores['unjudged']} could not be judged. Dropped: "
        f"{dropped['not_compiling']} that do not compile, and {dropped['same_code']} that compile to the same code.",
    ]


def _share(tally: Row) -> str:
    return f"{tally['killed']} of {tally['total']}" + (
        f" ({tally['killed'] / tally['total']:.0%})" if tally["total"] else ""
    )


def _word(status: str) -> str:
    return "PASS" if status == Status.PASS else "FAIL"
