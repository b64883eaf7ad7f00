"""When the loop saves and stops, by a clock that the test sets."""

import signal

import pytest

import ppo_jax as pj
from ppo_jax import train
from ppo_jax.__main__ import main
from ppo_jax.cli.training import exit_status
from ppo_jax.run import checkpoints, history
from ppo_jax.training.programs.base import BehaviorAppeared
from tests.training import fake, small
from tests.training.small import BATCH


class Events(pj.Callback):
    def __init__(self):
        self.starts, self.checkpoints, self.ends = [], [], []

    def on_start(self, run_dir, config, step):
        self.starts.append(step)

    def on_checkpoint(self, step, path):
        self.checkpoints.append(step)

    def on_end(self, result):
        self.ends.append(result.status)


def raise_once(monkeypatch, error, iteration):
    """Makes the dispatch after `iteration` raise."""
    advance, errors = fake.Program.advance, [error]

    def raising(program, iterations):
        if errors and program.iteration == iteration:
            raise errors.pop()
        return advance(program, iterations)

    monkeypatch.setattr(fake.Program, "advance", raising)


def test_a_time_limit_is_used_and_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(fake.Program, "iteration_seconds", 60.0)
    result = fake.train(tmp_path, small.ENDLESS, time_limit="1h")
    assert result.status == "time_limit" and 55 <= result.step // BATCH < 60
    assert small.steps(tmp_path) == [small.rows(tmp_path)[-1]["step"]]
    small.assert_tidy(tmp_path)


def test_an_evaluation_that_does_not_fit_in_the_time_limit_is_left_for_a_rerun(
    fake_run, fake_unbroken, monkeypatch, capsys
):
    monkeypatch.setattr(fake.Program, "evaluation_seconds", 100.0)
    first, second = (fake.train(fake_run, time_limit=90) for _ in range(2))
    assert {(result.status, result.step) for result in (first, second)} == {("time_limit", 16 * BATCH)}
    assert exit_status([first]) == exit_status([first, second]) == 75
    with pytest.raises(pj.TrainingError, match="before anything new could be saved"):
        exit_status([second])
    assert capsys.readouterr().err.count("An evaluation does not fit in the time limit") == 1
    fake.train(fake_run)
    small.assert_same(fake_run, fake_unbroken)


def test_a_time_limit_shorter_than_the_start_does_not_ask_for_a_requeue(tmp_path, capsys):
    assert train.main(small.command(tmp_path / "run", "--time-limit", "1s")[3:]) == 1
    assert "Give a longer --time-limit" in capsys.readouterr().err


def test_checkpoints_follow_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(fake.Program, "iteration_seconds", 10.0)
    settings = {"checkpoint": {"every_steps": None, "every_seconds": 100}, "eval": {"enabled": False}}
    fake.train(tmp_path, settings, callbacks=[events := Events()])
    assert events.checkpoints == [10 * BATCH, 20 * BATCH, 24 * BATCH]
    assert small.record(tmp_path)["last_start"]["train_seconds"] == 240


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
def test_each_stopping_signal_saves_and_exports(tmp_path, number, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under `nohup` it is ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))

    class Send(pj.Callback):
        def on_metrics(self, row):
            if row["iteration"] == 3:
                signal.raise_signal(number)

    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit) as ended:
        fake.train(tmp_path, small.ENDLESS, callbacks=[Send()])
    assert number == signal.SIGINT or ended.value.code == 128 + number
    assert small.steps(tmp_path) == [small.rows(tmp_path)[-1]["step"]]
    assert (tmp_path / "policy.onnx").exists() and small.record(tmp_path)["status"] == "interrupted"


def test_a_callback_that_raises_loses_no_row_and_no_state(fake_run, fake_unbroken):
    class Raises(pj.Callback):
        def on_metrics(self, row):
            assert row["iteration"] != 15, "mine"

    with pytest.raises(AssertionError, match="mine") as raised:
        fake.train(fake_run, callbacks=[Raises(), events := Events()])
    assert small.steps(fake_run)[-1] == small.rows(fake_run)[-1]["step"] == 18 * BATCH  # which was queued
    assert "step 4,608 is intact" in raised.value.__notes__[0] and events.ends == ["failed"]
    fake.train(fake_run)
    small.assert_same(fake_run, fake_unbroken)


