"""The tape on disk: each tensor comes back bit for bit, and so does each event."""

import tempfile
from pathlib import Path

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kbisect.oracle.leaves import Observed
from kbisect.oracle.tape import CALL, NAMED, Tape, TapeEvent, TensorFile

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool]))
    tensor = (3 * torch.randn(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 2))))).to(dtype)
    return tensor.permute(draw(st.permutations(range(len(shape)))))


@seeded
@given(st.lists(tensors(), max_size=5), st.booleans())
def test_tensors_of_any_type_and_layout_come_back(values, may_share):
    with tempfile.TemporaryDirectory() as folder:
        pickles = [TensorFile(Path(folder, "tensors")).dump({"it": each}, may_share) for each in values]
        for value, data in zip(values, pickles, strict=True):
            torch.testing.assert_close(TensorFile(Path(folder, "tensors")).load(data)["it"], value, rtol=0, atol=0)


def test_an_equal_tensor_takes_no_more_room(tmp_path):
    file, tensor = TensorFile(tmp_path / "tensors"), torch.randn(64)
    for each in (tensor, tensor.clone(), -tensor):
        file.dump(each, may_share=True)
    assert file.size == 2 * tensor.nbytes


@seeded
@given(st.lists(st.tuples(st.booleans(), tensors()), min_size=1, max_size=5))
def test_ordered_events_and_named_ones_share_a_tape(events):
    with tempfile.TemporaryDirectory() as folder:
        tape = Tape(Path(folder))
        for step, (is_named, tensor) in enumerate(events):
            name = f"edge {step}" if is_named else ""
            tape.add(TapeEvent(NAMED if is_named else CALL, step=step), Observed({"output": tensor}), name)
        tape.save()
        again = Tape(Path(folder))
        assert [each.step for each in again.events] == [step for step, each in enumerate(events) if not each[0]]
        assert len(again.events) + len(again.named) == len(events)
        for event in (*again.events, *again.named.values()):
            assert again.reference(event).observed.results["output"].equal(events[event.step][1])
