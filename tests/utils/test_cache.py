import os

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from ppo_jax.utils import cache
from ppo_jax.utils.cache import Entry
from ppo_jax.utils.kept import Kept


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    was_enabled = jax.config.jax_enable_compilation_cache
    yield tmp_path / "ppo_jax/start"
    jax.config.update("jax_enable_compilation_cache", was_enabled)
    compilation_cache.reset_cache()


def test_an_entry_is_found_only_with_its_inputs_flags_and_packages(monkeypatch):
    Entry("kind", 1).write(b"result")
    assert Entry("kind", 1).read() == b"result"
    assert Entry("kind", 2).read() is None and Entry("other", 1).read() is None
    with jax.default_matmul_precision("bfloat16"):
        assert Entry("kind", 1).read() is None
    with monkeypatch.context() as patch:
        patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
        assert Entry("kind", 1).read() is None
    monkeypatch.setattr(cache, "_packages", lambda: [["optax-99.dist-info"]])
    assert Entry("kind", 1).read() is None


def test_an_entry_is_not_found_by_a_cpu_with_one_more_feature(monkeypatch):
    monkeypatch.setattr(cache, "_cpu", cache._cpu.__wrapped__)
    Entry("kind").write()
    assert Entry("kind").read() == b""
    other = cache.detected_info()
    other.features = {*other.features, "avx10_2"}
    monkeypatch.setattr(cache, "detected_info", lambda: other)
    assert Entry("kind").read() is None


def test_source_that_was_edited_after_the_process_started_is_no_key(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PACKAGE", tmp_path)
    monkeypatch.setattr(cache, "_source", cache._source.__wrapped__)
    (tmp_path / "module.py").write_text("x = 1")
    Entry("kind").write()
    assert Entry("kind").read() is None
    os.utime(tmp_path / "module.py", (0, 0))
    Entry("kind").write()
    assert Entry("kind").read() == b""


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + bytes([x[-1] ^ 1])])
def test_a_damaged_program_is_traced_and_stored_again(folder, damage):
    traces = []

    def doubled():
        def lower():
            traces.append(None)
            return jax.jit(lambda x: 2 * x).lower(np.float32(0))

        return Kept(("settings",)).program("double", lower)()(np.float32(3))

    assert (doubled(), doubled(), len(traces)) == (6, 6, 1)
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert (doubled(), doubled(), len(traces)) == (6, 6, 2)


def test_programs_that_differ_only_in_the_argument_that_they_read_are_kept_apart():
    for index in (0, 1):
        lowered = jax.jit(lambda *pair, index=index: -pair[index]).lower(np.int32(0), np.int32(0))
        negate = Kept((index,)).program("negate", lambda lowered=lowered: lowered)()
        assert negate(np.int32(1), np.int32(2)) == -1 - index


def test_a_cache_that_cannot_be_written_keeps_nothing(folder):
    folder.parent.write_text("a file in the folder's place")
    assert [Kept(()).value("number", lambda x=x: x) for x in (1, 2)] == [1, 2]


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRIES", 2), ("MAX_BYTES", 25)])
def test_the_files_that_were_used_longest_ago_are_deleted(folder, monkeypatch, limit, value):
    folder.mkdir(parents=True)
    for name, times in {"new": (30, 30), "old": (20, 20), "oldest but read": (40, 10)}.items():
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, times)
    monkeypatch.setattr(cache, limit, value)
    assert {path.name for path in cache.folder("start").iterdir()} == {"new", "oldest but read"}
