"""Shadow runs, shrinking and standalone repros."""

import pytest
from support import ROOT, culprits, variants

TAIL_MASK = """
    import torch

    def softmax(module, x):
        padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % 32), value=0.0)
        return padded.softmax(-1)[..., : x.shape[-1]]
"""


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_one_site_among_256_takes_a_few_trials(project):
    project.hunt("""
        def model():
            net = nn.Sequential(*(nn.LayerNorm(16) for _ in range(256)))
            net[181].is_odd = True
            return net
        def norm(module, x):
            y = nn.functional.layer_norm(x, (16,), module.weight, module.bias)
            return y.roll(1, -1) if hasattr(module, "is_odd") else y
        hunt = kbisect.Hunt(model, lambda: torch.randn(4, 16), [kbisect.Replace(nn.LayerNorm, norm)])
    """)
    result = project.json("run", "hunt.py")
    assert culprits(result) == [["norm@181"]]
    assert result["trials"] <= 10
    assert sum(trial.purpose in ("search", "shadow") for trial in project.trials()) <= 3
    assert (result["first_bad_call"]["change"], result["first_bad_call"]["call"]) == ("norm@181", 182)
    assert [row["status"] for row in result["sites"]] == ["wrong_result"] + ["pass"] * 255
    blind = project.json("run", "hunt.py", "--no-shadow", "--shrink=0")
    assert (culprits(blind), blind["sites"], blind["findings"][0]["shrunk"]) == ([["norm@181"]], [], None)
    assert blind["trials"] > 12


@pytest.mark.parametrize("dtype", variants(["float32", "bfloat16"], in_ci=["float32"]))
def test_a_right_layernorm_in_distilgpt2_is_left_alone(project, dtype):
    text = (ROOT / "examples/distilgpt2.py").read_text().replace("variance_correction = 1", "variance_correction = 0")
    if dtype == "bfloat16":  # which most CPUs multiply slowly
        text = text.replace("(2, 32)", "(1, 16)")
    project.write("hunt.py", text.replace("setup=load,", f"setup=load, dtype={dtype!r},"))
    result = project.json("run", "hunt.py")
    assert (result["outcome"], result["hidden_sites"]) == ("no_failure", [])
    assert {row["status"] for row in result["sites"]} == {"pass"}


def test_a_site_that_the_output_hides_is_a_finding_but_a_harmless_write_is_not(project):
    project.hunt("""
        class Counting(nn.Module):
            calls = 0
            def forward(self, x):
                self.calls += 1
                return x * self.calls
        hunt = kbisect.Hunt(
            lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(), Counting(), nn.Dropout(), nn.Identity(), nn.Softmax(-1)),
            lambda: torch.randn(4, 8), train=True,
            changes=[kbisect.Replace(nn.Identity, lambda m, x: x + 1, name="shift"),
                     kbisect.Replace(nn.ReLU, lambda m, x: x.relu_(), name="in place"),
                     kbisect.Replace(Counting, Counting.forward),
                     kbisect.Replace(nn.Dropout, nn.Dropout.forward, "drop")])
    """)
    result = project.json("run", "hunt.py")
    assert (culprits(result), result["hidden_sites"]) == ([["shift@4"]], ["shift@4"])
    assert {row["status"] for row in result["sites"][1:]} == {"pass"}
    assert project.json("repro", "-o", "repro.py")["reproduces"]


def test_a_kernel_that_was_plainly_right_so_far_is_still_caught_at_a_later_site(project):
    project.hunt("""
        def model():
            net = nn.Sequential(*(nn.LayerNorm(16) for _ in range(12)))
            for place, norm in enumerate(net): norm.place = place
            return net
        calls = []
        def norm(module, x):
            variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
            y = (x - mean) * (variance + module.eps).rsqrt()
            calls.append(module.place)
            if module.place == 1 and calls.count(1) == 1: y = y + 1  # a second try would pass
            if module.place == 3: x.zero_()
            if module.place == 5: y = torch.cat([y[:, :-1], torch.empty(4, 1)], 1)
            if module.place == 7: raise KeyError("no")
            if module.place == 9: module.weight.data.add_(1)
            return y
        hunt = kbisect.Hunt(model, lambda: torch.randn(4, 16), [kbisect.Replace(nn.LayerNorm, norm)])
    """)
    sites = project.json("run", "hunt.py", "--max-trials=3")["sites"]
    odd = {row["change"]: row["signature"].partition(" in ")[0] for row in sites if row["signature"]}
    assert len(sites) == 12
    assert odd.pop("norm@5").startswith("wrong_result")
    assert odd == {
        "norm@1": "wrong_result: values",
        "norm@3": "wrong_result: side effect",
        "norm@7": "exception: KeyError",
        "norm@9": "invalid: no reference",  # the original gives another result from then on
    }


