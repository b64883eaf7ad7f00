"""Rerunning, extending, changing and branching a run."""

import json
import shutil
import threading

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppo_jax as pj
from ppo_jax import train
from tests.training import fake, small
from tests.training.features import trained_twice
from tests.training.small import BATCH


def test_a_run_stopped_twice_and_moved_ends_as_an_unbroken_one(run, unbroken, capsys):
    free = {"checkpoint": {"every_steps": BATCH, "keep_last": 3}, "kernels": small.record(run)["kernels"]}
    assert small.train(run, free, stop_at_step=17 * BATCH - 5).step == 17 * BATCH
    assert small.train(run).status == "finished"
    small.assert_same(run, unbroken)
    small.assert_tidy(run)
    assert [restart["step"] for restart in small.record(run)["restarts"]] == [13 * BATCH, 17 * BATCH]
    assert "from step 3,328" in capsys.readouterr().out


def test_rows_after_the_restored_checkpoint_are_dropped_everywhere(fake_run, fake_unbroken):
    shutil.rmtree(fake_run / "checkpoints" / str(13 * BATCH))
    with (fake_run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 3584, "episode_ret')
    fake.train(fake_run)
    small.assert_same(fake_run, fake_unbroken)
    events = EventAccumulator(str(fake_run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss/value_loss")] == [BATCH * i for i in range(1, 25)]


def test_evaluating_and_saving_leave_training_as_it_is(tmp_path, unbroken):
    small.train(tmp_path, {"eval": {"enabled": False}, "checkpoint": {"every_steps": None}})
    np.testing.assert_equal(small.state(tmp_path), small.state(unbroken))


def test_the_last_checkpoints_and_the_best_are_kept(unbroken):
    best = max(
        small.rows(unbroken, "eval.jsonl"), key=lambda row: (row.get("confirmed_score", 0), row["step"])
    )
    assert {best["step"], 24 * BATCH} <= set(small.steps(unbroken))
    assert len(small.steps(unbroken)) <= 3
    assert pj.load_policy(unbroken / "exports/agent/best.onnx").step == best["step"]
    assert pj.load_policy(unbroken / "exports/agent/latest.onnx").step == 24 * BATCH
    small.assert_tidy(unbroken)


def test_a_finished_run_says_so(unbroken, tmp_path, capsys):
    run = shutil.copytree(unbroken, tmp_path / "run")
    assert train.main(["--run-dir", str(run)]) == 0
    assert "already finished" in capsys.readouterr().out
    small.assert_same(run, unbroken)


def test_other_settings_are_named_and_refused_until_they_are_allowed(run):
    before, other = small.contents(run), {"seed": 3, "ppo": {"gamma": 0.9}}
    with pytest.raises(pj.UsageError, match=r"(?s)seed: 0 -> 3.*ppo.gamma: 0.99 -> 0.9.*--allow-changes"):
        small.train(run, other)
    with pytest.raises(pj.UsageError, match=r"does not fit.*dense_0.*another --run-dir"):
        small.train(run, {"network": {"hidden": [9]}}, allow_changes=True)
    with pytest.raises(pj.UsageError, match=r"ppo.stagger shapes.*Leave it out"):
        small.train(run, {"ppo": {"stagger": False}}, allow_changes=True)
    assert small.contents(run) == before
    small.train(run, other, allow_changes=True)
    assert {"step": 13 * BATCH, "key": "ppo.gamma", "old": 0.99, "new": 0.9} in small.record(run)["changes"]


def test_an_extension_names_the_default_schedule_and_no_replaced_size(run, capsys):
    ppo = {"learning_rate_schedule": "adaptive_linear", "minibatch_size": BATCH // 2}
    config = pj.Config(total_steps=52 * BATCH, ppo=ppo)
    pj.Trainer(None, config, run, allow_changes=True, stop_at_step=1).run()
    said = capsys.readouterr().out
    assert "The schedule of the learning rate stretches" in said
    assert "Keeping the run's own" in said and "ppo.minibatches=" not in said


def test_a_higher_total_extends_the_run_and_stretches_the_schedule(run, capsys):
    assert small.train(run, {"total_steps": 52 * BATCH}).step == 52 * BATCH
    assert "from 54% done to 25%" in capsys.readouterr().out
    assert small.rows(run)[13]["learning_rate"] == pytest.approx(0.01 * 0.75)


def test_resume_from_continues_an_older_checkpoint_in_a_new_directory(halfway, unbroken, tmp_path):
    before = small.contents(halfway)
    small.train(tmp_path, resume_from=halfway / "checkpoints" / str(12 * BATCH))
    small.assert_same(tmp_path, unbroken)
    assert small.contents(halfway) == before


def test_init_from_takes_the_weights_and_starts_at_step_0(unbroken, tmp_path):
    with pytest.raises(pj.UsageError, match=r"network.hidden is \[8\] in the checkpoint, and \[7\]"):
        small.train(tmp_path, {"network": {"hidden": [7]}}, init_from=unbroken)
    with pytest.raises(pj.UsageError, match='activation is "tanh" in the checkpoint, and "relu"'):
        small.train(tmp_path, {"network": {"activation": "relu"}}, init_from=unbroken)
    frozen = {"total_steps": BATCH, "ppo": {"learning_rate": 0}}
    assert small.train(tmp_path, frozen, init_from=unbroken).step == BATCH
    ours, theirs = small.state(tmp_path), small.state(unbroken)
    params = [name for name in ours if ".weights.params." in name]
    assert params and all((ours[name] == theirs[name]).all() for name in params)
    count = next(name for name in ours if "obs_moments" in name and name.endswith("count"))
    assert ours[count] == pytest.approx(theirs[count] + BATCH)


def test_init_from_takes_the_layers_that_the_config_leaves_out(unbroken, tmp_path):
    settings = {key: x for key, x in small.SETTINGS.items() if key != "network"} | {"total_steps": BATCH}
    pj.Trainer(None, pj.Config(**settings), tmp_path, init_from=unbroken).run()
    assert small.record(tmp_path)["settings"]["network"]["hidden"] == [8]


def test_a_run_with_muon_and_a_rate_that_the_kl_lowers_continues_exactly(tmp_path):
    ppo = {"optimizer": "muon", "learning_rate_schedule": "adaptive_linear", "target_kl": 1e-5}
    run = trained_twice(
        tmp_path, {"ppo": ppo, "total_steps": 8 * BATCH, "eval": {"every_steps": None}}, stop=3
    )
    assert small.rows(run)[3]["learning_rate"] < 0.01 * (1 - 3 / 8) * 0.9


def test_another_version_warns_and_a_newer_format_is_refused_untouched(fake_run, capsys):
    record = small.record(fake_run)
    (fake_run / "run.json").write_text(json.dumps(record | {"format": 3}))
    before = small.contents(fake_run)
    with pytest.raises(pj.UsageError, match="has format 3"):
        fake.train(fake_run)
    assert small.contents(fake_run) == before
    record["versions"]["jax"] = "0.1.0"
    (fake_run / "run.json").write_text(json.dumps(record))
    fake.train(fake_run)
    assert "jax 0.1.0" in capsys.readouterr().err


def test_the_default_directory_follows_what_is_learned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def place(*overrides):
        return pj.Trainer(None, pj.load_config("cartpole", overrides)).run_dir

    assert place().parent.name == "runs" and place().name.startswith("cartpole-")
    assert place() == place("checkpoint.keep_last=9", "logging.tensorboard=false", "kernels=xla")
    assert len({place(), place("seed=1"), place("ppo.gamma=0.9")}) == 3


@pytest.mark.parametrize("rule", [{"stop_at_return": 5}, {"patience": 4, "min_delta": 1000}])
def test_a_stopping_rule_finishes_the_run(tmp_path, rule):
    last = 4 * BATCH if "stop_at_return" in rule else 20 * BATCH
    fake.train(tmp_path, {"eval": rule}, stop_at_step=9 * BATCH)
    result = fake.train(tmp_path, {"eval": rule})
    assert (result.status, result.step, small.rows(tmp_path)[-1]["step"]) == ("finished", last, last)


def test_callbacks_hear_each_event_off_the_main_thread_and_may_stop_the_run(tmp_path):
    heard = {}

    def hook(event):
        def on_event(self, first, *rest):
            assert threading.current_thread() is thread
            heard.setdefault(event, []).append(first)
            return pj.STOP if event == "export" else None

        return on_event

    events = ["start", "metrics", "evaluation", "checkpoint", "export", "end"]
    listener = type("Listener", (pj.Callback,), {f"on_{event}": hook(event) for event in events})()
    thread = threading.Thread(
        target=lambda: fake.train(tmp_path, {"total_steps": 10**9}, callbacks=[listener])
    )
    thread.start()
    thread.join()
    assert heard["end"][0].status == "stopped"
    assert heard["checkpoint"][-1] == heard["export"][-1] == heard["metrics"][-1]["step"]
    assert len(heard["metrics"]) == len(small.rows(tmp_path))
    assert len(heard["evaluation"]) == len(small.rows(tmp_path, "eval.jsonl"))
