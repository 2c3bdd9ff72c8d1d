"""What releases have offered and saved keeps working.

After adding to the public face, record it: python tests/test_contract.py. Nothing is ever taken out of tests/stored.
"""

import inspect
import json
import re
import shutil
import subprocess
import sys

import pytest
import typer
from support import ROOT, culprits

import kbisect
from kbisect.cli.main import app
from kbisect.hunts import current_result
from kbisect.model.options import Options, fuzz_settings, options_of
from kbisect.registry import ANALYSES, WORKLOADS
from kbisect.session.session import Session
from kbisect.session.state import FORMAT_VERSION

STORED = ROOT / "tests/stored"
INTERNAL = "may_lack_changes|project_references|diff_of|is_entry"  # no page of the manual shows these


def offered():
    """For each public thing, its parameters in order, with their defaults; or its flags; or its values."""
    face = {}
    for name in kbisect.__all__:
        thing = getattr(kbisect, name)
        if name in ("Outcome", "Status"):
            face[name] = [member.value for member in thing]
        elif not (inspect.isclass(thing) and issubclass(thing, Exception)):
            face[name] = [
                (f"{place}:" if each.kind == each.POSITIONAL_OR_KEYWORD and name not in ("Result", "Finding") else "")
                + each.name
                + "?" * (each.default is not each.empty)
                for place, each in enumerate(inspect.signature(thing).parameters.values())
            ]
    face["options of run"] = sorted(
        {*vars(Options()), *(name for part in (*WORKLOADS, *ANALYSES) for name in options_of(part))}
    )
    face["options of fuzz"] = list(inspect.signature(fuzz_settings).parameters)
    for name, command in typer.main.get_command(app).commands.items():
        face[f"kbisect {name}"] = [word for each in command.params for word in each.opts + each.secondary_opts]
    return {name: [part for part in parts if not re.search(INTERNAL, part)] for name, parts in face.items()}


def test_everything_that_was_offered_still_is():
    now = offered()
    for name, parts in json.loads((STORED / "contract.json").read_text()).items():
        assert set(parts) <= {*now[name], *(part.rstrip("?") for part in now[name])}, name
    assert now == json.loads((STORED / "contract.json").read_text()), "record the additions; see this file's opening"


def has_all_keys_of(old, new):
    if isinstance(old, dict):
        return all(key in new and has_all_keys_of(item, new[key]) for key, item in old.items())
    return all(map(has_all_keys_of, old, new)) and len(old) == len(new) if isinstance(old, list) else True


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_session_of_each_format_opens_whole_and_resumes(project, version):
    folder = shutil.copytree(STORED / f"format-{version}", project.folder / "sessions/old")
    saved = json.loads((STORED / f"format-{version}.json").read_text())
    shown = project.json("show", "old", "--trials")
    assert has_all_keys_of(saved, shown)
    for old, new in zip(saved["history"], shown["history"], strict=True):
        assert old.items() <= new.items()

    session = Session(folder)
    session.history.result = None  # from the trials themselves, not from the saved answer
    rebuilt = current_result(session).to_json()
    assert (culprits(rebuilt), rebuilt["pinned"], rebuilt["sites"]) == (
        culprits(saved),
        saved["pinned"],
        saved["sites"],
    )
    assert rebuilt["findings"][0]["shrunk"]["inputs"] == saved["findings"][0]["shrunk"]["inputs"]
    assert culprits(project.json("resume", "old", "--keep-results")) == culprits(saved)


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_shell_completion(project, shell):
    asking = {"COMP_WORDS": "kbisect val", "COMP_CWORD": "1", "_TYPER_COMPLETE_ARGS": "kbisect val"}
    done = project.run(_KBISECT_COMPLETE=f"complete_{shell}", _TYPER_COMPLETE_FISH_ACTION="get-args", **asking)
    assert "validate" in done.stdout


def test_version_and_types(project):
    assert project.run("--version").stdout == f"kbisect {kbisect.__version__}\n"
    assert (ROOT / "kbisect/py.typed").exists()
    code = "import kbisect, sys; kbisect.Hunt; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=project.environment).returncode == 0


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(parts)}" for name, parts in offered().items())
    (STORED / "contract.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
