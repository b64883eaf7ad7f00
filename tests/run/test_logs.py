"""Reading a log costs the same however long it is."""

import itertools
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppo_jax.config.schema import Config
from ppo_jax.loggers.curves import read_curves
from ppo_jax.loggers.jsonl import RunLogs
from ppo_jax.run import logs
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.overview import overview
from ppo_jax.watch.curve import CurveChoice, CurveReader


def write(path, rows):
    path.write_text("".join(f'{{"step": {i}, "episode_return": {i / 2}}}\n' for i in range(1, rows + 1)))


@given(st.lists(st.sampled_from([b"\n", b'{"step": 1}\n', b'{"step": 22}', b"x" * 30]), max_size=12))
def test_lines_backwards_are_the_lines_reversed(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "log"
    path.write_bytes(content := b"".join(pieces))
    lines = content.splitlines(keepends=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "_BLOCK_BYTES", 5)
        backwards = list(logs.lines_backwards(path))
    assert [line.end for line in backwards] == [len(b"".join(lines[:n])) for n in range(len(lines), 0, -1)]
    assert [line.row for line in backwards if line.row] == logs.read_rows(path)[::-1]


def test_a_sample_spans_the_log_evenly(tmp_path):
    write(path := tmp_path / "log", 50_000)
    steps = [row["step"] for row in logs.sample_rows(path)]
    assert (steps[0], steps[-1], len(steps)) == (1, 50_000, logs.MAX_SAMPLED_ROWS)
    assert all(0 < b - a < 20 for a, b in itertools.pairwise(steps))


READERS = {
    "status": lambda run: overview(RunDirectory.open(run))["episode_return"],
    "plot": lambda run: read_curves([run], "episode_return", False)[0].curves[0].training[-1, 1],
    "viewer": lambda run: CurveReader(run).read(CurveChoice())["training"][-1][1],
}


@pytest.mark.parametrize("reader", READERS)
def test_no_reader_holds_a_long_log(fake_run, reader):
    write(fake_run / "metrics.jsonl", 200_000)  # which take 60 MB as dicts
    tracemalloc.start()
    try:
        assert READERS[reader](fake_run) == pytest.approx(100_000, rel=0.01)
        assert tracemalloc.get_traced_memory()[1] < 6e6
    finally:
        tracemalloc.stop()


def test_a_resume_keeps_a_long_log_whole_and_gives_tensorboard_a_sample(tmp_path):
    write(tmp_path / "metrics.jsonl", 200_000)
    RunLogs(tmp_path, Config(), 150_000).close()
    assert (tmp_path / "metrics.jsonl").read_bytes().count(b"\n") == 150_000
    assert 1e5 < next((tmp_path / "tensorboard").iterdir()).stat().st_size < 1e6
