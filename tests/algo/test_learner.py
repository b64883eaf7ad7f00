"""The whole iteration, on probe envs whose true values and best actions are known."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import ppo_jax as pj
from ppo_jax.config.values import merged
from ppo_jax.export.interface import model_outputs
from tests.training import in_memory

ITERATIONS = 150
SETTINGS = {
    "total_steps": ITERATIONS * 32 * 16,
    "env": {"num_envs": 32},
    "network": {"hidden": [16]},
    "ppo": {"rollout_steps": 16, "minibatches": 2, "learning_rate": 0.01, "gamma": 0.5, "entropy_coef": 0},
    "eval": {"enabled": False},
}


class Probe:
    def __init__(self, env, /, learner_fields=None, **settings):
        setup = in_memory.build(pj.Config(**merged(SETTINGS, settings)), env)
        learner = dataclasses.replace(setup.ppo.learners["agent"], **learner_fields or {})
        self.ppo, self.traced = dataclasses.replace(setup.ppo, learners={"agent": learner}), setup.traced
        self.first = jax.jit(functools.partial(self.ppo.init_with_envs, setup.env.for_training))(
            np.uint32(0), self.traced
        )
        self.advance = jax.jit(functools.partial(self.ppo.advance, setup.env.for_training))

    def train(self, iterations=ITERATIONS, env_params=None, aux=None, **coefficients):
        settings = self.traced.behaviors["agent"]
        hyperparams = settings.hyperparams._replace(**{k: np.float32(x) for k, x in coefficients.items()})
        params = {**self.traced.env_params, **{k: np.float32(x) for k, x in (env_params or {}).items()}}
        settings = settings._replace(hyperparams=hyperparams, aux=aux or {})
        traced = self.traced._replace(behaviors={"agent": settings}, env_params=params)
        self.state, metrics = self.advance(self.first, traced, iterations)
        self.rows = dict(
            zip(self.ppo.metric_columns()["agent"], metrics["agent"][:iterations].T, strict=True)
        )
        self.learner = self.state.learners["agent"]
        return self

    def outputs(self, obs):
        policy = self.ppo.learners["agent"].policy
        return model_outputs(policy, self.learner.weights, {"obs": jnp.array(obs, jnp.float32)})


class Chain(pj.Env):
    """Three steps, each worth `reward`. Its own rule or the time limit ends it, or else it is cut."""

    observation_space = Box(0, 3, (1,))
    action_space = Discrete(2)
    max_episode_steps = 3
    default_params = {"reward": 1.0, "terminates": 0.0}

    def reset(self, key, params):
        return jnp.int32(0), pj.TimeStep(obs=jnp.zeros(1))

    def step(self, key, state, action, params):
        # The last step leads to what looks like state 1, which differs from the state after a reset.
        place = jnp.where(state == 2, 1, state + 1)
        ends = (state == 2) & (params["terminates"] > 0)
        reward = params["reward"] * (state + 1)
        return state + 1, pj.TimeStep(obs=jnp.float32(place)[None], reward=reward, terminated=ends)


class SelfTruncating(Chain):
    max_episode_steps = None

    def step(self, key, state, action, params):
        after, time_step = super().step(key, state, action, params)
        return after, pj.TimeStep(obs=time_step.obs, reward=time_step.reward, truncated=state == 2)


@pytest.fixture(scope="module")
def chain():
    return Probe(Chain())


# v0 = 1 + v1 / 2 and v1 = 2 + v2 / 2. At a termination v2 = 3, and at a truncation v2 = 3 + v1 / 2.
TERMINATED, TRUNCATED = [2.75, 3.5, 3], [10 / 3, 14 / 3, 16 / 3]


@pytest.mark.parametrize(("terminates", "values"), [(1, TERMINATED), (0, TRUNCATED)])
@pytest.mark.parametrize("reward", [1, 1e4, 1e-4])
def test_values_are_true_in_the_envs_units_for_either_ending(chain, terminates, values, reward):
    chain.train(env_params={"terminates": terminates, "reward": reward})
    assert_allclose(chain.outputs([[0], [1], [2]])["value"] / reward, values, atol=0.03)
    assert_allclose(chain.rows["episode_return"], 6 * reward, 1e-4)
    assert_allclose(chain.rows["episode_length"], 3)
    assert chain.rows["episodes"].sum() == 32 * (ITERATIONS * 16 // 3 - 1)  # not the staggered ones


def test_an_envs_own_truncation_bootstraps_too():
    probe = Probe(SelfTruncating(), ppo={"normalize_reward": False, "normalize_obs": False}).train()
    assert_allclose(probe.outputs([[0], [1], [2]])["value"], TRUNCATED, atol=0.03)


def test_the_learning_rate_falls_in_a_line(chain):
    assert_allclose(chain.train().rows["learning_rate"], 0.01 * (1 - np.arange(150) / 150), 1e-4)


def test_the_gradient_is_clipped_to_its_limit():
    probe = Probe(Chain(), ppo={"epochs": 1, "minibatches": 1})
    for limit in (1e-3, np.inf):
        probe.train(1, max_grad_norm=limit)
        norm = probe.rows["grad_norm"][0]
        assert norm > 0.01
        # After one step, Adam's first moment is a tenth of the gradient that it was given.
        assert_allclose(10 * jnp.linalg.norm(probe.learner.opt_state.mu), min(limit, norm), 1e-4)


def test_results_do_not_depend_on_the_iterations_in_a_dispatch(chain):
    state = chain.first
    for count in (1, 4, 2):
        state, _ = chain.advance(state, chain.traced, count)
    whole = chain.train(7).learner
    assert (ravel_pytree(state.learners["agent"])[0] == ravel_pytree(whole)[0]).all()


class Bandit(pj.Env):
    """One step. The best choices are (cue, 2 - cue)."""

    observation_space = Box(0, 1, (1,))
    action_space = MultiDiscrete([2, 3])

    def reset(self, key, params):
        cue = jax.random.randint(key, (), 0, 2)
        return cue, pj.TimeStep(obs=jnp.float32(cue)[None])

    def step(self, key, cue, action, params):
        reward = 1.0 * (action[0] == cue) + (action[1] == 2 - cue)
        return cue, pj.TimeStep(obs=jnp.zeros(1), reward=reward, terminated=True)


@pytest.fixture(scope="module")
def bandit():
    return Probe(Bandit(), ppo={"target_kl": 1e3, "normalize_advantage": False, "normalize_reward": False})


def test_each_branch_learns_its_best_choice(bandit):
    outputs = bandit.train().outputs([[0], [1]])
    assert outputs["action"].tolist() == [[0, 2], [1, 1]]
    assert_allclose(outputs["value"], 2, atol=0.02)


def test_the_entropy_bonus_leads_to_the_softmax_of_the_rewards(bandit):
    e = np.e  # the best policy under a bonus of 1 is proportional to exp(reward)
    expected = [e / (e + 1), 1 / (e + 1), 1 / (e + 2), 1 / (e + 2), e / (e + 2)]
    assert_allclose(bandit.train(entropy_coef=1).outputs([[0]])["action_probs"][0], expected, atol=0.02)


@pytest.mark.parametrize(("target_kl", "updates"), [(1e3, 8), (1e-9, 1)])
def test_target_kl_ends_an_update_early(bandit, target_kl, updates):
    assert bandit.train(1, target_kl=target_kl).learner.opt_state.count == updates


class Thermostat(pj.Env):
    """Badly scaled: a pressure near 1e5, a current near 1e-4, and an action from 200 to 300."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Box(200, 300, (1,))

    def reset(self, key, params):
        hidden = jax.random.uniform(key, (2,), minval=-1, maxval=1)
        return hidden, pj.TimeStep(obs=jnp.array([1e5, 0]) + hidden * jnp.array([500, 1e-4]))

    def step(self, key, hidden, action, params):
        miss = action[0] - (260 + 20 * hidden[0] - 10 * hidden[1])
        return hidden, pj.TimeStep(obs=jnp.array([1e5, 0]), reward=-(miss**2), terminated=True)


def test_a_badly_scaled_env_learns_on_the_defaults(tmp_path):
    policy = pj.load_policy(pj.Trainer(Thermostat(), pj.Config(total_steps=2e5), tmp_path).run().model)
    obs = [[1e5, 0], [1e5 + 400, 0], [1e5 - 250, 5e-5], [1e5, -8e-5]]
    assert_allclose(policy(obs)[:, 0], [260, 276, 245, 268], atol=1.5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("env", [Bandit, Thermostat])
def test_a_dispatch_lowers_for_accelerators_with_its_state_donated_and_no_call_to_the_host(platform, env):
    config = pj.Config(**SETTINGS, precision="bfloat16", unroll=8)
    setup = in_memory.build(config, env())
    state = jax.eval_shape(
        functools.partial(setup.ppo.init_with_envs, setup.env.for_training), np.uint32(0), setup.traced
    )
    advance = jax.jit(functools.partial(setup.ppo.advance, setup.env.for_training), donate_argnums=0)
    traced = advance.trace(state, setup.traced, np.int32(1))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "bf16" in text
    assert text.count("tf.aliasing_output") >= len([x for x in jax.tree.leaves(state) if x.size])
    assert not any(word in text for word in ("callback", "infeed", "outfeed", "stablehlo.send"))
