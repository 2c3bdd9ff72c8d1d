"""Which words are secrets, and that no file of kbisect's holds one."""

import subprocess
import zipfile

import pytest

from kbisect.export import bundle
from kbisect.export.bundle import _as_written
from kbisect.model import secrets

# Put together here, so that no scanner takes this file for a leak.
HUB_TOKEN = "hf_" + "QWmZpLkTnVbRxYcDsEaFgHuJiOoKtNwMvB"


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "_given", {})
    monkeypatch.setattr(secrets, "_leads", {})


@pytest.mark.parametrize(
    ("words", "secret"),
    [
        (["env", "HF_TOKEN=abcdefgh1234", "python"], "abcdefgh1234"),
        (["--hub_token", "abcdefgh1234"], "abcdefgh1234"),
        (["--hub-token=abcdefgh1234"], "abcdefgh1234"),
        (["logger.api_key=abcdefgh1234"], "abcdefgh1234"),
        (["--password", "hunter2"], "hunter2"),
        (["sh", "-c", "WANDB_API_KEY=abcdefgh1234 python a.py; echo"], "abcdefgh1234"),
        (["--db", "postgres://me:abcdefgh1234@localhost/runs"], "abcdefgh1234"),
    ],
)
def test_a_secret_among_the_words_is_hidden_and_comes_back(words, secret):
    secrets.learn(words)
    assert secret not in repr(hidden := secrets.hidden(words))
    assert secrets.restored(hidden) == words


@pytest.mark.parametrize(
    "words",
    [
        ["--pad_token", "<|endoftext|>"],
        ["--eos_token=endoftext1"],
        ["--max_tokens", "100000000"],
        ["--tokenizer", "distilgpt2-large"],
        ["--label_key", "input_ids_column"],
        ["HF_TOKEN=$MY_TOKEN"],
        ["TOKENIZERS_PARALLELISM=false"],
        ["--use_auth_token", "--learning_rate"],
    ],
)
def test_the_words_of_a_model_are_no_secrets(words):
    secrets.learn(words)
    assert secrets.hidden(words) == words


def test_a_lacking_secret_is_named_and_read_from_the_environment(monkeypatch):
    words = ["--hub_token", "${secret:HUB_TOKEN}"]
    assert secrets.lacking(secrets.restored(words)) == ["HUB_TOKEN"]
    monkeypatch.setenv("HUB_TOKEN", "short")
    assert secrets.restored(words) == ["--hub_token", "short"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
def test_the_scan_finds_a_secret_that_nothing_names(tmp_path, encoding):
    (path := tmp_path / "train.py").write_bytes(f"# café\r\nlogin({HUB_TOKEN!r})\r\n".encode(encoding))
    bundle.learn_from([path])
    path.write_bytes(secrets.hidden(path.read_bytes()))
    assert HUB_TOKEN.encode() not in path.read_bytes()
    assert [(each["file"], each["line"]) for each in bundle.blanked_in(path, "train.py")] == [("train.py", 2)]


@pytest.mark.parametrize(("top", "separator"), [("", "/"), ("bug/", "/"), ("bug/", "\\"), ("a/bug (1)/", "/")])
def test_a_bundle_that_was_zipped_again_has_its_own_names(top, separator):
    names = ["repro.py", "project/sessions/old/session.pkl", "sessions/hunt-1/session.pkl"]
    members = [zipfile.ZipInfo((top + each).replace("/", separator)) for each in names]
    assert [each.filename for each in _as_written([*members, zipfile.ZipInfo("__MACOSX/._a")])] == names


def test_a_copied_command_takes_its_secret_from_the_shell(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "it's 1234 secret")
    line = secrets.as_shell_line(["printf", "%s|", "--key=it's 1234 secret;", "", "$HOME"])
    assert "1234" not in line
    assert subprocess.check_output(line, shell=True, text=True) == "--key=it's 1234 secret;||$HOME|"
