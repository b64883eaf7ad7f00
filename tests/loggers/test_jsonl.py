import errno
import json
import os
import threading

import numpy as np
import pytest

from ppo_jax.config.schema import Config
from ppo_jax.loggers.jsonl import RunLogs
from ppo_jax.run.logs import read_rows

NO_TENSORBOARD = Config(logging={"tensorboard": False})


def steps(path):
    return [json.loads(line)["step"] for line in path.read_text().splitlines()]


def test_rows_are_strict_json_and_readable_at_once(tmp_path):
    logs = RunLogs(tmp_path, NO_TENSORBOARD, 0)
    logs.metrics({"step": np.int64(8), "a": np.float32("nan"), "b": float("inf"), "env/c": np.float32(0.5)})
    logs.evaluation({"step": 8, "episode_return": None})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 8, "a": null, "b": null, "env/c": 0.5}\n'
    assert read_rows(tmp_path / "eval.jsonl") == [{"step": 8, "episode_return": None}]
    assert read_rows(tmp_path / "missing.jsonl") == []
    assert not (tmp_path / "tensorboard").exists()
    logs.close()


def test_a_log_cut_at_any_byte_reads_and_resumes(tmp_path):
    lines = [b'{"step": 10}\n', b'{"step": 20}\n', b'{"step": 30}\n']
    whole, path = b"".join(lines), tmp_path / "metrics.jsonl"
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        complete = [10, 20, 30][: whole[:size].count(b"}")]
        assert [row["step"] for row in read_rows(path)] == complete
        logs = RunLogs(tmp_path, NO_TENSORBOARD, 20)
        logs.metrics({"step": 25})
        logs.close()
        assert steps(path) == [*complete[:2], 25]


def test_both_logs_lose_later_rows_and_a_power_cuts_zeros(tmp_path, capsys):
    for name in ("metrics.jsonl", "eval.jsonl"):
        (tmp_path / name).write_bytes(b'{"step": 1}\n{"step": 2}\n\0\0\0\xff: 3}\n{"step": 4}\n\0\0')
    RunLogs(tmp_path, NO_TENSORBOARD, 2).close()
    assert steps(tmp_path / "metrics.jsonl") == steps(tmp_path / "eval.jsonl") == [1, 2]
    assert capsys.readouterr().err == ""


def test_a_damaged_early_line_warns_and_costs_no_other_row(tmp_path, capsys):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"st#p\n{"step": 3}\n{"step": 4}\n')
    RunLogs(tmp_path, NO_TENSORBOARD, 3).close()
    assert read_rows(tmp_path / "metrics.jsonl") == [{"step": 1}, {"step": 3}]
    assert "metrics.jsonl" in capsys.readouterr().err


def test_a_full_disk_raises_and_loses_nothing(tmp_path, monkeypatch):
    logs = RunLogs(tmp_path, Config(), 0)
    for step in (1, 2, 3):
        logs.metrics({"step": step, "entropy": 1.0})
    logs.close()
    (events,) = (tmp_path / "tensorboard").iterdir()
    before = events.read_bytes()

    def full(event):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("ppo_jax.loggers.tensorboard._record", full)
    with pytest.raises(OSError, match="No space"):
        RunLogs(tmp_path, Config(), 2)
    assert steps(tmp_path / "metrics.jsonl") == [1, 2]
    assert [path.read_bytes() for path in events.parent.iterdir()] == [before]


def test_a_short_write_raises(tmp_path):
    resource = pytest.importorskip("resource")
    logs = RunLogs(tmp_path, NO_TENSORBOARD, 0)
    logs.metrics({"step": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    try:
        with pytest.raises(OSError):
            logs.metrics({"step": 2})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    logs.close()
    assert (tmp_path / "metrics.jsonl").read_bytes() == b'{"step": 1}\n{"st'


def test_appends_go_on_during_a_slow_sync(tmp_path, monkeypatch):
    logs = RunLogs(tmp_path, Config(), 0)
    syncing, appended, synced = threading.Event(), threading.Event(), []

    def slow_fsync(descriptor):
        syncing.set()
        synced.append((os.fstat(descriptor).st_ino, appended.wait(30)))

    monkeypatch.setattr(os, "fsync", slow_fsync)
    writer = threading.Thread(target=logs.sync)
    writer.start()
    assert syncing.wait(30)
    logs.metrics({"step": 1})
    appended.set()
    writer.join()
    assert synced == [((tmp_path / name).stat().st_ino, True) for name in ("metrics.jsonl", "eval.jsonl")]
    logs.close()
    logs.sync()
    logs.close()
