"""A good command and a bad one: their differences and mixes in process, and whole hunts of them."""

import json
import os
import random
import shlex
import tomllib
import venv
from pathlib import Path

import pytest
import torch
from driver import driving
from ruamel.yaml import YAML
from support import culprits

from kbisect.analyses.divergence.ops import OpList
from kbisect.analyses.divergence.parent import first_op
from kbisect.oracle.conditions import are_same_samples, samples_in
from kbisect.workloads.pair.differences import Differences


def differences(good, bad):
    return Differences(shlex.split(good), shlex.split(bad))


def ids(found, imported=()):
    return [each.id for each in found.changes(set(imported))]


@pytest.mark.parametrize(
    ("good", "bad", "expected"),
    [
        ("python t.py --lr 1 --a", "python t.py --a --lr=1", []),
        (
            "python t.py --lr 1 --eager",
            "python t.py --attn flash --lr -2",
            ["--attn flash", "--lr -2", "without --eager"],
        ),
        ("python t.py a.b=1 +c=2", "python t.py ++c=2 a.b=3 ~d", ["a.b=3", "~d"]),
        ("python t.py --set a=1 --set b=1", "python t.py --set b=2 --set a=1", ["--set b=2"]),
        ("python t.py --set a=1", "python t.py --set a=1 --set b=2", ["--set b=2"]),
        ("A=1 B=1 python t.py", "env B=2 C= python t.py", ["B=2", "C=", "without A=1"]),
        ("python t.py --sizes 1 2", "torchrun --nproc-per-node 2 t.py --sizes 1 3", ["--sizes 1 3", "launcher"]),
        ("python -m pack.train x.txt", "python -m pack.train y.txt", ["y.txt"]),
    ],
)
def test_the_differences_between_two_commands(good, bad, expected):
    assert ids(differences(good, bad)) == expected


@pytest.mark.parametrize("seed", range(20))
def test_a_mix_differs_from_the_good_command_in_just_its_changes(seed, tmp_path):
    chance = random.Random(seed)

    def command():
        forms = [["--lr {}", "--lr={}"], ["a.b={}"], ["+c={}"], ["--flag"], ["--sizes {} 7"], ["-n {}"]]
        words = [chance.choice(each).format(chance.randint(1, 2)) for each in forms if chance.random() < 0.7]
        return f"env X={chance.randint(1, 2)} python t.py " + " ".join(chance.sample(words, len(words)))

    found = differences(good := command(), command())
    on = [each for each in ids(found) if chance.random() < 0.5]
    words, variables = found.mixed(on, [], tmp_path)
    assert sorted(ids(differences(good, shlex.join([f"X={variables['X']}", *words])))) == sorted(on)


FILES = {
    "yaml": (
        "m: {fused: false, n: 1}\nlr: 1.0e-5\nmode: off\nold: [1]\n",
        "lr: 1.0e-5\nmode: off\nm:\n  fused: true\n  n: 2\n",
    ),
    "json": ('{"m": {"fused": false, "n": 1}, "old": [1], "lr": 1e-5}', '{"m": {"fused": true, "n": 2}, "lr": 1e-5}'),
    "toml": ("old = [1]\nlr = 1e-5\n[m]\nfused = false\nn = 1", "lr = 1e-5\n[m]\nfused = true\nn = 2"),
}


@pytest.mark.parametrize("kind", FILES)
def test_each_key_of_a_file_is_a_change_and_a_mix_is_a_copy(folder, kind):
    for name, text in zip("ab", FILES[kind], strict=True):
        (folder / f"{name}.{kind}").write_text(text)
    found = differences(f"python t.py --config a.{kind}", f"python t.py --config=b.{kind}")
    assert ids(found) == [f"b.{kind}:m.fused=true", f"b.{kind}:m.n=2", f"without a.{kind}:old"]
    (folder / "trial").mkdir()
    text = Path(found.mixed(ids(found)[:1], [], folder / "trial")[0][-1]).read_text()
    table = {"yaml": YAML().load, "json": json.loads, "toml": tomllib.loads}[kind](text)
    assert (table["m"], table["old"], table["lr"]) == ({"fused": True, "n": 1}, [1], 1e-5)
    assert kind != "yaml" or ("1.0e-5" in text and "mode: off" in text)
    assert (folder / f"b.{kind}").read_text() == FILES[kind][1]


def test_a_key_under_a_yaml_alias_is_set_alone(folder):
    (folder / "a.yaml").write_text("base: &b {n: 1}\ntrain: *b\nmore: !thing {<<: *b}")
    (folder / "b.yaml").write_text("base: &b {n: 2, fused: true}\ntrain: *b\nmore: !thing {<<: *b}")
    (folder / "trial").mkdir()
    text = Path(
        differences("run a.yaml", "run b.yaml").mixed(["b.yaml:train.n=2"], [], folder / "trial")[0][-1]
    ).read_text()
    assert {name: dict(each) for name, each in YAML().load(text).items()} == {
        "base": {"n": 1},
        "train": {"n": 2},
        "more": {"n": 1},
    }
    assert "!thing" in text


