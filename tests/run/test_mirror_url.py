"""No credential passes in a mirror's URL, and none is repeated. Nothing here connects to anything."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppo_jax as pj
from ppo_jax.__main__ import main
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.mirror.url import check_url

WITH_PASSWORD = [
    *(
        "sftp://me:{}@host/a",
        "s3://KEY:{}@bucket/a",
        "ftp://me%3A{}@host/a",
        "me:{}@host/a",
        "gs://a/b?sig={}",
    ),
    *("https://{}@host/", "HTTP://{}@host", "https:/{}@host/a", "https//{}@host/a", "https://host/a#{}"),
    *("simplecache::https://{}@host/a", "zip://a::sftp://me:{}@host:22/b.zip", " https://{}@host"),
]
WITH_TOKEN = ["s3://{}@bucket/a", "dav://{}@host/a", "{}@host:runs/a"]


@given(st.text("aZ09-_.~%+=/:@!$", max_size=8), st.text("aZ09-_.~+=", max_size=8))
def test_a_credential_is_refused_and_not_repeated(password, token):
    for forms, secret in ((WITH_PASSWORD, password), (WITH_TOKEN, token)):
        for form in forms:
            with pytest.raises(pj.UsageError) as refusal:
                check_url(form.format(f"hunter2{secret}"))
            assert "hunter2" not in str(refusal.value)


@given(st.text("as3:/@?%[]\\ \n", max_size=16))
def test_any_text_passes_or_is_refused(text):
    with contextlib.suppress(pj.UsageError):
        assert check_url(text) is None and "?" not in text


@pytest.mark.parametrize(
    "url",
    [
        *(
            "sftp://me@host:2222/a",
            "sftp://me@[::1]/a",
            "simplecache::sftp://me@host/a",
            "s3://bucket/me@lab/a",
        ),
        *("abfs://container@account.example/a", "/shared/me@lab/a", "C:/runs/me@lab", "file:///a/me@lab#1"),
    ],
)
def test_a_name_is_no_credential(url):
    assert check_url(url) is None


def test_no_command_prints_or_stores_one(fake_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fsspec.core.url_to_fs", lambda *_, **__: pytest.fail("It would connect."))
    setting = f"checkpoint.mirror={(url := 'https://hunter2@127.0.0.1/a')}"
    opened = RunDirectory.open(fake_run)  # the release accepted it
    opened.record.settings["checkpoint"]["mirror"] = url
    RunDirectory.write(fake_run, opened.record)
    for words in (
        ["train", setting, "--print-config"],
        ["train", setting, "--seeds", "2"],
        ["train", "--run-dir", str(fake_run)],
        ["export", url, "-o", "a.onnx"],
        ["evaluate", url],
        ["status", url],
    ):
        assert main(words) == 2
        assert "a token" in (error := capsys.readouterr().err) and "hunter2" not in error
    assert main(["status", str(fake_run)]) == 0
    assert "hunter2" not in "".join(capsys.readouterr()) and list(tmp_path.iterdir()) == [fake_run]