def test_the_search_goes_on_when_the_shadow_run_crashes(project):
    project.hunt("""
        def dies_in_the_shadow(module, x):
            if any(frame.filename.endswith("shadow/child.py") for frame in __import__("inspect").stack()): os.abort()
            return x.relu()
        hunt = kbisect.Hunt(lambda: nn.Sequential(nn.ReLU(), nn.Tanh(), nn.Tanh()), lambda: torch.randn(9), [
            kbisect.Replace("0", dies_in_the_shadow), kbisect.Replace("2", lambda m, x: x, name="bad")])
    """)
    result = project.json("run", "hunt.py")
    assert culprits(result) == [["bad@2"]]
    assert [(row["change"], row["status"]) for row in result["sites"]] == [("dies_in_the_shadow@0", "crash")]


def test_a_tail_mask_shrinks_resumes_and_gives_a_repro_without_the_model(project):
    kernel = project.write("my kernels/fast.py", TAIL_MASK)
    project.hunt("""
        sys.path.append(os.path.join(os.path.dirname(__file__), "my kernels"))
        import fast
        hunt = kbisect.Hunt(lambda: nn.Sequential(nn.Softmax(-1)), lambda: torch.randn(4096, 1000),
                            [kbisect.Replace(nn.Softmax, fast.softmax)])
    """)
    early = project.json("run", "hunt.py", "--shrink=2")["findings"][0]["shrunk"]
    assert (early["complete"], early["out_of_budget"]) == (False, True)
    shrunk = project.json("resume", "--shrink=100")["findings"][0]["shrunk"]
    assert (shrunk["complete"], shrunk["captured_elements"]) == (True, 4096 * 1000)
    assert shrunk["elements"] < 100
    assert [fact.partition(":")[0] for fact in shrunk["facts"]] == [
        "Fails when the last dimension is no multiple of 32"
    ]
    steps = [trials for variant, trials in project.session().history.side_trials.items() if variant.startswith("step")]
    assert {len(trials) for trials in steps} == {1}
    assert project.json("repro", "-o", "out/repro.py")["needs"] == "torch and the kernel's own file"
    (project.folder / "hunt.py").unlink()
    assert "not close" in project.run_alone("out/repro.py").stderr
    edit(kernel, "value=0.0", "value=-torch.inf")
    assert project.run_alone("out/repro.py").returncode == 0


def test_a_pair_is_narrowed_to_the_call_with_a_transposed_input(project):
    result = project.json("demo")
    shrunk = result["findings"][0]["shrunk"]
    assert shrunk["change"] == "layernorm@blocks.8.norm1"
    assert "Only with a transposed input: a contiguous copy passes." in shrunk["facts"]
    assert project.json("repro", "-o", "repro.py")["reproduces"]
    assert "not close" in project.run_alone("repro.py").stderr


def test_a_gradient_a_crash_and_an_exception_each_get_their_repro(project):
    hunt = project.hunt("""
        class Scale(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight, self.power = nn.Parameter(torch.randn(12)), 2
            def forward(self, x): return x * self.weight ** self.power
        def crashes(x):
            if x.shape[-1] > 6: ctypes.string_at(0)
            return x.sin()
        def raises(module, x):
            assert x.shape[0] < 3, "too many rows"
            return x.tanh()
        class Net(nn.Sequential):
            def forward(self, x): return torch.sin(super().forward(x))
        hunt = kbisect.Hunt(lambda: Net(Scale(), nn.Tanh()), lambda: torch.randn(5, 12), backward=True, changes=[
            kbisect.Replace(Scale, lambda m, x: x * m.weight * m.weight.detach(), name="scale"),
            kbisect.Patch("torch.sin", crashes, name="sin"), kbisect.Replace(nn.Tanh, raises)])
    """)
    findings = project.json("run", "hunt.py")["findings"]
    facts = {finding["changes"][0]: " ".join(finding["shrunk"]["facts"]) for finding in findings}
    assert "the last dimension is 7 or more" in facts["sin"]
    assert "dimension 0 is 3 or more" in facts["raises@1"]
    for number in (1, 2, 3):
        assert "kernel's own file" in project.json("repro", "--finding", number, "-o", f"repro{number}.py")["needs"]
    scale = 1 + [finding["changes"] for finding in findings].index(["scale@0"])
    assert "Wrong: gradient of weight" in project.run_alone(f"repro{scale}.py").stderr
    for old, new in ((".detach()", ""), ("> 6", "> 99"), ("< 3", "< 99")):
        edit(hunt, old, new)
    assert [project.run_alone(f"repro{number}.py").returncode for number in (1, 2, 3)] == [0, 0, 0]


