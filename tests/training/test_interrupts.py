"""A stop cuts short whatever is under way, and a rerun makes it up."""

import errno
import os
import signal
import time

import pytest

import ppo_jax as pj
from ppo_jax.run import directory, index
from ppo_jax.run.directory import RunDirectory
from ppo_jax.training import signals
from ppo_jax.training.programs.jax_env import JaxEnvProgram
from ppo_jax.utils import files, interrupts
from tests import gymnasium_envs
from tests.envs import opening
from tests.training import fake, small
from tests.training.small import BATCH

HOST = {
    "total_steps": 4 * BATCH,
    "env": {"id": None, "max_episode_steps": None, "max_fault_rate": 0},
    "eval": {"every_steps": 2 * BATCH, "seed": 777, "episodes": 1},
    "checkpoint": {"keep_last": 1},
}


class Hooked(gymnasium_envs.Chain):
    """It calls `hooks["training"]` or `hooks["evaluation"]` at each step."""

    def reset(self, *, seed=None, options=None):
        self.purpose = "evaluation" if seed == 777 else "training"
        return super().reset(seed=seed)

    def step(self, action):
        getattr(os, "test_hooks", {}).get(self.purpose, list)()
        obs, _, *rest = super().step(action)
        return obs, float(action), *rest


def test_a_hanging_or_failing_host_env_loses_no_evaluation(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "test_hooks", hooks := {}, raising=False)

    def train(run, step=None, purpose=None, action=None):
        class Arm(pj.Callback):
            def on_metrics(self, row):
                if row["step"] == step:
                    hooks[purpose] = action or (lambda: (trainer.stop(), time.sleep(600)))

        trainer = pj.Trainer(lambda: Hooked(), small.config(**HOST), tmp_path / run, callbacks=[Arm()])
        try:
            return trainer.run()
        finally:
            hooks.clear()

    train("whole")
    assert train("parts", BATCH, "training").step == BATCH
    with pytest.raises(pj.TrainingError, match="ZeroDivisionError"):
        train("parts", 3 * BATCH, "evaluation", lambda: 1 / 0)
    assert (
        small.steps(tmp_path / "parts")[-1] == 4 * BATCH
        and len(small.rows(tmp_path / "parts", "eval.jsonl")) == 1
    )
    assert train("parts").status == "finished"
    small.assert_same(tmp_path / "parts", tmp_path / "whole")


def test_a_compiled_evaluation_is_cut_short_and_made_up_once(run, unbroken, monkeypatch, capsys):
    trainer, real = pj.Trainer(None, small.config(), run), JaxEnvProgram.evaluate
    with monkeypatch.context() as patch:
        patch.setattr(JaxEnvProgram, "evaluate", lambda *args: (trainer.stop(), real(*args))[1])
        assert trainer.run().step == 16 * BATCH
    assert small.rows(run, "eval.jsonl")[-1]["step"] == 12 * BATCH
    # As if a kill came between the row and the checkpoint's score.
    with (run / "eval.jsonl").open("a") as log:
        log.write(f'{{"step": {16 * BATCH}}}\n')
    small.train(run)
    assert "Making up the evaluation of step 4,096" in capsys.readouterr().out
    small.assert_same(run, unbroken)


@pytest.mark.parametrize("writes", [1, 2, 3])
def test_a_checkpoint_is_intact_at_every_moment_of_getting_its_score(fake_run, monkeypatch, writes):
    checkpoint, real, left = RunDirectory.open(fake_run).checkpoint(), files.write_text, iter(range(writes))
    monkeypatch.setattr(files, "write_text", lambda *args: next(left, None) is None or real(*args))
    checkpoint.with_record(checkpoint.record.model_copy(update={"score": 7.0}))
    assert index.Checkpoint.open(checkpoint.path).score == (7.0 if writes > 1 else None)


def test_a_replay_is_cut_short():
    with opening.for_training(id="gymnasium:CartPole-v1", workers=0) as env:
        env.reset(0)
        env.step()
        with pytest.raises(interrupts.Interrupted), interrupts.interruptible(lambda: True):
            env.load_state_dict(env.state_dict(), 0)


def test_hangup_stops_training_unless_it_is_ignored_and_a_second_one_is_no_reason_for_haste():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with signals.Signals(print) as context:
            signal.raise_signal(signal.SIGHUP)
        assert context.received is None
        signal.signal(signal.SIGHUP, lambda *_: pytest.fail("it was passed on"))
        with signals.Signals(print) as context:
            signal.raise_signal(signal.SIGHUP)
            time.sleep(0.1)
            signal.raise_signal(signal.SIGHUP)
        assert context.received == signal.SIGHUP
    finally:
        signal.signal(signal.SIGHUP, before)


def test_an_env_that_hangs_in_a_sweep_times_out(tmp_path):
    env = {
        "id": "tests/gymnasium_envs.py:Faulty",
        "kwargs": {"fault": "hangs"},
        "workers": 0,
        "timeout_seconds": 0.5,
        "max_fault_rate": 0,
    }
    with pytest.raises(pj.TrainingError, match="did not answer"):
        pj.train_together({tmp_path: small.config(env=env, eval={"enabled": False})})


def at_iteration(iteration, action):
    class At(pj.Callback):
        def on_metrics(self, row):
            if row["iteration"] == iteration:
                action()

    return [At()]


def test_a_run_that_is_moved_stops_and_stays_one_run(fake_run, fake_unbroken, tmp_path):
    with pytest.raises(pj.TrainingError, match="was moved or deleted"):
        fake.train(fake_run, callbacks=at_iteration(14, lambda: fake_run.rename(tmp_path / "there")))
    assert [path.name for path in tmp_path.iterdir()] == ["there"]
    fake.train(tmp_path / "there")
    small.assert_same(tmp_path / "there", fake_unbroken)


def test_a_deleted_log_is_put_back(fake_run, fake_unbroken, capsys):
    fake.train(fake_run, callbacks=at_iteration(15, (fake_run / "metrics.jsonl").unlink))
    assert "has been restored" in capsys.readouterr().err
    small.assert_same(fake_run, fake_unbroken)


def test_without_locks_a_dead_trainer_blocks_nothing_and_a_live_one_notices_the_next(
    fake_run, monkeypatch, capsys
):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", no_flock)
    first = RunDirectory.open(fake_run)
    with directory.locked(fake_run):
        first.check_owner()
        assert fake.train(fake_run, stop_at_step=1).status == "stopped"
    assert "has no locks" in capsys.readouterr().err
    with pytest.raises(pj.TrainingError, match="Another trainer"):
        first.check_owner()
