"""The pickle, the journal, the lock and the sessions folder."""

import os
import pickle

import msgpack
import pytest

from kbisect import UsageError
from kbisect.model.changes import ChangeInfo
from kbisect.model.options import Options
from kbisect.model.trial import Status, Trial, Verdict
from kbisect.session.logs import HEAD_BYTES, TAIL_BYTES, LogWriter
from kbisect.session.session import Session
from kbisect.session.state import State
from kbisect.session.store import Store


def new_state():
    return State(
        {"kind": "demo", "name": "kernels"},
        Options(),
        changes=[ChangeInfo(f"c{index}", "toggle") for index in range(70)],
    )


def add_trial(session, number):
    trial = Trial(number, 1 << 69 | number, Verdict(Status.CRASH, "caf\udce9", frames=[("a.py", 1, "f", "", True)]))
    session.record("trial", **trial.to_record())
    return trial


@pytest.fixture
def saved(tmp_path):
    with Store(tmp_path).create(new_state(), "s", "s") as session:
        for number in (1, 2, 3):
            add_trial(session, number)
    return session.folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_trial_comes_back_as_it_was_recorded(saved):
    with Session(saved, write=True) as session:
        trial = add_trial(session, 4)
    assert Session(saved).history.trials[4] == trial
    with (saved / "trials.msgpack").open("rb") as file:
        assert len(list(msgpack.Unpacker(file))) == 4


def test_a_journal_cut_at_any_byte_of_its_last_record_loses_only_that_record(saved):
    journal = saved / "trials.msgpack"
    whole = journal.read_bytes()
    for length in range(2 * len(whole) // 3, len(whole)):
        journal.write_bytes(whole[:length])
        with Session(saved, write=True) as session:
            assert list(session.history.trials) == [1, 2]
            add_trial(session, 3)
        assert journal.read_bytes() == whole


def test_damage_in_the_middle_is_refused_and_can_be_salvaged(saved):
    journal = saved / "trials.msgpack"
    data = bytearray(journal.read_bytes())
    data[len(data) // 2] ^= 1
    journal.write_bytes(data)
    before = contents(saved)
    with pytest.raises(UsageError, match=r"damaged.*--salvage"):
        Session(saved, write=True)
    assert contents(saved) == before
    Session(saved, write=True, salvage=True).close()
    assert list(Session(saved).history.trials) == [1, 3]
    assert journal.read_bytes().startswith(data)


@pytest.mark.parametrize("name", ["session.pkl", "trials.msgpack"])
def test_garbage_is_refused(saved, name):
    (saved / name).write_bytes(b"not a session at all")
    with pytest.raises(UsageError, match="damaged"):
        Session(saved)


def test_a_newer_session_asks_for_an_upgrade(saved):
    plain = pickle.loads((saved / "session.pkl").read_bytes())
    (saved / "session.pkl").write_bytes(pickle.dumps(plain | {"format_version": 99}))
    with pytest.raises(UsageError, match=r"newer.*Upgrade"):
        Session(saved)


def test_opening_a_session_runs_nothing(saved, tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (saved / "session.pkl").write_bytes(pickle.dumps(Runs()))
    with pytest.raises(UsageError, match="plain values only"):
        Session(saved)
    assert not (tmp_path / "ran").exists()


def test_one_writer_at_a_time_and_a_reader_follows(saved):
    with Session(saved, write=True) as writer:
        with pytest.raises(UsageError, match="in use"):
            Session(saved, write=True)
        reader = Session(saved)
        assert reader.is_running_elsewhere
        add_trial(writer, 4)
        assert reader.refresh()
        assert 4 in reader.history.trials
    assert not reader.is_running_elsewhere


def test_undo_takes_back_decisions_in_turn(saved):
    with Session(saved, write=True) as session:
        session.mark(1, "good")
        session.record("pin", changes=["c1"], state="on")
        session.mark(1, "bad")
        session.record("undo")
    history = Session(saved).history
    assert (history.marks, history.pins) == ({1: "good"}, {"c1": "on"})


@pytest.mark.parametrize("name", ["../out", "/tmp/out", "a/b", "..", ".", "", "a\\b", "a\nb", "x" * 300])
def test_a_name_cannot_leave_the_sessions_folder(tmp_path, name):
    with pytest.raises(UsageError, match="cannot name a session"):
        Store(tmp_path / "sessions").create(new_state(), name, "s")
    assert not list(tmp_path.iterdir())


def test_a_taken_name_is_refused(saved):
    before = contents(saved)
    with pytest.raises(UsageError, match="kbisect resume s"):
        Store(saved.parent).create(new_state(), "s", "s")
    assert contents(saved) == before


def test_a_long_log_keeps_both_ends_and_marks_the_cut(tmp_path):
    log = LogWriter(tmp_path / "log")
    for piece in (b"first", *[b"x" * 70_000] * 50, b"last"):
        log.write(piece)
    log.close()
    text = (tmp_path / "log").read_bytes()
    assert text.startswith(b"first")
    assert text.endswith(b"last")
    assert f"{3_500_009 - HEAD_BYTES - TAIL_BYTES:,} bytes cut".encode() in text
    assert len(text) < HEAD_BYTES + TAIL_BYTES + 100
