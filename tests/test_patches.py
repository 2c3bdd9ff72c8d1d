"""The one way to patch, the one import hook, and the one table of torch's private names."""

import ast
import contextlib
import importlib
import uuid

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from kbisect.instrument import internals
from kbisect.instrument.patches import after_import, around_imports, patch, wrap


@settings(derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(["own", "inherited", "static"]), st.integers(1, 9)), max_size=6))
def test_each_hook_goes_on_to_what_was_there_and_all_are_undone(hooks):
    class Base:
        def inherited(self):
            return []

    class Owner(Base):
        static = staticmethod(list)

        def own(self):
            return []

    before = dict(vars(Owner))
    with contextlib.ExitStack() as undo:
        for name, mark in hooks:
            undo.enter_context(wrap(Owner, name, lambda usual, *args, mark=mark: [*usual(*args), mark]))
        for name in ("own", "inherited", "static"):
            assert getattr(Owner(), name)() == [mark for each, mark in hooks if each == name]
    assert dict(vars(Owner)) == before


@pytest.fixture
def module_name(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / f"{(name := f'm{uuid.uuid4().hex}')}.py").write_text("value = 1")
    return name


def test_a_module_is_patched_as_its_import_ends_or_at_once(module_name):
    seen = []
    after_import(module_name, lambda module: patch(module, "value", module.value + 1))
    with around_imports(lambda spec: contextlib.nullcontext(seen.append(spec.name))):
        module = importlib.import_module(module_name)
    assert (module.value, seen) == (2, [module_name])
    after_import(module_name, lambda module: patch(module, "value", module.value + 1))
    assert module.value == 3


def test_this_torch_has_every_private_name():
    assert internals.self_check() == ""


def test_the_self_check_names_what_has_moved_and_what_still_works(monkeypatch):
    monkeypatch.delattr(importlib.import_module("torch._inductor.scheduler").Scheduler, "can_fuse")
    monkeypatch.delitem(vars(internals), "fusion_is_weighed", raising=False)
    missing, _, working = internals.self_check().partition("Still works")
    assert f"{torch.__version__} lacks torch._inductor.scheduler.Scheduler.can_fuse, which --locate needs" in missing
    assert ("comparing tensors" in working, "--locate" in working) == (True, False)
    with pytest.raises(internals.MovedError, match="can_fuse"):
        print(internals.fusion_is_weighed)


def private_names_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            names = [ast.unparse(node)]
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            names = [f"{getattr(node, 'module', '') or ''}.{each.name}".lstrip(".") for each in node.names]
        else:
            continue
        for name in names:
            parts = name.split(".")
            is_private = any(part.startswith("_") and not part.endswith("__") for part in parts)
            if (parts[0] == "torch" and is_private) or parts[0] == "unittest":
                yield name


def test_no_other_file_reaches_into_torch_or_patches_with_mock():
    assert list(private_names_in("from torch.utils import _pytree\ntorch._C")) == ["torch.utils._pytree", "torch._C"]
    files = [path for path in (ROOT / "kbisect").rglob("*.py") if path != ROOT / "kbisect/instrument/internals.py"]
    assert [(path.name, name) for path in files for name in private_names_in(path.read_text())] == []