def test_declared_sizes_shrink(project):
    project.hunt("""
        def model(width, layers):
            return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)), nn.Unflatten(1, (2, -1)))
        def linear(module, x): return nn.Linear.forward(module, x) + (x.shape[0] > 5)
        hunt = kbisect.Hunt(model, lambda batch, width: torch.randn(batch, width), [kbisect.Replace("1", linear)],
                            sizes={"batch": 40, "width": 16, "layers": 4})
    """)
    shrunk = project.json("run", "hunt.py")["findings"][0]["shrunk"]
    assert shrunk["sizes"] == {"batch": 6, "width": 2, "layers": 2}
    assert shrunk["facts"][0].startswith("Fails when batch is 6 or more: it failed at 6, 40, 64 and passed at 5.")
    project.hunt("hunt = kbisect.Hunt(nn.ReLU, lambda: torch.ones(1), toggles(1), sizes={'batch': 3})")
    assert "no function takes it" in project.json("run", "hunt.py")["error"]


def test_a_flag_gets_plain_pytorch_and_no_export_or_session_holds_a_secret(project):
    settings = project.write("settings.py", "scale = 1.0")
    project.hunt("""
        import settings
        print("token", os.environ["HUB_TOKEN"])
        def model(x):
            assert settings.scale < 2, f"refused for {os.environ['HUB_TOKEN']} ``` at {os.environ['STORE']}"
            return x
        hunt = kbisect.Hunt(lambda: model, lambda: torch.ones(3),
                            [kbisect.Flag("settings.scale", 3.0), kbisect.Env("COPY", os.environ["HUB_TOKEN"])])
    """)
    secrets = {"HUB_TOKEN": "hf_<very>&7-hush-" + "and-more-" * 12, "STORE": "db://me:secret2-word@localhost/x"}
    assert culprits(project.json("run", "hunt.py", **secrets)) == [["settings.scale=3.0"]]
    assert project.json("resume", **secrets)["outcome"] == "found"
    made = project.json("repro", "--format=markdown", "-o", "bug.md", **secrets)
    assert (made["reproduces"], made["needs"], made["files"]) == (True, "the hunt file", ["bug.md", "bug.py"])
    project.run("report", **secrets)
    report = (project.folder / "bug.md").read_text()
    assert "torch 2." in report
    assert "````text" in report
    assert "settings.scale = 3.0" in report
    for path in filter(lambda path: path.is_file(), project.folder.rglob("*")):
        assert b"hush" not in path.read_bytes()
        assert b"and-more" not in path.read_bytes()
        assert b"secret2" not in path.read_bytes()
    for command in ("repro", "report"):
        assert "own files" in project.json(command, "-o", settings, **secrets)["error"]


def test_what_shrinking_says_is_about_the_fault_and_a_mended_repro_passes(project):
    hunt = project.hunt("""
        class Pool(nn.MaxPool1d):
            def forward(self, x): return super().forward(x), x.sum(), x > 0
        def pool(module, x):
            y = nn.functional.max_pool1d(x, module.kernel_size)
            return y + (module.kernel_size > 1 and x.shape[1] % 2), None, x > 0
        class Net(nn.ModuleList):
            def forward(self, x): return self[0](x)[0] + self[1](x)[0] + self[2](x[:, 1:])[0].sum()
        hunt = kbisect.Hunt(lambda: Net(Pool(2) for _ in range(3)), lambda: torch.randn(2, 7, 8),
                            [kbisect.Replace(Pool, pool)])
    """)
    first, second = project.json("run", "hunt.py")["findings"]
    assert [fact.partition(":")[0] for fact in first["shrunk"]["facts"]] == [
        "Fails when dimension 1 is no multiple of 2"
    ]
    assert (second["like"], second["shrunk"]) == (first["changes"], None)
    assert "kernel's own file" in project.json("repro", "-o", "repro.py")["needs"]
    edit(hunt, "x.shape[1] % 2", "0")
    assert project.run_alone("repro.py").returncode == 0


def test_a_size_at_which_the_test_fails_by_itself_is_not_the_smallest(project):
    project.hunt(
        "hunt = kbisect.Hunt(test=lambda n: n >= 4 and not (ON and n > 20), changes=toggles(1), sizes={'n': 32})"
    )
    assert project.json("run", "hunt.py")["findings"][0]["shrunk"]["sizes"] == {"n": 21}


@pytest.mark.slow
def test_a_hang_shrinks_and_its_repro_ends_by_itself(project):
    hunt = project.hunt("""
        def spins(module, x):
            while len(x) > 1: time.sleep(1)
            return x.relu()
        hunt = kbisect.Hunt(nn.ReLU, lambda: torch.randn(9), [kbisect.Replace(nn.ReLU, spins)], timeout=2)
    """)
    assert project.json("run", "hunt.py", "--shrink=3")["findings"][0]["shrunk"]["elements"] == 2
    assert "kernel's own file" in project.json("repro", "-o", "repro.py")["needs"]
    edit(hunt, "> 1", "> 9")
    assert project.run_alone("repro.py").returncode == 0
