"""How `bench.defaults` keeps the results of different candidates apart."""

import pytest

from bench.defaults import __main__ as suite
from ppo_jax import UsageError


def test_a_name_is_taken_only_once_it_has_results(tmp_path, monkeypatch):
    def run(*words):
        monkeypatch.setattr("sys.argv", ["defaults", "Catch", *words])
        return suite.main()

    def train(folder, *_):
        (folder / "Catch.100.json").write_text('{"task": "Catch", "seed": 100, "score": 1, "seconds": 2}')

    monkeypatch.setattr(suite, "FOLDER", tmp_path)
    monkeypatch.setattr(suite.report, "chart", lambda *_: None)
    monkeypatch.setattr(suite, "_train", lambda *_: None)
    with pytest.raises(UsageError, match=r"Did you mean ppo\.epochs"):
        run("ppo.epoch=2")
    with pytest.raises(SystemExit):  # since nothing was trained
        run("ppo.epochs=3")
    monkeypatch.setattr(suite, "_train", train)
    assert run("ppo.epochs=2") == run("ppo.epochs=2") == 0
    with pytest.raises(UsageError, match=r"has results of ppo\.epochs=2"):
        run()
