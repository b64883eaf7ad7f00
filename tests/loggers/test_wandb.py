"""Offline only: the tests read back the transaction logs that `wandb sync` would upload."""

import json
import os
import struct
import sys

import pytest

from ppo_jax.config.schema import Config, WandbConfig
from ppo_jax.errors import UsageError
from ppo_jax.loggers.jsonl import RunLogs
from ppo_jax.loggers.wandb import WandbCallback
from ppo_jax.run.callbacks import Result


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb-home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        # The machine's statistics and description are not under test, and collecting them probes the host.
        for name in ("STATS", "META", "MACHINE_INFO"):
            patch.setenv(f"WANDB_X_DISABLE_{name}", "true")
        for name in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(home))
        import wandb

        yield
        wandb.teardown()


def records(path):
    """A .wandb file is a LevelDB log: a 7-byte header, then fragments in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (room := -at % 32768) and room < 7:
            at += room
            continue
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pending += content[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def stored(run_dir, kind):
    paths = sorted(run_dir.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    return [getattr(record, kind) for path in paths for record in records(path) if record.HasField(kind)]


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def curve(run_dir, key):
    rows = [as_dict(history.item) for history in stored(run_dir, "history")]
    return [(row["step"], row[key]) for row in rows if key in row]


def train(run_dir, start, steps, *, wandb=True, status="stopped"):
    config = Config(ppo={"gamma": 0.9}, env={"kwargs": {"key": "MADE-UP-KEY"}})
    logs = RunLogs(run_dir, Config(logging={"tensorboard": False}), start)
    callbacks = [WandbCallback(WandbConfig(project="tests", mode="offline"))] if wandb else []
    for callback in callbacks:
        callback.on_start(run_dir, config, start)
    for step in steps:
        row = {"step": step, "episode_return": step / 2, "episode_length": None}
        evaluation = {"step": step, "episode_return": step * 2}
        logs.metrics(row)
        logs.evaluation(evaluation)
        for callback in callbacks:
            callback.on_metrics(row)
            callback.on_evaluation(evaluation)
    logs.close()
    for callback in callbacks:
        callback.on_checkpoint(steps[-1], run_dir)
        callback.on_end(Result(status, steps[-1], run_dir, None, None))


def test_restarts_make_one_run_with_each_step_once(tmp_path):
    (tmp_path / "run.json").write_text('{"run_id": "abc123"}')
    train(tmp_path, 0, [10], wandb=False)
    train(tmp_path, 10, [20, 30, 40], status="failed")
    train(tmp_path, 20, [30, 40, 50], status="finished")

    assert {(run.run_id, run.project) for run in stored(tmp_path, "run")} == {("abc123", "tests")}
    assert [run.resume for run in stored(tmp_path, "run")] == [True, True]  # so `wandb sync` appends
    assert curve(tmp_path, "episode_return") == [(10, 5), (20, 10), (30, 15), (40, 20), (50, 25)]
    assert curve(tmp_path, "eval/episode_return") == [(10, 20), (20, 40), (30, 60), (40, 80), (50, 100)]
    assert curve(tmp_path, "episode_length") == []
    assert {m.step_metric for m in stored(tmp_path, "metric") if m.glob_name == "*"} == {"step"}
    assert [end.exit_code for end in stored(tmp_path, "exit")] == [1, 0]
    assert as_dict(item for c in stored(tmp_path, "config") for item in c.update)["ppo"]["gamma"] == 0.9
    summary = as_dict(item for s in stored(tmp_path, "summary") for item in s.update)
    assert (summary["status"], summary["checkpoint_step"]) == ("finished", 50)
    assert not any(b"MADE-UP" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_the_command_line_is_not_sent_and_the_project_may_be_a_variable(tmp_path, monkeypatch):
    def refuse(settings, project, **others):
        raise LookupError(settings.x_disable_meta, project)

    monkeypatch.setattr("wandb.init", refuse)
    monkeypatch.setenv("PROJECT", "robots")
    (tmp_path / "run.json").write_text('{"run_id": "abc123"}')
    with pytest.raises(LookupError, match="True, 'robots'"):
        WandbCallback(WandbConfig(project="${PROJECT}")).on_start(tmp_path, Config(), 0)


def test_a_bad_project_name_is_a_usage_error(tmp_path):
    (tmp_path / "run.json").write_text('{"run_id": "abc123"}')
    callback = WandbCallback(WandbConfig(project="a/b", mode="offline"))
    with pytest.raises(UsageError, match=r"(?s)a/b.*logging\.wandb"):
        callback.on_start(tmp_path, Config(), 0)
    callback.on_end(Result("failed", 0, tmp_path, None, None))


def test_a_missing_package_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UsageError, match="pip install wandb"):
        WandbCallback(WandbConfig(mode="offline"))
