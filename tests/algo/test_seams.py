"""An optimizer, a loss, an annotator and an iteration hook of one's own each enter PPO as an argument."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal

from ppo_jax.algo.aux_losses import AuxLoss
from ppo_jax.algo.hooks import IterationHook
from ppo_jax.algo.learner import Annotator
from ppo_jax.algo.state import AnnotatorState, TrainState, stream_key
from ppo_jax.run import named_arrays
from ppo_jax.utils.collectives import REPLICATED
from tests.algo.test_learner import Chain, Probe
from tests.training import in_memory, small

ONE_STEP = {"epochs": 1, "minibatches": 1}


def change_in(probe):
    """Returns how far training has moved each parameter."""
    first = probe.first.learners["agent"].weights.params
    return jax.tree.map(np.subtract, probe.learner.weights.params, first)


def flat(tree):
    return ravel_pytree(tree)[0]


@pytest.fixture(scope="module")
def clipped_gradient():
    """After one step, Adam's first moment is a tenth of the gradient that it was given."""
    return 10 * Probe(Chain(), ppo=ONE_STEP).train(1).learner.opt_state.mu


def test_an_optimizer_gets_the_clipped_gradient_by_layer_and_the_scheduled_rate(clipped_gradient):
    def all_but_log_std_and_the_critics_head(params):
        return {name: "still" if name in ("log_std", "critic_head") else "moves" for name in params}

    optimizer = optax.partition(
        {"moves": optax.sgd(1.0), "still": optax.set_to_zero()}, all_but_log_std_and_the_critics_head
    )
    probe = Probe(Chain(), {"optimizer": optimizer}, ppo=ONE_STEP).train(1)
    expected = ravel_pytree(probe.learner.weights.params)[1](-0.01 * clipped_gradient)
    assert np.abs(expected["critic_head"]["bias"]) > 1e-4
    expected["critic_head"] = jax.tree.map(np.zeros_like, expected["critic_head"])
    assert_allclose(flat(change_in(probe)), flat(expected), atol=2e-7)
    assert probe.learner.opt_state.count == 1


def test_the_default_optimizer_is_optaxs_adam():
    default, given = (
        Probe(Chain(), fields, kernels="xla").train(2)
        for fields in ({}, {"optimizer": optax.adam(1.0, eps=1e-5)})
    )
    assert_allclose(flat(change_in(given)), flat(change_in(default)), atol=1e-5)


@dataclasses.dataclass
class Slope(AuxLoss):
    """A Slope is a loss whose gradient is `slope` on the critic's bias, and 0 elsewhere."""

    name: str
    slope: float

    def __call__(self, weights, batch, data, key):
        assert batch.advantage.shape == (1, 32 * 16)
        return self.slope * weights.params["critic_head"]["bias"][0]


def test_auxiliary_losses_add_their_weighted_gradients_and_are_logged():
    fields = {"aux_losses": [Slope("up", 3.0), Slope("down", -1.0)], "optimizer": optax.sgd(1.0)}
    probe = Probe(Chain(), fields, ppo=ONE_STEP | {"max_grad_norm": None})
    without = change_in(probe.train(1, aux={"up": 0.0, "down": 0.0}))
    added = jax.tree.map(np.subtract, change_in(probe.train(1, aux={"up": 0.5, "down": 0.25})), without)
    assert added["critic_head"].pop("bias") == pytest.approx(-0.01 * (0.5 * 3 - 0.25), rel=1e-3)
    assert_allclose(flat(added), 0, atol=1e-6)
    bias = float(probe.learner.weights.params["critic_head"]["bias"][0])
    logged = [float(probe.rows[name][0]) for name in ("up_loss", "up_coef", "down_loss", "down_coef")]
    assert logged == pytest.approx([3 * bias, 0.5, -bias, 0.25])


def test_at_weight_0_a_loss_is_not_differentiated_also_in_a_sweep():
    """Its gradient is NaN, which a product with 0 would keep."""
    plain = Probe(Chain(), ppo=ONE_STEP).train(2)
    probe = Probe(Chain(), {"aux_losses": [Slope("broken", np.nan)]}, ppo=ONE_STEP)
    assert_array_equal(flat(probe.train(2, aux={"broken": 0.0}).learner), flat(plain.learner))

    def train(weight):
        settings = probe.traced.behaviors["agent"]._replace(aux={"broken": weight})
        state, _ = probe.advance(probe.first, probe.traced._replace(behaviors={"agent": settings}), 2)
        return flat(state.learners["agent"].weights.params)

    unweighted, weighted = jax.vmap(train)(jnp.array([0.0, 1.0]))
    assert_allclose(unweighted, flat(plain.learner.weights.params), atol=1e-5)
    assert_array_equal(weighted, flat(probe.first.learners["agent"].weights.params))  # its updates are undone