def test_what_a_file_includes_from_its_own_folder_is_a_change_of_its_own(folder):
    for side in ("good", "bad", "trial"):
        (folder / side).mkdir()
        (folder / side / "base.yaml").write_text(side)
        (folder / side / "t.yaml").write_text(f"extends: base\nname: {side}")
    found = differences("run good/t.yaml", "run bad/t.yaml")
    assert ids(found) == ["bad/t.yaml:name=bad", "bad/t.yaml:(its folder)=bad"]
    assert Path(found.mixed(ids(found)[:1], [], folder / "trial")[0][-1]).with_name("base.yaml").read_text() == "good"


def test_a_file_that_cannot_be_read_is_one_change_and_the_cause_is_named(folder):
    (folder / "a.yaml").write_text("n: 1")
    (folder / "b.yaml").write_text("n: [1")
    found = differences("run a.yaml", "run b.yaml")
    assert (ids(found), found.remarks[0].startswith("b.yaml cannot be read as YAML")) == (["b.yaml"], True)


def test_a_secret_in_a_file_is_in_no_id(folder):
    for name in "ab":
        (folder / f"{name}.json").write_text(json.dumps({"hub": {"api_key": f"{name}9f8e7d6c5b4a39281"}}))
    assert "9f8e" not in repr(differences("python t.py a.json", "python t.py b.json").changes(set()))


def environment(path, packages):
    """Makes one with these packages, each a version, its requirements and its code, over this one's."""
    venv.create(path, symlinks=True)
    (site := next(path.glob("lib/*/site-packages"))).joinpath("ours.pth").write_text(
        str(Path(torch.__file__).parent.parent)
    )
    for name, (version, needs, code) in packages.items():
        (site / f"{name}.py").write_text(code)
        (info := site / f"{name}-{version}.dist-info").mkdir()
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in needs)]
        (info / "METADATA").write_text("\n".join(lines))
        (info / "RECORD").write_text(f"{name}.py,,\n{info.name}/METADATA,,\n")
    return path / "bin" / "python"


def test_packages_that_only_load_together_go_together(folder):
    def packages(n):
        needs = {"model": [f"tokens=={n}"], "trainer": [f"model>={n}"], "tokens": [], "logs": [], "unused": []}
        return {name: (n, each, "") for name, each in needs.items()}

    found = differences(*(f"{environment(folder / str(n), packages(n))} t.py" for n in (1, 2)))
    listed = ids(found, ["model", "trainer", "tokens", "logs"])
    assert listed == ["logs==2", "model==2", "trainer==2", "environment"]
    words, variables = found.mixed(["trainer==2"], listed, folder / "trial")
    linked = {each for each in os.listdir(variables["PYTHONPATH"].split(os.pathsep)[-1]) if each.endswith(".py")}
    assert (words[0], linked) == (str(folder / "1/bin/python"), {"model.py", "tokens.py", "trainer.py"})
    assert found.mixed(listed, listed, folder / "all") == ([str(folder / "2/bin/python"), "t.py"], {})


def test_samples_are_the_same_in_any_parts_and_padding():
    rows = [torch.randint(1, 50, (length,)) for length in (3, 9, 5, 4)]

    def calls(*parts):
        return [samples_in({"ids": torch.nn.utils.rnn.pad_sequence(each, batch_first=True)}) for each in parts]

    assert are_same_samples(calls(rows), calls(rows[2:], rows[:2]))
    assert not are_same_samples(calls(rows), calls(rows[2:], rows[2:]))


def test_the_first_op_is_past_a_harmless_other_way_to_the_same_result():
    def ops(function):
        x = torch.randn(9, 9, generator=torch.Generator().manual_seed(0))
        with OpList(rows := [], lambda: True):
            function(x)
        return rows

    good = ops(lambda x: (torch.nn.functional.silu(x) / 3).softmax(-1))
    assert first_op(good, ops(lambda x: ((x * x.sigmoid()).T.T / 3).softmax(-1))) is None
    assert first_op(good, ops(lambda x: (x * x.sigmoid()).softmax(-1).clone()))["name"] == "softmax"


TRAIN = """
    import argparse, json, torch, torch.nn.functional as F
    from torch import nn
    parser = argparse.ArgumentParser()
    for name, default in dict(config="", seed=0, batch=8, accumulate=1, rank=0, name="").items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--adapter", action="store_true")
    given = parser.parse_args()
    config = json.load(open(given.config))
    assert given.adapter or not given.rank, "--rank needs --adapter"

    torch.manual_seed(given.seed)
    model = nn.Sequential(nn.Embedding(20, 8), nn.GELU(config["gelu"]), nn.Linear(8, 20))
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    data = torch.randint(20, (64, 6), generator=torch.Generator().manual_seed(0))
    labels, size = data.masked_fill(data < 7, -100), given.batch * given.accumulate
    def accumulate(start):
        assert start + size <= 24, "out of data"
        for rows in torch.arange(start, start + size).split(given.batch):
            whole = labels[rows].repeat(given.accumulate, 1) if config["own_count"] else labels[start : start + size]
            count = (whole >= 0).sum()
            (F.cross_entropy(model(data[rows]).mT, labels[rows], reduction="sum") / count).backward()
    for start in range(0, 3 * size, size):
        optimizer.step(lambda: accumulate(start))
        optimizer.zero_grad()
"""


