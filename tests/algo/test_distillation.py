"""A student learns to act as its teacher does, and its run needs nothing more of the teacher's."""

import shutil
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose

import ppo_jax as pj
from ppo_jax.algo.distillation import DistillLoss, DistillSchedule
from ppo_jax.algo.minibatches import TrainBatch
from ppo_jax.export.interface import model_outputs
from ppo_jax.policy.distributions import Distribution
from ppo_jax.training import teachers
from tests.policy.cases import quickly, random_obs, random_weights
from tests.training import small
from tests.training.test_transfer import OBS, TORQUE, WIDER, box, policy


def test_the_divergence_is_torchs():
    rng, mask = np.random.default_rng(0), np.array([[1, 0, 1, 1, 1]] * 4, bool)
    heads, log_stds = rng.standard_normal((2, 4, 7), np.float32), rng.standard_normal((2, 4, 2), np.float32)
    ours = quickly(
        lambda: Distribution.kl_divergence(
            *(Distribution((3, 2), *x, mask) for x in zip(heads, log_stds, strict=True))
        )
    )()

    def parts(head, log_std):
        head, kinds = torch.tensor(head), torch.distributions
        gaussian = kinds.Independent(kinds.Normal(head[:, 5:], torch.tensor(log_std).exp()), 1)
        return kinds.Categorical(logits=head[:, [0, 2]]), kinds.Categorical(logits=head[:, 3:5]), gaussian

    theirs = sum(map(torch.distributions.kl_divergence, *map(parts, heads, log_stds)))
    assert_allclose(ours, theirs, rtol=1e-5)


def fitted(teacher, student, monkeypatch, is_lockstep=True, **settings):
    weights = random_weights(teacher, np.random.default_rng(0))
    monkeypatch.setattr(teachers.directory, "find_checkpoint", lambda _: None)
    monkeypatch.setattr(teachers, "_read", lambda *_: (teacher, weights))
    config = pj.Config(distill={"teacher": "runs/teacher", **settings})
    return teachers.open_teacher(config, "agent", student, is_lockstep, None)


def test_a_teacher_remembers_across_rollouts_and_advises_in_the_students_units(monkeypatch):
    old = policy(box(2), TORQUE, frames=2, memory={"size": 3})
    teacher = fitted(
        old, policy(Dict(a=box(2), b=box(3)), Box(0, 8, (1,))), monkeypatch, obs={"obs": "obs.b[2,0]"}
    )
    obs = random_obs(Dict(a=box(2), b=box(3)), np.random.default_rng(0), 6, 1)
    ended, active = np.arange(6)[:, None] == 3, np.arange(6)[:, None] != 1

    def annotate(state, rows):
        batch = TrainBatch(*[None] * 8, active[rows], {name: x[rows] for name, x in obs.items()})
        return teacher(
            state, batch, None, SimpleNamespace(trajectory=SimpleNamespace(ended=ended[rows])), None, None
        )

    def in_two_rollouts():
        state, early = annotate(teacher.init(1), np.s_[:3])
        return jax.tree.map(lambda *x: jnp.concatenate(x), early.extras, annotate(state, np.s_[3:])[1].extras)

    advice, step = quickly(in_two_rollouts)(), quickly(lambda x: model_outputs(old, teacher.weights, x))
    for episode in ([0, 2, 3], [4, 5]):
        memory = np.zeros((1, old.memory_size), np.float32)
        for t in episode:
            outputs = step({"obs": obs["obs.b"][t][:, [2, 0]], "memory": memory})
            memory = outputs["next_memory"]
            assert_allclose(4 + 4 * advice["teacher_head"][t], outputs["action_mean"], atol=1e-5)
            assert_allclose(4 * np.exp(advice["teacher_log_std"][t]), outputs["action_std"], rtol=1e-5)


@pytest.mark.parametrize(
    ("teacher", "student", "message"),
    [
        ({}, {"obs": Dict(a=OBS, b=OBS)}, r"distill.obs.obs=obs.a"),
        ({"obs": Dict(a=OBS, b=box(3))}, {"obs": Dict(a=OBS)}, "The env has no obs.b"),
        ({"obs": Discrete(2)}, {"obs": Discrete(3)}, "other choices"),
        ({"obs": Box(0, 255, (2,), np.uint8)}, {}, "another dtype"),
        ({"action": Discrete(2)}, {"action": Discrete(3)}, "Its actions are Discrete.*--stop-at-step 0"),
        ({"squash": True}, {}, "Set network.squash=true"),
        ({"squash": True}, {"squash": True, "action": WIDER}, "Its actions are"),
        ({"frames": 2}, {}, "pieces of episodes"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(teacher, student, message, monkeypatch):
    with pytest.raises(pj.UsageError, match=f"runs/teacher cannot teach in this env.*{message}"):
        fitted(policy(**teacher), policy(**student), monkeypatch, is_lockstep=False)


@pytest.mark.parametrize(
    ("schedule", "weights"), [("linear", [2, 1.5, 0]), ("cosine", [2, 1.7071, 0]), ("constant", [2] * 3)]
)
def test_the_weight_follows_its_schedule(schedule, weights):
    loss, settings = DistillLoss(None, schedule, only=False), DistillSchedule(2, 8)
    assert_allclose(
        quickly(lambda: loss.schedule(settings, jnp.array([0, 2, 9])).weight)(), weights, atol=1e-4
    )


def test_a_student_copies_its_teacher_whatever_the_reward_and_continues_without_it(
    unbroken, tmp_path, quick_checkpoints
):
    teacher, run, whole = (
        shutil.copytree(unbroken, tmp_path / "teacher"),
        tmp_path / "run",
        tmp_path / "whole",
    )
    settings = {"distill": {"teacher": str(teacher), "only": True}, "eval": {"enabled": False}}
    settings |= {"rewards": {"extrinsic": {"strength": -1}}, "checkpoint": {"every_steps": None}}
    settings["total_steps"] = 100 * small.BATCH
    small.train(whole, settings)
    small.train(run, settings, stop_at_step=3 * small.BATCH)
    shutil.rmtree(teacher)
    with pytest.raises(pj.UsageError, match=r"cannot change distill.teacher"):
        small.train(run, settings | {"distill": {"teacher": str(whole), "only": True}}, allow_changes=True)
    small.train(run, settings)
    np.testing.assert_equal(small.state(run), small.state(whole))
    assert small.rows(run) == small.rows(whole)

    obs = small.state(run)["witnesses.agent.seen.obs.obs"].reshape(-1, 4)
    theirs, ours = (pj.load_policy(x).outputs(obs)["action_probs"] for x in (unbroken, run))
    assert np.abs(ours - theirs).mean() < 0.25 * np.abs(0.5 - theirs).mean()
    assert small.rows(run)[-1]["distill_loss"] < 0.1 * small.rows(run)[0]["distill_loss"]
