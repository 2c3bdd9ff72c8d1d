"""True verdicts on training runs, generation, choices, random draws, moved weights and odd outputs."""

import os
import textwrap

import pytest
from support import by_change, culprits, variants

SEEDS = range(int(os.environ.get("KBISECT_TEST_SEEDS", "1")))
ANSWERS = {
    "slots_output": "rms@norm",
    "streamed_output": "rms@norm",
    "no_output": "rms@norm",
    "fp8_output": None,
    "argmax_output": None,
    "sampled_output": None,
    "experts_right": None,
    "experts_lost_row": "rms@2",
    "own_dropout": None,
    "second_call": "rms@norm",
    "fused_weights": "rms@0",
    "loss_curve_right": None,
    "generation_right": None,
    "generation_wrong": "rope",
}
CASES = "from tests.cases.verdicts import *\n"
TRAINING = """
def net(): return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), norm(), Gated())
def training(changes, steps, **keywords):
    return kbisect.Hunt(net, lambda step: torch.randn(16, 64) * (1 + step % 2), changes, steps=steps,
                        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=3e-3),
                        loss=lambda y: (y.float() - 1).square().mean(), **keywords)
"""


def hunt(project, text, *options):
    project.write("hunt.py", CASES + TRAINING + textwrap.dedent(text))
    return project.json("run", "hunt.py", "--shrink=0", "--repeat=1", *options)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", variants(ANSWERS, in_ci=ANSWERS.keys() - {"generation_right", "generation_wrong"}))
def test_a_known_answer(project, name, seed):
    result = hunt(project, f"hunt = {name}()", f"--seed={seed}")
    expected = ("found", [[ANSWERS[name]]]) if ANSWERS[name] else ("no_failure", [])
    assert (result["outcome"], culprits(result)) == expected
    assert (result["compared"] > 0) == (name != "no_output")
    if name.startswith("generation") or os.environ.get("KBISECT_TEST_SEEDS"):
        first = project.json("diff")["first_divergence"]
        assert bool(first) == bool(ANSWERS[name])
        assert name != "generation_wrong" or (first["step"], first["site"]) == (1, "llama.model.layers.0.self_attn")


def test_comparing_nothing_is_no_pass(project):
    result = hunt(project, "hunt = ends_with(lambda y: object(), right_norm)")
    assert (result["outcome"], "Nothing could be compared" in result["reason"]) == ("inconclusive", True)


@pytest.mark.variant
def test_a_right_bf16_kernel_passes_200_steps(project):
    result = hunt(project, "hunt = training([kbisect.Replace(nn.RMSNorm, right_norm)], 200, dtype='bf16')")
    assert (result["outcome"], result["notes"], result["compared"]) == ("no_failure", [], 200 * 14)


def test_a_late_fault_and_a_wrong_optimizer_are_found_among_fused_weights_and_after_a_resume(project):
    text = """
        from torch.optim.adam import adam
        def late(module, x):
            module.calls = getattr(module, "calls", 0) + 1
            return right_norm(module, x) * (1.01 if module.calls > 6 else 1)
        def fuse(model): model[3] = FusedGated(model[3])
        hasty = kbisect.Patch("torch.optim.adam.adam", lambda *a, **k: adam(*a, **k | {"beta1": 0.8}), "adam")
        hunt = training([kbisect.Patcher(fuse), kbisect.Replace(nn.RMSNorm, late), hasty], 8)
    """
    assert hunt(project, text, "--max-trials=4")["outcome"] == "stopped"
    found = by_change(project.json("resume"))
    assert list(found) == ["adam", "late@2"]
    assert found["late@2"]["detail"].startswith("step 6: output")
    assert found["adam"]["detail"].startswith("step 1: updated ")


