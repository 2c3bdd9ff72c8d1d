"""The tape on disk: each tensor comes back bit for bit, and so does each event."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kbisect.oracle import limits
from kbisect.oracle.heads import Recorder
from kbisect.oracle.leaves import Observed
from kbisect.oracle.reference import folded, unfolded
from kbisect.oracle.tape import BACKWARD, CALL, NAMED, Tape, TapeEvent, TensorFile
from kbisect.oracle.tolerance import Criteria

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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("row", [None, 0, 777, 2002])
def test_with_no_room_each_row_of_a_gradient_is_still_judged(tmp_path, monkeypatch, dtype, row):
    def seen(gradient):
        return Observed({}, {"gradient of weight": gradient}, narrowest=dtype)

    monkeypatch.setattr(limits, "TAPE_BYTES", 0)
    truth = torch.randn(2003, 256, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    truth -= truth.mean(0)  # as for the head of a classifier
    Recorder(tape := Tape(tmp_path), Criteria()).meet(BACKWARD, 0, seen(truth.to(dtype)))
    assert tape.tensors.size < 1.01 * truth.to(dtype).nbytes / limits.FOLDS
    (reference := tape.reference(tape.events[0])).calibrate(seen(truth))
    own = (truth * (1 + torch.finfo(dtype).eps / 4)).to(dtype)  # which rounds otherwise
    if row is not None:
        own[row] = 0
    assert reference.judge(seen(own), Criteria()).status == ("pass" if row is None else "wrong_gradient")


@seeded
@given(st.integers(64, 999), st.integers(8, 32), st.integers(8, 32))
def test_what_sums_unfold_to_has_those_sums_and_all_coarser_ones(length, size, smaller):
    tensor = torch.randn(length, generator=torch.Generator().manual_seed(length))
    sums = folded(tensor, size + smaller)
    assert len(sums) <= size + smaller
    for most in (len(sums), size):
        torch.testing.assert_close(folded(unfolded(sums, tensor), most), folded(tensor, most))