class Tutor(Annotator):
    """Notes a number that follows from each observation, takes all advantages away, and counts its calls."""

    name = "tutor"

    def init(self, agents):
        return AnnotatorState(by_agent=jnp.zeros(agents))

    def __call__(self, state, batch, weights, rollout, agents, inputs):
        lesson = inputs.aux_data["pupil"] * rollout.trajectory.observation.obs["obs"][..., 0]
        batch = batch._replace(advantage=jnp.zeros_like(batch.advantage), extras={"lesson": lesson})
        return state._replace(by_agent=state.by_agent + 1), batch


class Pupil(AuxLoss):
    """Is `data` if each row of the minibatch has the lesson for its own raw observation, and else more."""

    name = "pupil"

    def __call__(self, weights, batch, data, key):
        return data + jnp.abs(batch.extras["lesson"] - data * batch.obs["obs"][..., 0]).max()


def test_an_annotator_sets_the_advantages_and_gives_a_loss_extras_beside_observations_and_its_data():
    probe = Probe(Chain(), {"annotators": [Tutor()], "aux_losses": [Pupil()]})
    probe.traced = probe.traced._replace(aux_data={"agent": {"pupil": np.float32(7)}})
    change = change_in(probe.train(1, aux={"pupil": 1.0}))
    assert probe.rows["pupil_loss"][0] == 7 and (probe.learner.annotators["tutor"].by_agent == 1).all()
    assert not flat(change["actor_head"]).any() and flat(change["critic_head"]).all()


class Bonus(IterationHook):
    """A Bonus adds the step's number to each reward, and counts the steps."""

    name = "bonus"
    metric_names = ("steps_seen",)

    def init(self, state):
        return {"steps": jnp.zeros(())}

    def env_axes(self):
        return REPLICATED

    def begin_rollout(self, hook_state, state, steps):
        return hook_state, jnp.arange(steps, dtype=float)

    def after_step(self, hook_state, step, step_input):
        return (
            hook_state,
            {"agent": step["agent"]._replace(reward=step["agent"].reward + step_input)},
            jnp.ones(()),
        )

    def end_rollout(self, hook_state, step_outputs):
        return {"steps": hook_state["steps"] + step_outputs.sum()}

    def end_iteration(self, hook_state, state, rollouts, traced):
        return hook_state, {"steps_seen": hook_state["steps"]}


def test_a_hook_changes_the_rollout_and_has_its_state_saved_and_its_metric_logged():
    setup = in_memory.build(small.config(eval={"enabled": False}))
    setup = dataclasses.replace(setup, ppo=dataclasses.replace(setup.ppo, hooks=[Bonus()]))
    program = in_memory.started(setup)
    (metrics,), (saved,) = program.advance(3), program.snapshot()
    assert setup.ppo.metric_columns()[""] == ["steps_seen"] and metrics[""][:3, 0].tolist() == [32, 64, 96]
    assert saved["hook_states.bonus.steps"] == 96

    init = functools.partial(setup.ppo.init_with_envs, setup.env.for_training)
    state = named_arrays.from_arrays(jax.eval_shape(init, np.uint32(0), setup.traced), saved)
    _, rollouts = jax.jit(functools.partial(setup.ppo.collect, setup.env.for_training))(state, setup.traced)
    assert_array_equal(rollouts["agent"].trajectory.reward[:, 0], 1 + np.arange(32))  # CartPole pays 1


def test_a_new_random_stream_differs_from_all_others_and_moves_none():
    state = TrainState({}, {}, {}, {}, None, jax.random.key(7), jnp.int32(3), {})
    streams = ["init", "noise", "env", "shuffle", "self_play", "curiosity", "gail"]
    keys = {(name, i): stream_key(state, name, i) for name in streams for i in range(3)}
    assert len({tuple(jax.random.key_data(key).tolist()) for key in keys.values()}) == len(keys)
    assert keys["shuffle", 2] == jax.random.fold_in(
        jax.random.fold_in(state.key, 3), 13
    )  # as stored runs have
