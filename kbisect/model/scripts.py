"""A script that might serve as a finding's repro."""

from dataclasses import dataclass

from kbisect.model.trial import Status


@dataclass
class Framing:
    """Lines that put a script in the finding's conditions."""

    before_torch: list[str]
    after_torch: list[str]
    before_call: list[str]


@dataclass
class Script:
    text: str
    needs: str  # in words
    tensors: str | None = None  # a file, which lasts until the next script is asked for
    status: Status = Status.PASS  # how it should fail
    detail: str = ""
    control: str | None = None  # a script like it, which must pass
    marker: str = ""  # the part of a traceback that shows the failure, where that is an assertion
    as_test: str = ""  # the same as a pytest file, where it reads better than a run of the script would
    following: str = ""  # the lines of it that make it test an edited kernel, and not its copy
