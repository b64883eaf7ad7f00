"""The group critic's advantages against values worked out by hand, and whole runs that need it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv

import ppo_jax as pj
from ppo_jax.algo.groups import network
from ppo_jax.algo.groups.critic import GroupCritic
from ppo_jax.algo.groups.lockstep import group_steps
from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.minibatches import TrainBatch
from ppo_jax.algo.state import AgentState
from ppo_jax.algo.trajectory import Rollout, Trajectory, TruncationObs
from ppo_jax.config.schema import NetworkConfig, PPOConfig
from ppo_jax.envs.behaviors import Observation
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.policy import Policy
from ppo_jax.policy.preprocessing import Features
from ppo_jax.spaces import BehaviorSpec
from tests.known_envs import Sacrifice
from tests.policy.cases import quickly
from tests.training import in_memory, small
from tests.training.features import reported, trained_twice

POLICY = Policy(BehaviorSpec(Box(-9, 9, (1,)), Discrete(2)), NetworkConfig(hidden=[4]), False)
CONFIG = PPOConfig(gamma=0.5, gae_lambda=0.5, minibatches=1)
CRITIC = GroupCritic(POLICY, CONFIG, default_groups=(1, 1, 1))


@pytest.fixture(scope="module")
def untrained():
    return jax.jit(CRITIC.init)(jax.random.key(0))


def test_one_who_leaves_is_paid_its_own_groups_later_return(untrained):
    """Agents 0 and 1 are a group. 0 leaves at the first step, and the episode ends at the third."""
    active = np.array([[1, 1, 1], [0, 1, 1], [0, 1, 0], [1, 1, 1]], bool)
    terminated = np.array([[1, 0, 0], [0, 0, 1], [0, 1, 0], [1, 0, 0]], bool)
    group_reward = np.float32([[1, 1, 9], [2, 2, 9], [8, 8, 9], [0, 0, 9]])
    env_done, never = np.tile(np.arange(4)[:, None] == 2, 3), np.zeros((4, 3), bool)
    zeros, group = np.zeros((4, 3), np.float32), np.tile([7, 7, 0], (4, 1))
    observation, memory = (
        Observation({"obs": zeros[..., None]}, None, active, None, group),
        np.zeros((4, 3, 0)),
    )
    chosen = memory, Action(np.zeros((4, 3, 1), int), memory), zeros
    steps = Trajectory(observation, *chosen, zeros, terminated, never, {}, env_done, never, group_reward)
    last = jax.tree.map(lambda x: x[1], AgentState(observation, memory, memory))
    rollout = Rollout(steps, TruncationObs(observation.obs, memory))
    blank = TrainBatch(*[None] * 6, advantage=zeros, target=zeros, active=active)
    # The group is worth 4 wherever it has not ended.
    params = jax.tree.map(np.array, untrained.params)
    params["params"]["group_value_head"]["bias"][:] = 4
    weights = jax.jit(POLICY.init)(jax.random.key(0))

    def annotate(rollout):
        state, hp = untrained._replace(params=params), Hyperparams.of(CONFIG)
        return jax.jit(CRITIC.annotate)(state, blank, weights, rollout, last, hp)[1:]

    batch, lesson = annotate(rollout)

    # From the last step back: 8; 2 + (4 + 8) / 4 = 5; 1 + (4 + 5) / 4 = 3.25. The last is only bootstrapped.
    np.testing.assert_allclose(lesson.group_target[:, 0], [3.25, 5, 8, 2])
    np.testing.assert_allclose(
        np.where(active, batch.advantage, 0), [[2.25, 0, 0], *[[0] * 3] * 2, [2, 0, 0]]
    )

    # In a game its own column ends there, and the trace goes on in that of agent 1.
    groups, heirs = jax.jit(group_steps, static_argnums=2)(rollout, last, (1, 1, 1)), np.full((4, 3), -1)
    heirs[0, 0] = 1 * 3 + 1
    batch, _ = annotate(rollout._replace(groups=groups._replace(ends=terminated, heirs=heirs)))
    assert batch.advantage[0, 0] == 2.25


def test_a_correction_counts_as_far_as_it_takes_noise_out_of_the_advantages():
    noise, other = np.float32(np.random.default_rng(0).normal(size=(2, 100, 100)))
    trust = jax.jit(lambda correction: CRITIC._trust(jnp.zeros(2), noise, correction, noise < 99)[1])
    shares = [trust(x) for x in (-noise, 5 - noise / 2, other - noise, other, noise, 0 * noise)]
    np.testing.assert_allclose(shares, [1, 1, 0.5, 0, 0, 0], atol=0.02)


@pytest.mark.parametrize("members", [5, 20])
def test_a_member_is_judged_by_its_present_group_alone_and_never_by_its_own_action(untrained, members):
    random = np.random.default_rng(0)
    params = jax.tree.map(lambda x: np.float32(random.normal(0, 0.2, x.shape)), untrained.params)
    group, present = np.zeros(members, int), np.ones(members, bool)
    group[:4], present[2] = (3, 3, 3, 8), False
    scenes = np.tile(np.float32(random.normal(size=(members, 3))), (8, 1, 1))  # an observation, and an action
    for scene, (member, columns) in enumerate([(0, 1), (1, 1), (1, 0), (2, np.s_[:]), (3, 0), (4, 0)], 1):
        scenes[scene, member, columns] += 1
    groups, presence = np.tile(group, (8, 1)), np.tile(present, (8, 1))
    for array in (scenes, groups, presence):
        array[7, 1:] = array[7, :0:-1].copy()  # the others in another order
    features, nothing = Features(scenes[..., :1].reshape(-1, 1)), np.zeros((8, members, 0))

    apply = jax.jit(network.GroupNetwork(POLICY).apply)
    estimates = np.array(apply(params, features, nothing, nothing[:, 0], scenes[..., 1:], groups, presence))

    has_changed = np.abs(estimates[:, 1:, 0] - estimates[:, :1, 0]).T > 1e-5
    assert has_changed.tolist() == [[False] * 3, [False, True, False], [True] * 3, *[[False] * 3] * 4]


def test_it_reads_the_image_and_the_list_of_another_member():
    space = Dict(camera=Box(0, 255, (9, 9, 3), np.uint8), objects=Box(-9, 9, (2, 2)))
    policy = Policy(BehaviorSpec(space, Discrete(2)), NetworkConfig(hidden=[4], entities=["objects"]), False)
    assert policy.featurize.images
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(GroupCritic(policy, CONFIG, (1, 1)).init, jax.random.key(0)).params
    params = jax.tree.map(lambda x: np.float32(random.normal(0, 0.2, x.shape)), shapes)
    # Four scenes of two members. The second member sees something more in the last two.
    obs = {"obs.camera": np.zeros((8, 9, 9, 3), np.uint8), "obs.objects": np.zeros((8, 2, 2), np.float32)}
    obs["obs.camera"][5], obs["obs.objects"][7] = 255, 1
    group, nothing = np.ones((4, 2), int), np.zeros((4, 2, 0))

    def first_members_values(params):
        inputs = policy.featurize({}, obs), nothing, nothing[:, 0], np.zeros((4, 2, 2)), group, group > 0
        return network.GroupNetwork(policy).apply(params, *inputs).value[:, 0]

    values = quickly(first_members_values)(params)
    assert (abs(values[1:] - values[0]) > 1e-5).tolist() == [False, True, True]


class HostSacrifice(ParallelEnv):
    """`Sacrifice`, with its groups in the infos and a state."""

    possible_agents, metadata = ["hero_0", "hero_1"], {}

    def observation_space(self, agent):
        return Box(0, 9, (2,))

    def action_space(self, agent):
        return Discrete(2)

    def state(self):
        return np.array([self.steps, len(self.agents)])

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return self._obs(), {name: {"group": 5} for name in self.agents}

    def _obs(self):
        return {name: np.float32([name == "hero_0", self.steps]) for name in self.agents}

    def step(self, actions):
        self.steps += 1
        falls = {name: name == "hero_0" and self.steps == 1 and actions[name] == 1 for name in self.agents}
        ended = {name: x or self.steps == 3 for name, x in falls.items()}
        infos = {name: {"group_reward": self.steps == 3 and len(self.agents) == 1} for name in self.agents}
        obs, self.agents = self._obs(), [name for name in self.agents if not ended[name]]
        return obs, {name: -0.2 * x for name, x in falls.items()}, ended, dict.fromkeys(ended, False), infos


SETTINGS = {"total_steps": 12 * small.BATCH, "eval": {"sample": False, "every_steps": 12 * small.BATCH}}


@pytest.mark.parametrize(
    ("env", "network"),
    [
        ("tests/known_envs.py:Sacrifice", {"memory": {"size": 4, "sequence_length": 4}}),
        (f"{__file__}:HostSacrifice", {}),
    ],
)
def test_an_agent_learns_to_give_itself_up_and_the_run_resumes_exactly(env, network, tmp_path, capsys):
    env = {"id": env, "max_episode_steps": None, "workers": 0}
    run = trained_twice(tmp_path, SETTINGS | {"env": env, "network": network})
    assert small.rows(run)[-1]["group_critic_loss"] < small.rows(run)[0]["group_critic_loss"]
    assert set(pj.load_policy(run).inputs) <= {"obs", "memory"}
    # Both get the group's reward of 1, and one pays 0.2.
    assert small.rows(run, "eval.jsonl")[-1]["episode_return"] == pytest.approx(0.9)
    assert reported(capsys, "evaluate", run, "--episodes", 2)["episode_return"] == pytest.approx(0.9)
    if "Host" in env["id"]:
        assert small.state(run)["learners.hero.group_critic.state_moments.mean"][0] == pytest.approx(
            1, abs=0.1
        )


def test_with_its_own_critic_it_learns_not_to():
    config = small.config(ppo={"critic": "own"}, eval={"enabled": False})
    setup = in_memory.build(config, Sacrifice())
    (metrics,) = in_memory.started(setup).advance(24)
    returns = metrics["hero"][:24, setup.ppo.metric_columns()["hero"].index("episode_return")]
    assert returns[0] > 0.1 > 0.02 > returns[-1]


def changed(env, method, **fields):
    def wrapped(*arguments):
        state, steps = getattr(env, method)(*arguments)
        return state, {name: dataclasses.replace(step, **fields) for name, step in steps.items()}

    return type("Changed", (env,), {method: wrapped})()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (None, {"ppo": {"critic": "group"}}, "does not fit agent, which has a single agent"),
        (changed(Sacrifice, "reset", group=None), {}, "reset gives hero no group"),
        (changed(Sacrifice, "reset", group=1.5), {}, "hero's group is float32"),
        (changed(Sacrifice, "reset", group=jnp.arange(3)), {}, r"hero's group has shape \(3,\)"),
        (changed(Sacrifice, "step", to_move=0), {}, "only one of reset and step gives hero a to_move"),
        (changed(Sacrifice, "reset", to_move=jnp.arange(2)), {}, "Give the index of one agent"),
        (
            None,
            {"env": {"id": "pgx:kuhn_poker"}, "ppo": {"critic": "group"}},
            "fit player, which takes turns",
        ),
    ],
)
def test_what_does_not_fit_is_refused_with_the_behaviors_name(env, settings, message):
    with pytest.raises(pj.UsageError, match=message):
        in_memory.build(small.config(**settings), env)
