"""The prompt at the failing call, the source behind a finding, and a project's defaults."""

import pytest
from test_terminal import Terminal

from kbisect.errors import UsageError
from kbisect.export.text import times
from kbisect.model.project import over_defaults, read_defaults

SCRIPT = """\
import torch
from torch import nn


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        s = x.sigmoid()
        return gradient * s * (1 + x * (1 + s))


def fast_silu(self, x):
    return Silu.apply(x)


nn.SiLU.forward = fast_silu
model = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(2):
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_from_a_broken_script_to_fixed_by_keyboard(project):
    project.write("train.py", SCRIPT)
    editor = project.write("editor", '#!/bin/sh\necho "$@" > opened\nsed -i "s/(1 + s)/(1 - s)/" "$2"\n')
    editor.chmod(0o755)
    terminal = Terminal(project, "tui", EDITOR=str(editor))

    def answer(keys, *texts):
        terminal.seen = ""
        terminal.type(keys)
        terminal.expect(*texts)

    back_in_the_app = ("\x1b[?1049h", "Its backward pass")  # the alternate screen, and what is drawn on it
    terminal.expect("your script")
    answer("c", "The command")
    answer("python train.py\r", "\x1b]2;kbisect: train-1, found")
    assert "\a" in terminal.read()
    answer("C", "Its backward pass, train.py:11")
    answer("I", "(Pdb)")
    # Each key waits for its prompt, because a terminal drops a Ctrl+D that comes before readline is reading.
    answer("n\r", "s = x.sigmoid()", "(Pdb)")
    answer("q\r", ">>> ")
    answer("list(x.shape), list(actual_gradients)\r", "([1, 1], ['x'])", ">>> ")
    answer("check(lambda self, x: x * x.tanh())\r", "Wrong result", ">>> ")
    answer("check(lambda self, x: x * x.sigmoid())\r", "Right on this call", ">>> ")
    answer("\x04", *back_in_the_app)
    answer("\x04", "float32 [4, 8]", ">>> ")  # ctrl+d, in the app
    answer("\x04", *back_in_the_app)
    answer("o", *back_in_the_app)
    assert "(1 - s)" in (project.folder / "train.py").read_text()
    assert (project.folder / "opened").read_text().split() == ["+11", str(project.folder / "train.py")]
    answer("R", "1 fixed")
    terminal.type("q")
    assert terminal.exit_code() == 0


@pytest.mark.slow
def test_the_prompt_and_the_source_on_the_command_line(project):
    project.write(
        "train.py",
        SCRIPT.replace("nn.SiLU.forward = fast_silu", "class Act(nn.Module): forward = fast_silu").replace(
            "nn.SiLU()", "Act()"
        ),
    )
    (finding,) = project.json("run", "--", "python", "train.py")["findings"]
    assert (finding["check"], finding["defined_at"], finding["is_in_backward"]) == ("gradient", "train.py:11", True)
    (listing,) = project.json("show", "--source")["sources"]
    assert listing["text"].splitlines()[-1] == "    return gradient * s * (1 + x * (1 + s))"
    done = project.anew().run("debug", "--real", stdin="x.shape\ncheck()\ncheck(torch.nn.functional.silu)\n")
    assert done.returncode == 0, done.stderr
    assert "torch.Size([4, 8])" in done.stdout
    assert (done.stdout.count("Wrong gradient"), done.stdout.count("Right on this call")) == (2, 1)


def test_one_error_is_one_number_in_every_view():
    assert times(27_309.4) == times(27_310.0) == "27,300×"


def test_a_projects_defaults_are_found_from_a_folder_within_it(tmp_path):
    table = 'trust = ["Liger*"]\nallow-writes = ["out"]\nsteps = 3\ntimeout = 60\nreference = {Fused = "a.b"}'
    (tmp_path / "pyproject.toml").write_text(f"\ufeff[tool.kbisect]\r\n{table}\n")
    (inner := tmp_path / "src").mkdir()
    assert over_defaults({"trust": ["Mine"], "steps": 5, "timeout": None}, read_defaults(inner)[1]) == {
        "reference": ["Fused=a.b"],
        "trust": ["Liger*", "Mine"],
        "allow_writes": [str(tmp_path / "out")],
        "steps": 5,
        "timeout": 60,
    }


@pytest.mark.parametrize("table", ["step = 3", "steps = 'three'", "trust = ["])
def test_bad_defaults_name_their_file(tmp_path, table):
    (tmp_path / "pyproject.toml").write_text(f"[tool.kbisect]\n{table}\n")
    with pytest.raises(UsageError, match=r"pyproject\.toml cannot be read.*Its keys are"):
        read_defaults(tmp_path)


def test_a_hunt_takes_the_defaults_and_says_so(project):
    project.write("pyproject.toml", "[tool.kbisect]\ntimeout = 77\nsteps = 2\n")
    result = project.json("run", "--arg=x", "--repeat=1", "--fail-regex=late", "--", "true")
    assert "timeout = 77" in result["stderr"] and "steps" not in result["stderr"]
    assert project.session("true-1").state.options.timeout == 77