def test_weights_that_cannot_be_matched_are_named_and_never_blamed(project):
    text = """
        def refactor(model):
            model[3] = Rescaled(model[3])
            model[3].gate_up.data[96:] *= 2
        class Rescaled(FusedGated):
            def forward(self, x): return super().forward(x) / 2
        changes = [kbisect.Patcher(refactor)]
    """
    once = hunt(project, text + "    hunt = kbisect.Hunt(net, lambda: torch.randn(8, 64), changes, backward=True)")
    assert once["outcome"] == "no_failure"
    assert once["notes"] == ["Not judged, since the changed model has no matching weight: the gradient of 3.up.weight."]
    steps = hunt(project, text + "    hunt = training(changes, 3)")
    assert (steps["findings"], "no weight like 3.up.weight" in steps["reason"]) == ([], True)


def test_with_no_room_for_every_step_each_update_is_still_judged_and_it_says_how(project):
    result = hunt(
        project,
        """
        import kbisect.oracle.heads
        kbisect.oracle.limits.TAPE_BYTES = 300_000
        hunt = training([kbisect.Replace(nn.RMSNorm, right_norm)], 30, dtype="bf16")
        """,
    )
    assert (result["outcome"], result["coverage"]["update"]) == ("no_failure", 30)
    assert "judged by sums of their elements" in result["notes"][0]


def test_a_model_that_trains_itself(project):
    result = hunt(
        project,
        """
        class Adapts(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = net()
            def forward(self, x):
                optimizer = torch.optim.Adam(self.parameters(), lr=1e-2)
                for _ in range(20):
                    with torch.enable_grad():
                        (self.net(x).float() - x).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                return self.net(x)
        hunt = kbisect.Hunt(Adapts, lambda: torch.randn(16, 64), dtype="bf16", changes=[
            kbisect.Replace(nn.RMSNorm, right_norm),
            kbisect.Patch("torch.nn.functional.silu", lambda x: x * x.sigmoid().detach(), "silu")])
        """,
    )
    assert [(each["changes"], each["status"]) for each in result["findings"]] == [(["silu"], "wrong_gradient")]


def test_generate_finds_a_fault_that_needs_the_cache_and_names_its_step(project):
    result = hunt(
        project,
        """
        hunt = kbisect.Hunt(llama, lambda: {"input_ids": torch.randint(3, 2048, (8, 12))}, generation_wrong().changes,
                            generate={"max_new_tokens": 6, "do_sample": True, "pad_token_id": 0})
        """,
    )
    assert culprits(result) == [["rope"]]
    assert result["findings"][0]["detail"].startswith("step 1: output.logits")


@pytest.mark.parametrize("compiles", [False, {"backend": "aot_eager"}])
def test_of_two_dropouts_with_their_own_masks_the_wrong_one_is_found(project, compiles):
    result = hunt(
        project,
        f"""
        def drop(module, x): return x * (torch.rand_like(x) >= 0.2) / 0.8
        hunt = kbisect.Hunt(lambda: nn.Sequential(nn.Dropout(0.2), nn.Linear(64, 64), nn.Dropout(0.25)),
                            lambda: torch.randn(64, 64), [kbisect.Replace(nn.Dropout, drop)],
                            train=True, backward=True, compile={compiles})
        """,
    )
    assert culprits(result) == [["drop@2"]]
    assert "the share of elements that are dropped is 0." in result["findings"][0]["detail"]


def test_under_a_selective_checkpoint_only_the_wrong_kernel_is_blamed(project):
    result = hunt(
        project,
        """
        from functools import partial
        from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
        keeping = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mul.Tensor])
        class Twice(nn.Module):
            def forward(self, x): return x * 2
        class Net(nn.Sequential):
            def forward(self, x): return checkpoint(super().forward, x, use_reentrant=False, context_fn=keeping)
        def right(module, x): return 2 * x
        def wrong(module, x): return 1.1 * x.tanh()
        hunt = kbisect.Hunt(lambda: Net(nn.Linear(8, 8), Twice(), nn.Dropout(), nn.Linear(8, 8), nn.Tanh()),
                            lambda: torch.randn(4, 8), [kbisect.Replace(Twice, right), kbisect.Replace(nn.Tanh, wrong)],
                            train=True, backward=True)
        """,
    )
    assert culprits(result) == [["wrong@4"]]


