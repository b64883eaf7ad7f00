"""These tests take runs through a mirror: on a real S3 or SFTP server, or in a folder where any would do."""

import contextlib
import json
import shutil
import socket
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import fsspec
import pytest

import ppo_jax as pj
from bench import s3_server
from ppo_jax.__main__ import main
from ppo_jax.run import directory
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.mirror import download, upload
from ppo_jax.run.mirror.store import Store
from ppo_jax.run.mirror.upload import MirrorThread
from tests.training import fake, small
from tests.training.small import BATCH

pytestmark = pytest.mark.skipif(not s3_server.is_available(), reason="needs rclone 1.65 or later")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = s3_server.S3Server(tmp_path_factory.mktemp("s3"))
    yield server
    server.stop()


@pytest.fixture
def url(server, monkeypatch):
    for name, value in (server.environment | {"AWS_MAX_ATTEMPTS": "1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    return f"s3://{s3_server.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def folder(tmp_path, quick_checkpoints):
    return str(tmp_path / "mirror")


@contextlib.contextmanager
def outage(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


def train(run, url, settings=None, trainer=fake, **options):
    return trainer.train(run, {"checkpoint": {"mirror": url}, **(settings or {})}, **options)


def mirror_as_it_is(run, url):
    """Uploads a stopped run without training it."""
    return train(run, url, stop_at_step=1)


def objects(url):
    store = Store(url)
    return {name: store.read(name) for name in store.names()}


def follow(run, url):
    opened = RunDirectory.open(run)
    opened.save(start_id=uuid.uuid4().hex)
    return MirrorThread(Store(url), opened, opened.checkpoints(), was_read=True)


def test_an_empty_machine_continues_exactly_and_the_mirror_keeps_what_the_run_keeps(
    run, unbroken, url, tmp_path
):
    mirror_as_it_is(run, url)
    train(second := tmp_path / "second", url, trainer=small, stop_at_step=18 * BATCH)
    assert train(run, url, trainer=small).status == "finished"  # the first machine is back, and behind
    assert [restart["step"] for restart in small.record(run)["restarts"]] == [13 * BATCH, 18 * BATCH]
    small.assert_same(run, unbroken)
    third = tmp_path / "third"
    assert train(third, url).status == "finished"
    small.assert_same(third, unbroken)
    small.assert_tidy(third)

    manifest, stored = Store(url).manifest(), objects(url)
    assert [entry.step for entry in manifest.checkpoints] == small.steps(run)
    assert set(stored) == manifest.listed_names() | {"mirror.json", "owner.json"}
    assert stored["policy.onnx"] == (unbroken / "policy.onnx").read_bytes()
    written = [*stored.values(), *small.contents(second).values()]
    assert not any(
        secret.encode() in data for data in written for secret in (s3_server.KEY, s3_server.SECRET)
    )


def test_commands_take_the_url(fake_run, url, tmp_path, capsys):
    mirror_as_it_is(fake_run, url)
    before, reports = objects(url), []
    for source in (str(fake_run), url):
        for command in (["status"], ["evaluate", "--episodes", "3"]):
            capsys.readouterr()
            assert main([*command, source, "--json"]) == 0
            reports.append(json.loads(capsys.readouterr().out))
    assert (
        reports[2]["run_dir"] == url and reports[0]["mirror"]["complete"] and reports[2]["mirror"]["complete"]
    )
    assert all(
        reports[0][key] == reports[2][key] for key in ("step", "checkpoints", "episode_return", "rerun")
    )
    assert reports[1] == reports[3]
    assert main(["export", url, "-o", str(tmp_path / "a.onnx")]) == 0
    assert (tmp_path / "a.onnx").read_bytes() == (fake_run / "policy.onnx").read_bytes()
    assert pj.load_policy(url).step == 13 * BATCH and objects(url) == before
    assert main(["status", f"{url}-other"]) == 2 and "holds no run" in capsys.readouterr().err


def test_an_upload_cut_at_any_write_leaves_a_whole_checkpoint(
    fake_run, fake_unbroken, url, tmp_path, monkeypatch
):
    """The mirror goes from step 13 to 24, and after each of its changes a new machine downloads it."""
    monkeypatch.setattr(upload, "LOG_PART_BYTES", 2048)
    assert follow(fake_run, url).close(time.monotonic() + 60) is None
    later = shutil.copytree(fake_unbroken, tmp_path / "later")
    RunDirectory.open(later).save(run_id=small.record(fake_run)["run_id"])
    seen = []

    def checking(method):
        def change(store, argument):
            for part in argument.items() if isinstance(argument, dict) else argument:
                method(store, dict([part]) if isinstance(argument, dict) else [part])
                manifest = store.manifest()
                if manifest not in seen or not store.names() >= {
                    x for x in manifest.listed_names() if "onnx" not in x
                }:
                    seen.append(manifest)
                    (copy := tmp_path / f"copy-{len(seen)}").mkdir()
                    download.download(store, manifest, copy)

        return change

    monkeypatch.setattr(Store, "write", checking(Store.write))
    monkeypatch.setattr(Store, "delete", checking(Store.delete))
    assert follow(later, url).close(time.monotonic() + 60) is None
    assert [manifest.newest_step for manifest in seen][:2] == [13 * BATCH, 24 * BATCH]
    assert all(manifest.newest_step == 24 * BATCH for manifest in seen[1:])
    assert small.steps(tmp_path / "copy-1") == small.steps(fake_run)
    assert len(seen[1].logs["metrics.jsonl"]) > 2
    assert (tmp_path / "copy-2/metrics.jsonl").read_bytes() == (later / "metrics.jsonl").read_bytes()


def test_training_goes_on_through_an_outage_and_the_mirror_catches_up(
    fake_run, fake_unbroken, url, server, capsys
):
    mirror_as_it_is(fake_run, url)
    capsys.readouterr()  # rclone at times fails one of two uploads that make the same folder

    class Outage(pj.Callback):
        def on_start(self, *_):
            server.stop()

        def on_metrics(self, row):
            if row["iteration"] == 24:
                threading.Timer(2, server.start).start()

    assert train(fake_run, url, callbacks=[Outage()]).status == "finished"
    said = capsys.readouterr()
    # One upload may get through while the server shuts down, and that makes two outages.
    assert 1 <= said.err.count("cannot be written") == said.out.count("has caught up") <= 2
    assert Store(url).manifest().newest_step == 24 * BATCH


def test_an_upload_that_gets_no_answer_fails_and_does_not_wait_for_ever(url, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.read_timeout", 0.2)
    with ThreadPoolExecutor() as pool, socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        writing = pool.submit(Store(url).write, {"policy.onnx": b"weights"})
        assert "Read timeout" in str(writing.exception(timeout=30))


def test_a_mirror_that_stays_behind_fails_the_run_and_a_rerun_completes_it(
    fake_run, url, server, monkeypatch, capsys, tmp_path
):
    monkeypatch.setattr(upload, "PATIENCE_SECONDS", 1.0)
    with outage(server):
        with pytest.raises(pj.TrainingError, match="is not complete"):
            mirror_as_it_is(fake_run, url)
        with pytest.raises(pj.TrainingError, match="cannot be used"):  # and does not start from step 0
            train(tmp_path / "empty", url)
    assert main(["status", str(fake_run)]) == 0 and "NOT complete" in capsys.readouterr().out
    assert not (tmp_path / "empty").exists()
    monkeypatch.setattr(upload, "PATIENCE_SECONDS", 30.0)
    mirror_as_it_is(fake_run, url)
    assert small.record(fake_run)["mirror_complete"] and Store(url).manifest().newest_step == 13 * BATCH


def test_another_runs_mirror_is_left_alone(fake_run, fake_unbroken, url, tmp_path):
    mirror_as_it_is(fake_run, url)
    before = objects(url)
    with pytest.raises(pj.UsageError, match="holds another run"):
        train(shutil.copytree(fake_unbroken, tmp_path / "other"), url)
    with pytest.raises(pj.UsageError, match=r"(?s)in the mirror.*seed: 0 -> 1.*another checkpoint.mirror"):
        train(tmp_path / "new", url, {"seed": 1})
    with pytest.raises(pj.UsageError, match="holds another run"):
        train(tmp_path / "new", url, resume_from=fake_run)
    with pytest.raises(pj.UsageError, match="is not empty"):
        train(tmp_path / "new", f"{url}/checkpoints")
    assert objects(url) == before and not (tmp_path / "new").exists()


def test_of_two_trainers_the_earlier_one_stops(fake_run, folder, tmp_path):
    earlier = follow(fake_run, folder)
    while not Store(folder).manifest():
        time.sleep(0.02)
    assert follow(shutil.copytree(fake_run, tmp_path / "copy"), folder).close(time.monotonic() + 60) is None
    before = objects(folder)
    assert earlier.close(time.monotonic() + 60)
    with pytest.raises(pj.TrainingError, match="Another trainer has taken over"):
        earlier.check()
    assert objects(folder) == before


def test_a_damaged_checkpoint_in_the_mirror_is_passed_over(fake_run, folder, tmp_path, capsys):
    mirror_as_it_is(fake_run, folder)
    store = Store(folder)
    entries = store.manifest().checkpoints
    store.write({f"{entries[-1].folder}/checkpoint.json": b"{}"})
    assert pj.load_policy(folder).step == entries[-2].step and "is damaged" in capsys.readouterr().err
    store.delete(f"{entry.folder}/SHA256SUMS" for entry in entries)
    for _ in range(2):
        with pytest.raises(pj.UsageError, match=r"No checkpoint in the mirror .* is intact"):
            train(tmp_path / "new", folder)


def test_a_manifest_cannot_name_a_file_outside_the_run(fake_run, folder):
    mirror_as_it_is(fake_run, folder)
    manifest = Store(folder).manifest()
    manifest.checkpoints[0].files.append("../../../escaped")
    Store(folder).commit(manifest)
    with pytest.raises(pj.UsageError, match="is damaged, or is another program's"):
        pj.load_policy(folder)


def test_files_of_others_stay_and_those_of_an_upload_that_was_cut_short_go(
    fake_run, fake_unbroken, folder, tmp_path, monkeypatch, capsys
):
    (fake_run / "policy.onnx").unlink()  # as while it trains
    assert follow(fake_run, folder).close(time.monotonic() + 60) is None
    store = Store(folder)
    checkpoint = store.manifest().checkpoints[0].folder
    names = [
        *("policy.onnx", "policy-shipped.onnx", "exports/notes.txt", "exports/agent/step-1.onnx"),
        *("logs/job/out.txt", f"logs/job/.{32 * 'a'}.partial", ".notes.partial"),
        *("checkpoints/other/w.pt", f"{checkpoint}/state/notes.txt"),
    ]
    store.write(theirs := dict.fromkeys(names, b"theirs"))

    later = shutil.copytree(fake_unbroken, tmp_path / "later")
    RunDirectory.open(later).save(run_id=small.record(fake_run)["run_id"])
    with monkeypatch.context() as patch:
        patch.setattr(Store, "commit", mock.Mock(side_effect=pj.UsageError("the machine is gone")))
        assert follow(later, folder).close(time.monotonic() + 60)
    store.write({f"exports/agent/.{32 * 'a'}.partial": b"half a model"})
    assert f"exports/agent/step-{24 * BATCH}.onnx" in store.names()

    capsys.readouterr()
    train(
        tmp_path / "next", folder, {"checkpoint": {"mirror": folder, "keep_last": 1}}, stop_at_step=16 * BATCH
    )
    assert capsys.readouterr().err.count("has a policy.onnx that no trainer wrote") == 1
    ours = store.manifest().listed_names() | {"mirror.json", "owner.json"}
    assert {name: data for name, data in objects(folder).items() if name not in ours} == theirs
    assert checkpoint not in str(ours)


def test_another_programs_owner_file_is_no_claim(folder, tmp_path):
    Store(folder).write(theirs := {"owner.json": b'{"team": "robots"}'})
    with pytest.raises(pj.UsageError, match="is not empty"):
        train(tmp_path / "run", folder)
    assert objects(folder) == theirs


@pytest.fixture
def wandb_steps(monkeypatch):
    """Returns a function that gives the steps of training which W&B has been sent."""
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.MagicMock())
    rows = wandb.init.return_value.log.call_args_list
    return lambda: [call.args[0]["step"] for call in rows if "iteration" in call.args[0]]


def test_wandb_gets_each_row_once_from_all_machines(fake_run, folder, tmp_path, wandb_steps):
    settings = {"logging": {"wandb": {"mode": "offline"}}}
    train(fake_run, folder, settings, stop_at_step=1)  # which does not train, and so sends nothing
    for machine, last in ((tmp_path / "second", 15), (tmp_path / "third", 17), (tmp_path / "second", 19)):
        train(machine, folder, settings, stop_at_step=last * BATCH)
    assert wandb_steps() == [iteration * BATCH for iteration in range(1, 20)]


def test_a_mirror_of_the_release_opens_and_continues(tmp_path, monkeypatch, wandb_steps):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/format-1-mirror.tar.xz", tmp_path / "mirror")
    monkeypatch.chdir(tmp_path)
    assert pj.load_policy("mirror").step == 192
    before = Store("mirror").manifest()
    log = Store("mirror").read(*before.logs["metrics.jsonl"])
    assert pj.Trainer(None, before.run.config(), "run").run().status == "finished"
    after = Store("mirror").manifest()
    assert (after.run.run_id, after.newest_step) == (before.run.run_id, 384)
    assert Store("mirror").read(*after.logs["metrics.jsonl"]).startswith(log)
    assert set(objects("mirror")) == after.listed_names() | {"mirror.json", "owner.json"}
    assert wandb_steps() == [256, 320, 384]


def test_a_known_sftp_server_takes_a_run_through_an_outage_and_to_another_machine(
    fake_run, tmp_path, monkeypatch
):
    paramiko = pytest.importorskip("paramiko")
    login = {"password": s3_server.SECRET, "allow_agent": False, "look_for_keys": False}
    monkeypatch.setitem(fsspec.config.conf, "sftp", login)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback((server := s3_server.SftpServer(tmp_path / "served")).stop)
        monkeypatch.setattr("ppo_jax.run.mirror.known_hosts.FILES", [known := tmp_path / "known_hosts"])
        url, host, lines = f"{server.url}/runs/a", f"[127.0.0.1]:{server.port}", server.known_hosts()
        for text in (
            f"{host} ecdsa-sha2-nistp256 {paramiko.ECDSAKey.generate().get_base64()}",
            lines.replace(host, "another.example"),
            lines + lines.replace(host, "@revoked *"),
        ):
            known.write_text(text)
            with pytest.raises(pj.TrainingError, match=r"known_hosts does not allow the .* ssh-keyscan"):
                train(tmp_path / "empty", url)
        with pytest.raises(pj.TrainingError, match="does not allow"):
            Store(f"simplecache::{url}").names()
        hashed = lines.replace(host, paramiko.HostKeys.hash_host(host))
        known.write_text(f"@cert-authority *.example ssh-ed25519 AAAA\n{hashed}")
        assert Store(url).manifest() is None
        mirror = follow(fake_run, url)
        while not (server.folder / "runs/a/mirror.json").exists():
            time.sleep(0.02)
        with outage(server), pytest.raises(pj.TrainingError, match="cannot be used"):
            train(tmp_path / "empty", url)
        assert mirror.close(time.monotonic() + 60) is None
        train(second := tmp_path / "second", url, stop_at_step=14 * BATCH)
        assert set(objects(url)) == Store(url).manifest().listed_names() | {"mirror.json", "owner.json"}
    assert [restart["step"] for restart in small.record(second)["restarts"]] == [13 * BATCH]
    assert (server.folder / "runs/a/policy.onnx").read_bytes() == (second / "policy.onnx").read_bytes()


def test_a_folder_can_be_a_mirror_and_a_branch_does_not_inherit_it(fake_run, folder, tmp_path):
    train(fake_run, folder := f"{folder}/shared/a", stop_at_step=14 * BATCH)
    assert pj.load_policy(f"file://{folder}").step == pj.load_policy(folder).step == 14 * BATCH
    fake.train(tmp_path / "branch", resume_from=fake_run, stop_at_step=1)
    assert small.record(tmp_path / "branch")["settings"]["checkpoint"]["mirror"] is None


@pytest.mark.parametrize(
    ("mirror", "message"),
    [
        ("s3://mistyped-bucket/a", "cannot be used"),
        ("s3:/runs/a", "is not a URL"),
        ("s4://runs/a", "cannot be a mirror"),
    ],
)
def test_a_bad_url_is_refused_before_anything_is_written(url, server, tmp_path, mirror, message):
    with pytest.raises(pj.UsageError, match=message):
        train(tmp_path / "run", mirror)
    assert not (tmp_path / "run").exists()
    assert not (server.folder / "mistyped-bucket").exists()


def test_a_url_is_no_run_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for words in (
        ["train", "--run-dir"],
        ["train", "--seeds", "2", "--run-dir"],
        ["train", "--init-from"],
        ["plot"],
    ):
        assert main([*words, "gs://bucket/a"]) == 2 and "checkpoint.mirror" in capsys.readouterr().err
    assert not list(tmp_path.iterdir()) and not directory.is_url("C:/runs/a")
