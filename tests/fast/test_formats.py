"""Properties of the journal, the wire and the session reader, under any bytes."""

import os
import pickle
import shutil
import tempfile
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from kbisect import UsageError, wire
from kbisect.export import wording
from kbisect.hunts import current_result
from kbisect.model.traits import Traits
from kbisect.process.handle import Said
from kbisect.session import journal
from kbisect.session.session import Session

STORED = ROOT / "tests/stored/format-1"
seeded = settings(
    derandomize=True, deadline=None, database=None, max_examples=int(os.environ.get("KBISECT_TEST_EXAMPLES", "150"))
)
atoms = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False) | st.text() | st.binary()
values = st.recursive(
    atoms, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3), max_leaves=6
)
messages = st.lists(st.dictionaries(st.text(), values, max_size=3), max_size=5)


@seeded
@given(messages, st.data())
def test_messages_arrive_however_their_bytes_are_split(sent, data):
    stream = b"".join(map(wire.pack, sent))
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=6))), len(stream)]
    unpacker, received = wire.unpacker(), []
    for start, end in pairwise(cuts):
        unpacker.feed(stream[start:end])
        received += unpacker
    assert received == sent


@seeded
@given(st.binary() | st.builds(lambda depth: b"\x91" * depth, st.integers(0, 5000)) | values.map(wire.pack))
def test_other_bytes_on_the_wire_are_an_error_or_a_message(payload):
    with suppress(ValueError):
        assert isinstance(wire.unpack(payload, Said), Said)


def test_a_message_of_the_wrong_type_is_refused():
    with pytest.raises(ValueError, match="Expected `str`"):
        wire.convert({"type": "Phase", "name": 3}, Said)
    with pytest.raises(ValueError, match="is no"):
        wire.convert(["pathlib:Path", {}], wire.Tagged[Traits])


@seeded
@given(messages.filter(bool), st.data())
def test_damage_to_a_journal_costs_only_the_records_it_touches_and_invents_none(records, data):
    frames = [journal.frame(record) for record in records]
    hit = data.draw(st.integers(0, len(frames) - 1))
    place = data.draw(st.integers(0, len(frames[hit]) - 1))
    flipped = bytes([frames[hit][place] ^ data.draw(st.integers(1, 255))])
    frames[hit] = frames[hit][:place] + data.draw(st.sampled_from([b"", flipped + frames[hit][place + 1 :]]))
    found = journal.scan(b"".join(frames))
    assert found.records == records[:hit] + records[hit + 1 :]
    assert found.damage or hit == len(frames) - 1 or not frames[hit]


def opens_or_is_refused(edit):
    with tempfile.TemporaryDirectory() as folder:
        edit(copy := Path(shutil.copytree(STORED, f"{folder}/s", ignore=shutil.ignore_patterns("logs"))))
        before = {path: path.read_bytes() for path in copy.iterdir()}
        try:
            session = Session(copy)
            session.history.result = None
            assert wording.headline(result := current_result(session))
        except UsageError as error:
            result = None
            assert str(copy) in str(error)
        assert {path: path.read_bytes() for path in copy.iterdir()} == before
    return result


@seeded
@given(st.sampled_from(["session.pkl", "trials.msgpack"]), st.floats(0, 1), st.binary(max_size=4), st.integers(0, 4))
def test_a_session_with_any_bytes_changed_opens_or_is_refused(name, where, new, removed):
    def edit(folder):
        data = (folder / name).read_bytes()
        place = int(where * len(data))
        (folder / name).write_bytes(data[:place] + new + data[place + removed :])

    result = opens_or_is_refused(edit)
    assert not result or result.findings[0].changes == ["layernorm@blocks.8.norm1", "fused_mlp@blocks.7.mlp"]


@seeded
@given(st.data(), values)
def test_a_session_with_any_field_changed_opens_or_is_refused(data, value):
    def spoil(table):
        key = data.draw(st.sampled_from(list(table) if isinstance(table, dict) else range(len(table))))
        if table[key] and isinstance(table[key], dict | list) and data.draw(st.booleans()):
            spoil(table[key])
        else:
            table[key] = value

    def edit(folder):
        if data.draw(st.booleans()):
            spoil(state := pickle.loads((folder / "session.pkl").read_bytes()))
            (folder / "session.pkl").write_bytes(pickle.dumps(state))
        else:
            records = journal.scan((folder / "trials.msgpack").read_bytes()).records
            spoil(data.draw(st.sampled_from(records)))
            (folder / "trials.msgpack").write_bytes(b"".join(map(journal.frame, records)))

    opens_or_is_refused(edit)