def write(project, shared=None, **keys):
    good = {"gelu": "none", "lr": 0.01, "own_count": False} | (shared or {})
    for name, text in {"train.py": TRAIN, "a.json": json.dumps(good), "b.json": json.dumps(good | keys)}.items():
        project.write(name, text)


def hunt(project, words, shared=None, **keys):
    write(project, shared, **keys)
    bad = ["python", "train.py", "--config", "b.json", *words.split()]
    result = project.json("run", "--repeat=1", "--no-shadow", "--good", "python train.py --config a.json", "--", *bad)
    return result, {each["id"]: each["effect"] for each in result["differences"]}


@pytest.mark.slow
def test_what_differs_by_design_is_held_equal_and_the_rest_is_searched(project):
    result, effects = hunt(project, "--seed 1 --name b --rank 4 --adapter", gelu="tanh", lr=0.02)
    assert culprits(result) == [["b.json:gelu=tanh"]]
    by_design = {"b.json:lr=0.02": "settings", "--seed 1": "weights"}
    assert effects == {"b.json:gelu=tanh": "forward", **by_design} | dict.fromkeys(
        ["--name b", "--rank 4", "--adapter"], "none"
    )
    assert project.json("resume")["differences"] == result["differences"]
    bad, good = project.json("show", "--source")["sources"]
    assert (bad["title"], bad["text"], good["text"]) == ("Fails with", "b.json:gelu = tanh", "b.json:gelu = none")
    first = project.json("diff")["first_divergence"]
    assert (first["site"], first["op"]["name"]) == ("1", "gelu")


@pytest.mark.slow
def test_a_mix_that_is_wrong_is_not_blamed_if_the_bad_command_is_right(project):
    write(project)
    project.write("train.py", TRAIN.replace("/ count)", "/ count * (1 + (given.rank != len(given.name))))"))
    good = "python train.py --config a.json --adapter"
    result = project.json("run", "--repeat=1", "--good", good, "--", *good.split(), "--rank=1", "--name=b")
    assert result["outcome"] == "no_failure"


@pytest.mark.slow
def test_commands_that_differ_only_by_design_were_not_compared(project):
    result, effects = hunt(project, "--seed 1")
    assert (result["outcome"], effects) == ("inconclusive", {"--seed 1": "weights"})
    assert "--seed 1 could not be judged" in result["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("own_count", [False, True])
def test_the_same_samples_in_other_parts_must_give_the_same_gradients(project, own_count):
    result, effects = hunt(project, "--batch 4 --accumulate 2", {"own_count": own_count})
    assert (result["outcome"], set(effects.values())) == (
        ("found", {"backward"}) if own_count else ("no_failure", {"rounding"})
    )
    assert culprits(result) == [["--accumulate 2", "--batch 4"]] * own_count


@pytest.mark.variant
def test_a_bad_command_that_fails_only_with_its_own_data_is_no_pass(project):
    result, effects = hunt(project, "--batch 16")
    assert (result["outcome"], effects, "out of data" in result["reason"]) == (
        "inconclusive",
        {"--batch 16": "data"},
        True,
    )


LIBRARY = """
import torch
class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.{name} = torch.nn.ModuleList([torch.nn.Linear(8, 8), torch.nn.Softmax({dim})])
    def forward(self, x): return self.{name}[1](self.{name}[0](x))
"""


@pytest.mark.slow
def test_a_regression_is_traced_from_two_environments_to_a_package_and_a_renamed_module(project):
    project.write("run.py", "import blocks, logs, torch\nblocks.Block()(torch.randn(4, 8))")
    good, bad = (
        environment(
            project.folder / f"env{n}", {"blocks": (n, [], LIBRARY.format(name=name, dim=-n)), "logs": (n, [], "")}
        )
        for n, name in ((1, "parts"), (2, "layers"))
    )
    listed = project.json("init", "--good", f"{good} run.py", "--", bad, "run.py")
    assert [each["id"] for each in listed["changes"]] == ["blocks==2", "logs==2"]
    result = project.json("run", "--repeat=1", "--no-shadow", "--diff", "--good", f"{good} run.py", "--", bad, "run.py")
    assert (culprits(result), result["first_divergence"]["site"]) == ([["blocks==2"]], "layers.1")
    assert "--along 1,2" in result["findings"][0]["next_command"]


@pytest.mark.slow
async def test_the_app_takes_both_commands_and_shows_each_value_and_effect(project):
    write(project, lr=0.02)
    async with driving(None) as user:
        await user.press(
            "g", *keys_for("python train.py --config a.json"), "enter", *["backspace"] * 6, *"b.json", "enter"
        )
        await user.press("a")
        await user.see("INCONCLUSIVE", "Keys, good→bad", "b.json", "lr 0.01→0.02", "settings")


def keys_for(text):
    return ["space" if each == " " else each for each in text]