def test_a_write_that_nothing_reads_is_right_and_one_to_a_shared_gradient_is_not(project):
    result = hunt(
        project,
        """
        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 2)
            backward = staticmethod(lambda context, gradient: gradient.mul_(2))
        class Double(nn.Module):
            def forward(self, x): return x * 2
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b, self.relu = nn.Linear(8, 8), nn.Linear(8, 8), nn.ReLU()
                self.alone, self.beside = Double(), Double()
            def forward(self, x): return (self.b(x) + self.beside(self.alone(self.relu(self.a(x))).sin())).cos()
        hunt = kbisect.Hunt(Net, lambda: torch.randn(4, 8), backward=True, changes=[
            kbisect.Replace(Double, lambda _, x: Twice.apply(x), "twice"),
            kbisect.Replace(nn.ReLU, lambda _, x: x.relu_(), "relu")])
        """,
    )
    assert [(each["changes"], each["status"]) for each in result["findings"]] == [(["twice@beside"], "wrong_gradient")]
    assert {row["status"] for row in result["sites"]} == {"pass"}


def test_a_second_call_gets_other_values_although_no_seed_changes_them(project):
    text = "hunt = kbisect.Hunt(second_call().model, lambda: torch.ones(8, 64), second_call().changes)"
    assert hunt(project, text)["findings"][0]["detail"].startswith("on a second call")
    assert hunt(project, text, "--no-second-call")["outcome"] == "no_failure"


def test_a_patch_that_ran_in_a_forked_child_did_run(project):
    result = hunt(
        project,
        """
        import math, multiprocessing
        def test():
            child = multiprocessing.get_context("fork").Process(target=lambda: math.erf(1))
            child.start()
            child.join()
        hunt = kbisect.Hunt(test=test, changes=[kbisect.Patch("math.erf", lambda x: x)])
        """,
    )
    assert (result["outcome"], result["never_ran"]) == ("no_failure", [])


def test_a_type_that_cannot_be_compared_is_kbisects_own_trouble(project):
    result = hunt(project, "hunt = ends_with(lambda y: (y * 9).byte().view(torch.float4_e2m1fn_x2), right_norm)")
    assert (result["exit"], "no fault of the workload" in result["error"]) == (2, True)
    assert not project.trials()


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ("steps=3", "steps= needs optimizer="),
        ("optimizer=lambda model: 3", "must return a torch optimizer"),
        ("optimizer=lambda model: torch.optim.SGD(model.parameters())", "needs a loss"),
        ("generate={}", "a Sequential has none"),
    ],
)
def test_a_bad_training_run_or_generation_is_named(project, keywords, words):
    text = f"hunt = kbisect.Hunt(net, lambda: torch.ones(2, 64), [kbisect.Replace(nn.RMSNorm, right_norm)], {keywords})"
    assert words in hunt(project, text)["error"]


def test_a_fused_loss_that_returns_no_logits_is_right(project):
    result = hunt(
        project,
        """
        class Head(nn.Linear):
            def forward(self, x): return {"loss": (y := super().forward(x)).square().mean(), "logits": y}
        def fused(head, x): return {"loss": F.linear(x, head.weight, head.bias).square().mean(), "logits": None}
        hunt = kbisect.Hunt(lambda: Head(8, 8), lambda: torch.randn(4, 8), [kbisect.Replace(Head, fused)],
                            optimizer=lambda model: torch.optim.SGD(model.parameters()), steps=2)
        """,
    )
    assert (result["outcome"], [row["status"] for row in result["sites"]]) == ("no_failure", ["pass"])
