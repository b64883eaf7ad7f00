"""A config names an optimizer, losses and rewards, or holds them as objects."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium.spaces import Box
from numpy.testing import assert_allclose

import ppo_jax as pj
from ppo_jax.algo.epochs import ADAM
from ppo_jax.algo.minibatches import TrainBatch
from ppo_jax.config.load import dump_config
from ppo_jax.config.schema import NetworkConfig
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.policy import Policy
from ppo_jax.run import changes
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.training.extensions import optimizers
from ppo_jax.training.extensions.losses import custom_losses
from tests.training import small

POLICY = Policy(BehaviorSpec(Box(-9, 9, (3,)), Box(-2, 2, (1,))), NetworkConfig(hidden=[]), False)


def arguments(**ppo):
    return optimizers.learner_arguments(pj.Config(ppo=ppo).ppo, POLICY)


def first_update(params, gradient, **ppo):
    optimizer = arguments(**ppo)["optimizer"]
    return jax.jit(lambda: optimizer.update(gradient, optimizer.init(params), params)[0])()


def test_adamw_decays_matrices_alone():
    params = {"dense": {"kernel": jnp.full((1, 2), 3.0), "bias": jnp.full(2, 3.0)}}
    update = first_update(params, params, optimizer="adamw", optimizer_kwargs={"weight_decay": 0.1})["dense"]
    assert_allclose([update["kernel"][0], update["bias"]], [[-1.3, -1.3], [-1, -1]], rtol=1e-4)


def test_muon_evens_out_a_hidden_matrix_and_leaves_the_heads_to_adam():
    gradient = {name: {"kernel": jnp.diag(jnp.array([10.0, 1, 3, 5]))} for name in ("actor", "actor_head")}
    update = first_update(gradient, gradient, optimizer="muon")
    assert_allclose(
        np.diag(update["actor"]["kernel"]), -0.2 * 4**0.5, rtol=0.35
    )  # as Newton-Schulz leaves it
    assert_allclose(update["actor_head"]["kernel"], -np.eye(4), atol=1e-4)


def test_multisteps_accumulates_the_gradient():
    def accumulate(learning_rate):
        return optax.MultiSteps(optax.sgd(learning_rate), 2)

    for given in (accumulate, accumulate(1.0)):
        optimizer = arguments(optimizer=given)["optimizer"]
        step = jax.jit(optimizer.update)
        first, state = step(jnp.float32(1), optimizer.init(jnp.float32(0)))
        assert (first, step(jnp.float32(3), state)[0]) == (0, -2)


def test_only_a_function_of_the_learning_rate_takes_the_trainers(capsys):
    assert arguments() == {"optimizer": ADAM} and not arguments(optimizer="optax:lion")["has_own_rate"]
    assert arguments(optimizer=optax.sgd(0.1))["has_own_rate"] and capsys.readouterr().err == ""
    arguments(optimizer=optax.sgd(0.1), learning_rate=0.5)
    assert "ppo.learning_rate is not used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ppo", "message"),
    [
        ({"optimizer": "adamm"}, "Did you mean adam"),
        ({"optimizer": "adamw", "optimizer_kwargs": {"decay": 1}}, "decay"),
        ({"optimizer_kwargs": {"b1": 0.8, "beta": 0.8}}, "has beta, .* ppo.optimizer=muon"),
        ({"optimizer": "python:sgd-0"}, "was given as an object"),
        ({"optimizer": "json:JSONDecoder"}, "Give an optax transformation"),
        ({"learning_rate_schedule": "cosin"}, "cosine"),
        ({"learning_rate_schedule": lambda count: jnp.ones(2)}, r"shape \(2,\)"),
    ],
)
def test_a_bad_optimizer_is_named(ppo, message):
    with pytest.raises(pj.UsageError, match=message):
        arguments(**ppo)


class Encoder(nn.Module):
    width: int = 1

    def __call__(self, obs):
        return obs


def test_an_object_is_stored_by_its_name_or_by_its_numbers():
    def stored(rate):
        return pj.Config(ppo={"optimizer": optax.adam(rate)}).ppo.optimizer

    assert stored(0.1) == stored(0.1) != stored(0.2)
    network = pj.Config(network={"encoder": Encoder(width=5)}).network
    assert network.encoder.endswith(":Encoder") and network.encoder_kwargs == {"width": 5}


def test_entries_keep_their_names_through_overrides_files_and_moves(tmp_path):
    config = pj.load_config(
        "examples/symmetry.yaml", ["losses.symmetry.weight=0.1", "rewards.rnd.strength=1"]
    )
    assert config.losses["symmetry"]["weight"] == 0.1 and config.losses["symmetry"]["action_signs"] == [-1]
    (tmp_path / "stored.yaml").write_text(dump_config(config))
    assert pj.load_config(tmp_path / "stored.yaml") == config
    here, moved = (
        pj.load_config(Path(folder, "symmetry.yaml"))
        for folder in ("examples", shutil.copytree("examples", tmp_path / "e"))
    )
    assert (
        changes.digest(here) == changes.digest(moved) and changes.continue_config(here, moved, False)[1] == []
    )


def test_the_symmetry_loss_mirrors_raw_observations_and_skips_absent_agents():
    (loss,) = custom_losses(pj.load_config("examples/symmetry.yaml"), "agent", {"agent": POLICY})
    weights = POLICY.init(key := jax.random.key(0))
    weights.params["actor_head"] = {"kernel": jnp.array([[1.0], [2], [3]]), "bias": jnp.array([0.5])}
    obs = jnp.array([[[0.25, 7, 7], [9, 9, 9]]])
    action = Action(jnp.zeros((1, 2, 0), int), jnp.zeros((1, 2, 1)))
    batch = TrainBatch(
        None,
        None,
        jnp.zeros((1, 2, 0)),
        None,
        action,
        None,
        jnp.zeros((1, 2)),
        None,
        jnp.array([[True, False]]),
        obs={"obs": obs},
    )
    # The odd terms cancel. The even ones, 0.25 + 0.5, count twice, and the bounds scale them by 2.
    assert loss(weights, batch, None, key) == pytest.approx((2 * 2 * 0.75) ** 2)


def test_the_manuals_script_trains_with_each_of_its_parts(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", Path("docs/extending.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    Path("script.py").write_text("\n".join(blocks))
    result = runpy.run_path("script.py", run_name="__main__")["result"]
    rows = small.rows(result.run_dir)
    steps = small.record(result.run_dir)["settings"]["ppo"]["minibatches"] * 4
    expected = [1e-4 + 0.0099 * min(steps * i / 20, 1) for i in range(len(rows))]
    assert [row["learning_rate"] for row in rows] == pytest.approx(expected, rel=1e-4)
    assert rows[-1]["smoothness_loss"] > 0 > rows[-1]["effort_reward"] and rows[-1]["smoothness_coef"] == 0.5
    assert rows[-1]["surprise_loss"] < rows[0]["surprise_loss"] and result.model.exists()
    assert "effort_loss" not in rows[-1]


def test_a_run_with_every_option_is_killed_and_resumes_exactly(tmp_path):
    np.savez(
        demos := tmp_path / "demos.npz", obs=np.eye(3, dtype=np.float32), action=np.float32([[1], [0], [-1]])
    )
    tiny = {"hidden": [4], "updates": 2, "batch_size": 16}
    settings = {
        "total_steps": 8 * small.BATCH,
        "env": {"id": "Pendulum-v1", "frame_stack": 2, "max_episode_steps": 20},
        "network": {
            "critic_hidden": [5],
            "squash": True,
            "state_dependent_std": True,
            "obs_normalization": {"obs": [0]},
        },
        "ppo": {"optimizer": "adamw", "value_clip": 0.2},
        "losses": pj.load_config("examples/symmetry.yaml").losses,
        "rewards": {"curiosity": tiny, "rnd": tiny, "gail": tiny | {"demos": str(demos)}},
        "eval": {"params": {"gravity": {"uniform": [5, 15]}}},
        "checkpoint": {"every_steps": 2 * small.BATCH},
    }
    small.train(whole := tmp_path / "whole", settings)
    kill = (
        "from ppo_jax.export import exporter; exporter.append_metadata = lambda *_: os.kill(os.getpid(), 9)"
    )
    process = small.patched(killed := tmp_path / "killed", kill, "--stop-at-step", "1280", **settings)
    assert process.wait() == -9, process.stdout.read()
    assert small.steps(killed)[-1] < 8 * small.BATCH
    small.train(killed, settings)
    small.assert_same(killed, whole)
    assert {"symmetry_loss", "curiosity_reward", "rnd_reward", "gail_loss"} <= small.rows(killed)[-1].keys()
