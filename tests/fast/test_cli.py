"""Bad input, the commands that run nothing, and the lines of progress."""

import codecs

import pytest

import kbisect
from kbisect import UsageError
from kbisect.cli.output import ProgressPrinter
from kbisect.engine.events import Planned
from kbisect.model.assignments import read_configurations, read_flags
from kbisect.model.options import Options
from kbisect.model.result import Finding, Result
from kbisect.model.traits import Traits
from kbisect.model.trial import Status
from kbisect.process.jobs import Spec
from kbisect.search.model import Plan, Request
from kbisect.workloads.hunt_file.parent import DemoHunt


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "missing.py"], "does not exist"),
        (["run", "hunt.py", "--name", "../escape"], "cannot name a session"),
        (["run", "hunt.py", "--timeout", "nan"], "--timeout"),
        (["run", "hunt.py", "--jobs", "0"], "--jobs"),
        (["resume"], "no session"),
        (["show", "nonesuch"], "no session 'nonesuch'"),
        (["demo", "kernel"], "Did you mean kernels"),
        (["init"], "left as it is"),
        (["tui"], "needs a terminal"),
    ],
)
def test_bad_arguments(scripted, arguments, words):
    scripted.write("hunt.py", "mine")
    done = scripted.run(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
    assert [path.name for path in scripted.folder.iterdir()] == ["hunt.py"]


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda: kbisect.Hunt(model=list), "needs model= and inputs="),
        (lambda: kbisect.Hunt(test=list, changes=[kbisect.Replace("a", print)]), "use Patch"),
        (lambda: kbisect.Hunt(test=list, changes=["freezing"]), "takes Replace"),
        (lambda: kbisect.Flag("inductor.post_grad_custom_pre_pass", lambda graph: None), "name="),
        (lambda: kbisect.Env("A=B", "1"), "cannot be the name"),
    ],
)
def test_bad_declarations(declare, words):
    with pytest.raises(kbisect.UsageError, match=words):
        declare()


def test_an_unreadable_session_does_not_hide_the_others(scripted):
    scripted.write("sessions/broken/session.pkl", "junk")
    (listed,) = scripted.json("sessions")["sessions"]
    assert (listed["session"], listed["state"]) == ("broken", "unreadable")
    assert scripted.json("show", "broken")["exit"] == 2


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.json", b'{"inductor.freezing": true}'),
        ("a.json", codecs.BOM_UTF8 + b'{\r\n// why\r\n"freezing": true, /* and */\r\n}'),
        ("a.json", '{"options": {"torch._inductor.config.freezing": true}}'.encode("utf-16")),
        ("a.json", b"{'freezing': True}\n"),
        ("a.toml", codecs.BOM_UTF8 + b'"inductor.freezing" = True # why\r\n'),
        ("flägs 1.txt", b"freezing = true"),
        ("flags.yaml", b"# for speed\r\ninductor.freezing: true\r\n"),
        ("FLAGS.YML", b"\xef\xbb\xbf---\nfreezing: True"),
    ],
)
def test_flag_files_as_people_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_flags(tmp_path / name) == ["torch._inductor.config.freezing=True"]
    assert read_configurations(tmp_path / name) == [["torch._inductor.config.freezing=True"]]


@pytest.mark.parametrize(
    ("text", "words"), [("{", "line 1"), ("{}", "no flags"), ("3", "table of flags"), ('{"a": 1, "a": 2}', "twice")]
)
def test_bad_flag_files(tmp_path, text, words):
    (tmp_path / "flags.json").write_text(text)
    with pytest.raises(UsageError, match=words):
        read_flags(tmp_path / "flags.json")


def test_a_job_does_not_grow_with_the_number_of_replayed_sets():
    sets = [["a", "b"], ["c", "a"]]
    few, many = (
        Spec.of(DemoHunt(name="kernels"), Options(only=each), Traits()).options for each in (sets, sets * 5000)
    )
    assert few == many
    assert few.only == [["a", "b", "c"]]


@pytest.mark.parametrize("text", ["", "{}", "[]", "[[]]", "[{}]"])
def test_an_empty_replay_file_is_refused(scripted, text):
    scripted.hunt("changes, trial = toggles(2), lambda on: True")
    scripted.write("sets.json", text)
    assert "holds no configuration" in scripted.json("run", "hunt.py", "--replay", "sets.json")["error"]


def test_progress_announces_each_finding_once_and_says_when_it_is_narrowed(capsys):
    printer = ProgressPrinter(session=None, verbose=False)
    for sets in (["abc"], ["abc"], ["abc", "de"], ["b", "de"], ["b", "de"], ["b", "f"], ["g", "b", "f", "h"]):
        findings = [Finding("culprit", list(changes), Status.COMPILE_ERROR, "", 1.0, 0.999, []) for changes in sets]
        printer(Planned(Plan(Request(0, "search")), Result("hunt-1", "found", 0, findings)))
    said = capsys.readouterr().err.splitlines()
    assert said == ["found: a, b, c", "found: d, e", "narrowed to: b", "found: f", "found: g", "found: h"]
