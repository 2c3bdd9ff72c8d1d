"""Sharded training, and one layout against another, on gloo."""

import shutil

import pytest
import torch
from support import ROOT, culprits, variants

from kbisect.model.ranks import RankWeights, Replica, drift, output_of, ranks_in_output
from kbisect.oracle.parallel import renamings
from kbisect.oracle.shards import Shard, joined

SCRIPT = ["python", "sharded.py"]


@pytest.fixture
def job(project):
    shutil.copy(ROOT / "tests/cases/sharded.py", project.folder)
    return project


def hunt(job, *words, steps=2):
    return job.json("run", f"--steps={steps}", "--repeat=1", *words)


def against_one_process(job, words, *options, ranks=2, variables=()):
    one = ["env", *variables, *SCRIPT, *words.split()]
    return hunt(job, *options, "--good", " ".join(one), "--", *one, f"--ranks={ranks}")


@pytest.mark.parametrize("seed", range(20))
def test_parts_join_to_the_whole_however_it_was_cut(seed):
    generator = torch.Generator().manual_seed(seed)
    whole, count = torch.randn(7, 5, generator=generator), seed % 4 + 1
    dim, is_flat = seed // 4 % 2, seed >= 12
    pieces = (whole.flatten() if is_flat else whole).tensor_split(count, 0 if is_flat else dim)
    starts = [sum(each.shape[0 if is_flat else dim] for each in pieces[:rank]) for rank in range(count)]
    shards = {rank: Shard((7, 5), (0, at) if dim and not is_flat else (at,), is_flat) for rank, at in enumerate(starts)}
    assert joined(dict(enumerate(pieces)), shards).equal(whole)
    assert all(shards[rank].within(whole, piece).equal(piece) for rank, piece in enumerate(pieces))


def test_terms_add_up_to_the_whole():
    terms = {0: torch.ones(3), 1: torch.arange(3.0)}
    assert joined(terms, dict.fromkeys(terms, Shard((3,), terms=(0, 1)))).tolist() == [1, 2, 3]
    assert joined(terms, dict.fromkeys(terms, Shard((3,), terms=(0, 1), is_mean=True))).tolist() == [0.5, 1, 1.5]


def test_weights_under_other_names_are_known_by_their_values_and_never_guessed():
    ones, up, head = (8, 8.0, 8.0), (64, 0.3, 5.0), (64, -2.0, 5.0)
    usual = {"0.norm.weight": ones, "1.norm.weight": ones, "0.up.weight": up, "parameter 0": head}
    own = {"model.0.norm.weight": ones, "model.1.norm.weight": ones, "0.up.weight": up, "head.weight": head}
    assert renamings(own, usual) == {
        "model.0.norm.weight": "0.norm.weight",
        "model.1.norm.weight": "1.norm.weight",
        "head.weight": "parameter 0",
    }
    last = renamings({"model.norm.weight": ones}, {"norm.weight": ones, "0.layernorm.weight": ones})
    assert last == {"model.norm.weight": "norm.weight"}
    assert renamings({"a.gain": ones, "b.gain": ones}, usual) == {}
    assert renamings({"a.up.weight": up, "b.up.weight": up}, usual) == {}
    assert renamings({"model.0.up.weight": (64, 1.3, 5.0)}, usual) == {}


def two_ranks(drifting, kept, peers=(), losses=(1.0, 2.0), collectives=("allreduce",), heals=False):
    def weights(rank):
        apart = [[0.0], [1.0 + rank], [2.0 if heals else 2.0 + rank]]
        own = [Replica(f"d{each}", list(peers), False, sketches=apart) for each in range(drifting)]
        own += [Replica(f"k{each}", list(peers), False, sketches=[[0.0], [1.0], [2.0]]) for each in range(kept)]
        return RankWeights(own, losses[rank], list(collectives))

    row = drift({rank: weights(rank) for rank in (0, 1)}, 1e-3)
    return row and row["status"]


def test_drift_is_a_failure_only_where_the_weights_were_meant_to_stay_equal():
    assert two_ranks(0, 3) is None
    assert two_ranks(3, 0, heals=True) is None  # as in local SGD
    assert two_ranks(3, 0, peers=(0, 1)) == two_ranks(1, 3) == "wrong_result"
    assert two_ranks(3, 0) == "invalid"  # each rank may train a model of its own
    assert two_ranks(1, 3, losses=(1.0, 1.0)) == two_ranks(1, 3, collectives=["alltoall"]) == "invalid"


def test_output_is_told_apart_by_rank():
    output = b"launcher\n[rank 1] b\n[rank 0] a\n[rank 10] c [rank 3] \n"
    assert ranks_in_output(output) == [0, 1, 10]
    assert (output_of(output, 1), output_of(output, None)) == (b"b\n", output)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode", variants(["fsdp2", "fsdp1", "fsdp1-orig", "tp", "sp", "no_sync", "zero1", "flat"], ["sp"])
)
def test_a_right_kernel_passes_in_each_layout(job, mode):
    result = hunt(job, "--", "env", "KERNEL=1", *SCRIPT, "--ranks=2", f"--mode={mode}")
    assert (result["outcome"], result["notes"], result["coverage"]["update"]) == ("no_failure", [], 2)
    assert [each["status"] for each in result["sites"]] == ["pass", "pass"]