def test_a_writer_that_fails_after_the_env_has_is_heard_of_too(fake_run, monkeypatch, capsys):
    raise_once(monkeypatch, pj.TrainingError("The env broke"), 14)
    monkeypatch.setattr(checkpoints, "write", lambda *_: 1 / 0)
    with pytest.raises(pj.TrainingError, match=r"The env broke.*step 3,328 is intact"):
        fake.train(fake_run)
    assert capsys.readouterr().err.count("The checkpoint writer failed: ZeroDivisionError") == 1
    assert small.record(fake_run)["error"] == "The env broke"


def test_a_new_behavior_gets_a_new_program_and_callbacks_see_one_run(
    fake_run, fake_unbroken, tmp_path, monkeypatch, capsys
):
    raise_once(monkeypatch, BehaviorAppeared("The behavior late has appeared"), 14)
    mirror = {"checkpoint": {"mirror": str(tmp_path / "mirror")}}
    fake.train(fake_run, mirror, callbacks=[events := Events()])
    assert (events.starts, events.checkpoints[0], events.ends) == ([13 * BATCH], 14 * BATCH, ["finished"])
    said = capsys.readouterr()
    assert "late has appeared, so training is compiled again" in said.out and not said.err
    small.assert_same(fake_run, fake_unbroken)
    assert pj.load_policy(tmp_path / "mirror").step == 24 * BATCH


def test_a_failure_to_build_the_new_program_still_ends_the_run_properly(fake_run, monkeypatch):
    raise_once(monkeypatch, BehaviorAppeared("The behavior late has appeared"), 14)
    build = fake.Builder.build
    monkeypatch.setattr(
        fake.Builder, "build", lambda x, plan: 1 / (plan.start.step == 13 * BATCH) and build(x, plan)
    )
    with pytest.raises(ZeroDivisionError):
        fake.train(fake_run)
    assert small.record(fake_run)["status"] == "failed"
    assert pj.load_policy(fake_run / "policy.onnx").step == 14 * BATCH


def shifts(worker, boss):
    env = {"id": "tests/known_envs.py:Shifts"}
    return {"env": env, "behaviors": {"worker": worker, "boss": boss}, "export": {"history": 2}}


@pytest.mark.parametrize(
    ("worker", "last"),
    [({"total_steps": 10 * BATCH - 5}, 10), ({"frozen": True}, 7), ({}, 24), ({"total_steps": 10**6}, 24)],
)
def test_a_run_is_finished_when_no_behavior_has_budget_left(tmp_path, worker, last, capsys):
    settings, step = shifts(worker, {"total_steps": 7 * BATCH}), last * BATCH
    result = fake.train(tmp_path, settings)
    assert (result.status, result.step, small.record(tmp_path)["status"]) == ("finished", step, "finished")
    assert small.rows(tmp_path)[-1]["step"] == small.rows(tmp_path, "eval.jsonl")[-1]["step"] == step
    assert max(history.models_in(tmp_path / "exports/boss/history")) == step
    reason = "it has reached total_steps" if last == 24 else "every behavior that learns has spent its budget"
    said = capsys.readouterr().out
    assert f"Finished at step {step:,}: {reason}" in said and "(100%)" in said
    assert fake.train(tmp_path, settings).step == step
    assert f"already finished, at step {step:,}: {reason}" in capsys.readouterr().out
    assert main(["status", str(tmp_path)]) == 0
    said = capsys.readouterr().out
    assert "(100%)" in said and f"train no further, since {reason}" in said


def test_a_higher_budget_of_a_behavior_trains_on(tmp_path):
    fake.train(tmp_path, shifts({"frozen": True}, {"total_steps": 2 * BATCH}))
    longer = shifts({"frozen": True}, {"total_steps": 5 * BATCH})
    assert fake.train(tmp_path, longer, allow_changes=True).step == 5 * BATCH
