"""A score counts only in the task in which it was earned."""

import json
import shutil

import pytest

import ppo_jax as pj
from ppo_jax import status
from ppo_jax.run import index
from ppo_jax.run.directory import RunDirectory
from tests.training import fake, small
from tests.training.small import BATCH

# The fake program scores 100 at iteration 16, and 1 less for each iteration away from that.
OTHER_TASK = {"env": {"params": {"force": 1.0}}}
LONGER = {"total_steps": 36 * BATCH}


@pytest.fixture
def finished(fake_unbroken, tmp_path):
    return shutil.copytree(fake_unbroken, tmp_path / "run")


def best_model(run):
    return pj.load_policy(run / "exports/agent/best.onnx").step // BATCH


def as_of_the_release(run, **env):
    """Takes from a run's records what 0.1.0 did not write."""
    for path in [run / "run.json", *run.glob(f"checkpoints/*/{index.RECORD}")]:
        record = json.loads(path.read_text())
        del record["task_id"]
        record["versions"]["ppo_jax"] = "0.1.0"
        path.write_text(json.dumps(record | {"env": record["env"] | env}))
        if path.name == index.RECORD:
            (path.parent / index.CHECKSUMS).unlink()
            index.write_checksums(path.parent)


def test_the_best_of_an_earlier_task_is_neither_kept_nor_marked(finished, capsys):
    fake.train(finished, OTHER_TASK | LONGER, allow_changes=True)
    assert "best      88 " in capsys.readouterr().out
    assert best_model(finished) == 28 and small.steps(finished) == [28 * BATCH, 30 * BATCH, 36 * BATCH]
    status.main([str(finished), "--json"])
    marked = [x for x in json.loads(capsys.readouterr().out)["checkpoints"] if "best" in x["marks"]]
    assert [(x["step"], x["score"]) for x in marked] == [(28 * BATCH, 88)]


@pytest.mark.parametrize("stop", [24, 25])
def test_it_is_gone_before_the_new_task_has_a_checkpoint(finished, stop):
    fake.train(finished, OTHER_TASK | LONGER, allow_changes=True, stop_at_step=stop * BATCH)
    shutil.rmtree(finished / "checkpoints" / str(25 * BATCH), ignore_errors=True)  # as after a kill
    assert not (finished / "exports/agent/best.onnx").exists()
    with pytest.raises(pj.UsageError, match="has a score yet"):
        RunDirectory.open(finished).checkpoint("best")
    fake.train(finished, OTHER_TASK | LONGER)
    assert best_model(finished) == 28


@pytest.mark.parametrize(
    ("change", "best"),
    [
        ({"eval": {"params": {"force": 1.0}}}, 28),
        ({"rewards": {"extrinsic": {"strength": 2}}}, 28),
        ({"ppo": {"learning_rate": 0.5}, "env": {"timeout_seconds": 5}}, 16),
    ],
    ids=["evaluation", "reward", "only how it learns"],
)
def test_which_settings_are_the_task(finished, change, best):
    fake.train(finished, change | {"total_steps": 28 * BATCH}, allow_changes=True)
    assert best_model(finished) == best


def test_a_branch_into_another_task_takes_no_best_along(fake_unbroken, tmp_path):
    fake.train(tmp_path, OTHER_TASK | LONGER, resume_from=fake_unbroken, allow_changes=True)
    assert best_model(tmp_path) == 28


def test_a_return_that_was_reached_in_an_earlier_task_stops_nothing(tmp_path):
    rule = {"eval": {"stop_at_return": 100}}
    assert fake.train(tmp_path, rule).step == 16 * BATCH
    assert fake.train(tmp_path, rule | OTHER_TASK, allow_changes=True).step == 24 * BATCH


def test_a_run_without_steps_left_is_not_the_result_of_another_task(finished):
    before = small.contents(finished)
    with pytest.raises(pj.UsageError, match=r"would not train in the changed task.*total_steps"):
        fake.train(finished, OTHER_TASK, allow_changes=True)
    assert small.contents(finished) == before


@pytest.mark.parametrize(("env", "best"), [({"env_batched": True}, 28), ({}, 16)], ids=["vector", "single"])
def test_a_best_that_the_release_chose_unfairly_is_replaced_once_training_goes_on(finished, env, best):
    as_of_the_release(finished, **env)
    fake.train(finished)
    assert best_model(finished) == 16
    for stop in (29 * BATCH, None):
        fake.train(finished, LONGER, stop_at_step=stop)
        assert best_model(finished) == best


def test_a_change_of_task_that_the_release_stored_counts_too(finished):
    fake.train(finished, {"checkpoint": {"keep_last": 9}} | OTHER_TASK | LONGER, allow_changes=True)
    assert 16 * BATCH in small.steps(finished)
    as_of_the_release(finished)
    assert RunDirectory.open(finished).checkpoint("best").step == 28 * BATCH