@pytest.mark.slow
def test_a_swapped_class_runs_its_original_on_sharded_weights(job):
    result = hunt(job, "--", "env", "KERNEL=class", *SCRIPT, "--ranks=2", "--mode=fsdp2")
    assert (result["outcome"], result["stuck"], result["notes"]) == ("no_failure", [], [])
    assert {each["change"]: each["status"] for each in result["sites"]} == {f"FastNorm@{n}.norm": "pass" for n in "12"}


@pytest.mark.slow
@pytest.mark.parametrize("mode", variants(["fsdp2", "fsdp1", "sp", "flat"], ["fsdp2"]))
def test_a_kernel_that_is_wrong_on_one_rank_gets_that_rank_and_a_repro_with_no_launcher(job, mode):
    command = ["env", "KERNEL=1", "torchrun", "--nproc-per-node=2", "sharded.py", f"--mode={mode}", "--fault=norm"]
    (finding,) = hunt(job, "--only=fast_norm@1.norm", "--", *command)["findings"]
    assert (finding["status"], finding["ranks"]) == ("wrong_result", [0, 1] if mode == "sp" else [1])
    output = job.json("show", "--trial=1", "--rank=1")["output"]
    assert ("step 0 of rank 1" in output.splitlines(), "of rank 0" in output) == (True, False)
    job.environment["KERNEL"] = "1"
    repro = job.json("repro", "-o", "repro.py")
    assert (repro["reproduces"], repro["needs"]) == (True, "the script, up to its first call")


@pytest.mark.slow
@pytest.mark.parametrize("mode", variants(["2d", "fsdp1", "fsdp1-orig", "sp", "no_sync", "zero1", "held"], ["2d"]))
def test_each_right_layout_agrees_with_one_process(job, mode):
    result = against_one_process(job, f"--mode={mode}", ranks=4 if mode == "2d" else 2, variables=["CLIP=1"])
    assert (result["outcome"], result["differences"][0]["effect"]) == ("no_failure", "rounding")
    assert result["coverage"]["update"] == 2


FAULTS = {
    "unreduced": ("--mode=by-hand-tp --fault=unreduced", "wrong_result", ("forward", "2")),
    "bypassed": ("--mode=held --fault=bypassed", "wrong_gradient", ("backward", "0.3")),
    "sum": ("--mode=by-hand --fault=sum", "wrong_gradient", ("backward", "3")),
    "local-norm": ("--mode=fsdp1 --fault=local-norm", "wrong_gradient", ("backward", "3")),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", variants(FAULTS, ["unreduced", "bypassed", "local-norm"]))
def test_a_faulty_layout_is_found_against_one_process(job, fault):
    words, status, place = FAULTS[fault]
    variables = ["CLIP=1"] if fault == "local-norm" else []
    result = against_one_process(job, words, "--only=--ranks=2", "--diff", variables=variables)
    assert (culprits(result), result["findings"][0]["status"]) == ([["--ranks=2"]], status)
    first = result["first_divergence"]
    assert (first["step"], first["pass"]) == (0, place[0])
    assert first["site"] == place[1] or fault == "local-norm"  # whose ranks each hold only some of the weights


@pytest.mark.slow
def test_layouts_with_other_samples_are_not_compared_and_do_not_pass(job):
    text = (job.folder / "sharded.py").read_text().replace("manual_seed(step)", "manual_seed(step + size)")
    job.write("sharded.py", text)
    result = against_one_process(job, "--mode=ddp")
    assert result["outcome"] == "inconclusive"
    assert "other samples" in result["reason"]


@pytest.mark.slow
def test_a_weight_that_drifts_apart_is_a_finding(job):
    result = hunt(job, "--", *SCRIPT, "--ranks=2", "--mode=by-hand", "--fault=unreduced")
    assert [(each["changes"], each["check"]) for each in result["findings"]] == [(["replicas@3.bias"], "replicas")]


@pytest.mark.slow
def test_a_hang_shows_the_odd_rank_and_each_ones_last_collective(job):
    result = job.json(
        "run", "--timeout=30", "--no-compare", "--env=FAULT=hang", "--only=FAULT=hang", "--", *SCRIPT, "--ranks=4"
    )
    (finding,) = result["findings"]
    assert (finding["status"], finding["ranks"]) == ("timeout", [1])
    assert "ranks 0, 2, 3 in <module>" in finding["detail"]
    assert finding["detail"].count("(allreduce of float32[") == 2


def test_one_ranks_exception_ends_peers_that_would_wait_for_ever(project):
    project.write(
        "work.py",
        """
        import os, time, torch
        rank = int(os.fork() == 0)
        store = f"file://{os.environ['KBISECT_TRIAL_DIR']}/store"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        assert not rank, "planted"
        time.sleep(1000)
        """,
    )
    (finding,) = project.json("run", "--no-compare", "--arg=x", "--only=x", "--timeout=200", "--", "python", "work.py")[
        "findings"
    ]
    assert (finding["detail"], finding["ranks"]) == ("AssertionError: planted (rank 1)", [1])
