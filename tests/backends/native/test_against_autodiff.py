"""The native kernels give float32 autodiff's answers, in every build that this CPU can run."""

import functools
import os
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, MultiDiscrete
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

from ppo_jax.algo.backend import Backend
from ppo_jax.backends import self_check
from ppo_jax.backends.base import Workload
from ppo_jax.backends.native import build
from ppo_jax.backends.native.backend import NativeBackend
from ppo_jax.backends.trial import make_trial
from ppo_jax.config.schema import MemoryConfig, NetworkConfig, PPOConfig
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.utils import devices

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or not build.supported(), reason="needs a CPU with AVX2, AVX-512 or NEON"
)

# NEON's flags name no instruction, so its vector width and block sizes can be run on any CPU.
BUILDS = list(dict.fromkeys([*build.supported(), build.INSTRUCTION_SETS[-1]]))
EXAMPLES = int(os.environ.get("NATIVE_EXAMPLES", 8))
TOLERANCE = 2e-4
QUICK = devices.quick_compile(0)


class Patches(nn.Module):
    """A user's encoder, with a convolution if there is an image."""

    @nn.compact
    def __call__(self, obs):
        leaves = [nn.Conv(2, (2, 2))(x) if x.ndim == 4 else x for x in jax.tree.leaves(obs)]
        return jnp.concatenate([jnp.tanh(nn.Dense(7)(x.reshape(len(x), -1))) for x in leaves], 1)


class Case(NamedTuple):
    features: int = 4
    critic_only: int = 0
    hidden: tuple = (64, 64)
    activation: str = "tanh"
    layer_norm: bool = False
    shared: bool = False
    branches: tuple = (2,)
    continuous: int = 0
    masked: bool = False
    block: int = 1
    blocks: int = 4
    steps: int = 4
    critic_hidden: list | None = None
    value_clip: float | None = None
    frame_stack: int = 1
    choices: tuple = ()  # of a discrete observation, which the critic also has a secret one of
    images: tuple = ()  # height, width, channels, dtype. A second one is among the critic's secrets.
    cnn: str = "auto"
    memory: tuple | None = None  # cell, size, sequence length, and perhaps position
    squash: bool = False
    state_dependent_std: bool = False
    encoder: bool = False
    optimizer: str = "adam"
    lists: tuple = ()  # slots, features. A second one is among the critic's secrets.
    goal: tuple = ()  # keys

    def policy(self):
        seen, secret = (
            {"numbers": Box(-1.0, 1.0, (self.features,))},
            {"numbers": Box(-1.0, 1.0, (self.critic_only,))},
        )
        if self.choices:
            seen["choices"] = secret["choices"] = MultiDiscrete(self.choices, start=[-1] * len(self.choices))
        for i, (*shape, dtype) in enumerate(self.images):
            (secret if i and self.critic_only else seen)[f"image_{i}"] = Box(0, 255, shape, dtype)
        entities = []
        for i, shape in enumerate(self.lists):
            is_secret = i and self.critic_only
            (secret if is_secret else seen)[f"list_{i}"] = Box(-1.0, 1.0, shape)
            entities.append(f"{'secret' if is_secret else 'seen'}.list_{i}")
        if not self.features:
            del seen["numbers"]
        obs = {"seen": Dict(seen)} | ({"secret": Dict(secret)} if self.critic_only else {})
        actions = {"pick": MultiDiscrete(self.branches or [1]), "push": Box(-1.0, 1.0, (self.continuous,))}
        spec = BehaviorSpec(
            Dict(obs),
            Dict(
                {name: x for name, x in actions.items() if (self.branches if name == "pick" else x.shape[0])}
            ),
            self.masked,
        )
        network = NetworkConfig(
            hidden=list(self.hidden),
            critic_hidden=self.critic_hidden,
            activation=self.activation,
            layer_norm=self.layer_norm,
            shared=self.shared,
            critic_only=["secret"] if self.critic_only else [],
            entities=entities,
            goal=list(self.goal),
            cnn=self.cnn,
            channels="last",
            obs_normalization={f"seen.image_{i}": False for i in range(min(len(self.images), 1))},
            memory=self.memory and dict(zip(MemoryConfig.model_fields, self.memory, strict=False)),
            squash=self.squash,
            state_dependent_std=self.state_dependent_std,
            encoder=f"{__name__}:Patches" if self.encoder else None,
        )
        return Policy(spec, network, normalize_obs=True, frame_stack=self.frame_stack)

    def workload(self):
        ppo = PPOConfig(
            rollout_steps=self.steps * (self.memory[2] if self.memory else 1),
            minibatches=2,
            shuffle_block=self.block,
            value_clip=self.value_clip,
            optimizer=self.optimizer,
        )
        return Workload(ppo, self.block * self.blocks)


@st.composite
def cases(draw):
    layer_norm, shared = draw(st.booleans()), draw(st.booleans())
    # A layer norm over very few units magnifies rounding, in autodiff as much as in the kernels.
    widths = st.integers(8 if layer_norm else 1, 70) | st.sampled_from([16, 32, 48, 64])
    branches = tuple(draw(st.lists(st.integers(1, 20), max_size=3)))
    continuous = draw(st.integers(0 if branches else 1, 20))
    cnn, choices = draw(st.sampled_from(["auto", "auto", "small", "resnet", "nature"])), st.integers(1, 30)
    sides = st.integers(36, 47) if cnn == "nature" else st.integers(1, 27)
    image = st.tuples(sides, sides, st.integers(1, 5), st.sampled_from([np.uint8, np.float32]))
    images = () if cnn == "auto" else tuple(draw(st.lists(image, min_size=1, max_size=2)))
    cells, positions = st.sampled_from(["gru", "lstm", "mingru"]), st.sampled_from(["last", "first"])
    memory = st.tuples(cells, widths, st.integers(1, 3 if images else 9), positions)
    case = Case(
        features=draw(st.integers(1, 40)),
        critic_only=0 if shared else draw(st.sampled_from([0, 0, 1, 19])),
        hidden=tuple(draw(st.lists(widths, max_size=4))),
        activation=draw(st.sampled_from(["tanh", "relu", "elu", "swish"])),
        layer_norm=layer_norm,
        shared=shared,
        branches=branches,
        continuous=continuous,
        masked=bool(branches) and draw(st.booleans()),
        block=draw(st.sampled_from([1, 3] if images else [1, 3, 16, 70])),
        blocks=draw(st.integers(1, 3 if images else 9)),
        steps=2 * draw(st.integers(1, 2 if images else 5)),
        critic_hidden=None if shared else draw(st.none() | st.lists(widths, max_size=4)),
        value_clip=draw(st.sampled_from([None, 0.2])),
        frame_stack=draw(st.sampled_from([1, 1, 1, 2])),
        choices=tuple(draw(st.lists(choices, max_size=3))),
        images=images,
        cnn=cnn,
        memory=draw(st.none() | memory),
        squash=bool(continuous) and draw(st.booleans()),
        state_dependent_std=bool(continuous) and draw(st.booleans()),
        encoder=draw(st.sampled_from([False, False, False, True])),
    )
    if case.encoder:
        return case
    lists = draw(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 20)), max_size=2))
    goals = [(), ("seen.numbers",), ("seen",)] if case.hidden and case.critic_hidden != [] else [()]
    return case._replace(lists=tuple(lists), goal=draw(st.sampled_from(goals)))


def native(policy, isa=None):
    return NativeBackend(policy, build.load(isa or BUILDS[0]))


def answers(backend, stops_early=False):
    return jax.jit(self_check.answers_of(backend, stops_early), compiler_options=QUICK)


def assert_agree(actual, expected):
    gaps = self_check.errors(*jax.device_get((actual, expected)))
    assert not {name: gap for name, gap in gaps.items() if not gap <= TOLERANCE}


@given(cases())
@example(Case())  # a few envs
@example(Case(301, 7, (333, 17), "elu", branches=(), continuous=18, block=33))  # wider than a cached piece
@example(Case(17, 0, (24, 9), "swish", True, True, (3, 1, 5), 2, True, block=70, blocks=9))
@example(Case(3, 2, (), "relu", branches=(4,), continuous=1, masked=True, block=3, blocks=1))
@example(Case(hidden=(9,), critic_hidden=[40, 3, 17], value_clip=0.2, frame_stack=3, block=16))
@example(Case(0, hidden=(), choices=(500,), branches=(6,), block=16))  # a table
@example(Case(3, 2, choices=(3, 3, 7), continuous=3, squash=True, state_dependent_std=True, frame_stack=2))
@example(Case(5, 3, (9,), memory=("gru", 21, 5), choices=(4,), block=7, blocks=9))
@example(Case(3, 2, (6, 5), images=((5, 5, 1, np.uint8),), memory=("lstm", 7, 3, "first"), block=9))
@example(Case(hidden=(), shared=True, memory=("lstm", 70, 3), choices=(4,), block=5))
@example(Case(2, 0, (8,), images=((37, 45, 3, np.uint8),), cnn="nature", shared=True, steps=2, blocks=3))
@example(Case(2, 1, (), images=((13, 26, 1, np.float32), (5, 4, 2, np.uint8)), cnn="small", block=3))
@example(Case(0, 0, (), shared=True, images=((9, 6, 3, np.uint8),), cnn="resnet", block=67, steps=2))  # waves
@example(Case(images=((5, 5, 1, np.uint8),), memory=("mingru", 9, 7), hidden=(5,), block=10, steps=2))
@example(Case(3, 2, (6,), images=((5, 5, 1, np.uint8),), memory=("lstm", 5, 2), encoder=True, block=9))
@example(Case(0, hidden=(), shared=True, lists=((19, 3),), block=53))  # with nothing to make a query of
@example(Case(3, 2, (9,), "swish", True, choices=(4,), lists=((5, 17), (1, 1)), goal=("seen",), block=9))
@settings(max_examples=EXAMPLES, phases=[Phase.explicit, Phase.generate])
def test_every_answer_is_autodiffs(case):
    policy = case.policy()
    reference = functools.cache(self_check.references(policy, case.workload(), QUICK))
    # Without kinks, the first trial must do.
    has_kinks = case.activation == "relu" or case.images or case.lists
    for isa in BUILDS:
        trials = reference if has_kinks else lambda seed: reference(0)
        self_check.require_answers(native(policy, isa), trials, TOLERANCE, QUICK)


@pytest.fixture(scope="module")
def mixed():
    case = Case(hidden=(20, 20), branches=(3,), continuous=2, block=10, blocks=5)
    return case, make_trial(case.policy(), case.workload()), answers(native(case.policy()), stops_early=True)


def test_an_update_stops_where_autodiffs_does(mixed):
    case, trial, ours = mixed
    exact = jax.jit(self_check.exact_answers_of(case.policy(), stops_early=True), compiler_options=QUICK)
    for target_kl, steps in ((1e-4, 1), (10.0, 2)):
        limited = trial._replace(hp=trial.hp._replace(target_kl=np.float32(target_kl)))
        assert ours(limited).update.opt_state.count == steps
        assert_agree(ours(limited), exact(limited))


@pytest.mark.parametrize(
    "case",
    [
        Case(83, 3, (70, 21), layer_norm=True, branches=(), continuous=3, choices=(4,), block=16),
        Case(1, 0, (5,), shared=True, memory=("gru", 18, 2), block=9),
    ],
)
def test_muons_steps_are_xlas(case):
    policy, workload = case.policy(), case._replace(optimizer="muon").workload()
    weights, _, _, batch, minibatches, adam, hp = make_trial(policy, workload)

    def steps(backend):
        end = backend.run_epochs(weights.params, adam, batch, minibatches, hp, False, with_muon=True)
        return end.params - ravel_pytree(weights.params)[0], end.opt_state, end.totals

    expected = jax.jit(lambda: steps(Backend(policy)), compiler_options=QUICK)()
    assert 0 < np.mean(expected[1].nu > 0) < 0.5  # the share that is Adam's
    for isa in BUILDS:
        actual = jax.jit(functools.partial(steps, native(policy, isa)), compiler_options=QUICK)()
        for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(x, y, rtol=0, atol=2e-3 * np.abs(y).max())


@pytest.mark.parametrize("field", ["features", "log_prob", "advantage", "target"])
def test_one_nan_in_the_samples_reaches_the_gradient_norm_and_the_parameters(mixed, field):
    _, trial, ours = mixed
    tile = trial.minibatches.tiles[0, -1]
    spoiled = jax.tree.map(lambda x: x.at[tile, 0, -1].set(jnp.nan), getattr(trial.batch, field))
    update = ours(trial._replace(batch=trial.batch._replace(**{field: spoiled}))).update
    assert np.isnan(update.totals[-1]) and np.isnan(update.params).all()


@pytest.mark.parametrize("activation", ["tanh", "relu", "elu", "swish"])
def test_activations_hold_over_the_whole_range_of_floats_and_keep_nan(activation):
    policy = Case(features=1, hidden=(1,), activation=activation, branches=(), continuous=1).policy()
    shapes = jax.eval_shape(policy.init, jax.random.key(0)).params
    params = jax.tree.map(lambda x: np.full(x.shape, x.ndim == 2, np.float32), shapes)
    sizes = np.concatenate([np.logspace(-30, 30, 500), np.linspace(0, 100, 4000)])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32).astype(np.float64)
    with np.errstate(over="ignore"):
        exact = {
            "tanh": np.tanh(x),
            "relu": np.maximum(x, 0),
            "elu": np.where(x > 0, x, np.expm1(x)),
            "swish": x / (1 + np.exp(-x)),
        }[activation]
    features = policy.blank_features(len(x))._replace(vector=x[:, None].astype(np.float32))
    for isa in BUILDS:
        head = native(policy, isa).forward(params, features, policy.initial_memory(len(x))).head
        np.testing.assert_allclose(head[:, 0], exact, rtol=1e-6, atol=1e-35)


@pytest.mark.parametrize("runs", [2, 40])  # these share the threads, and have one each
def test_vmapped_runs_have_the_bits_of_single_ones(mixed, runs):
    case, trial, single = mixed

    def varied(run):
        params = jax.tree.map(lambda x: x * np.float32(1 + run / 100), jax.device_get(trial.weights.params))
        return trial._replace(
            weights=trial.weights._replace(params=params),
            hp=trial.hp._replace(learning_rate=np.float32(1e-4 * (run + 1))),
        )

    stacked = jax.tree.map(lambda *x: np.stack(x), *map(varied, range(runs)))
    function = jax.vmap(self_check.answers_of(native(case.policy()), stops_early=True))
    together = jax.device_get(jax.jit(function, compiler_options=QUICK)(stacked))
    for run in (0, runs - 1):
        alone = jax.device_get(single(varied(run)))
        for name in ("head", "values", "gradient"):
            lane = jax.tree.map(lambda x, run=run: x[run], getattr(together, name))
            np.testing.assert_equal(lane, getattr(alone, name))
        np.testing.assert_equal(together.update.params[run], alone.update.params)


@pytest.fixture(scope="module")
def seeing():
    """Its minibatch is two waves, and has enough work for several threads at every stage."""
    images, memory = ((7, 6, 2, np.float32),), ("gru", 40, 3)
    case = Case(
        2,
        0,
        (48,),
        images=images,
        cnn="resnet",
        memory=memory,
        choices=(3,),
        shared=True,
        block=45,
        blocks=2,
        steps=2,
    )
    return case, jax.device_get(make_trial(case.policy(), case.workload())), answers(native(case.policy()))


def test_images_and_memory_have_the_same_bits_on_one_thread_and_on_all(seeing):
    case, trial, on_all_threads = seeing
    runs = 2 * os.cpu_count()  # with so many, each run has one thread
    function = jax.vmap(self_check.answers_of(native(case.policy())))
    stacked = jax.tree.map(lambda x: np.broadcast_to(x, (runs, *np.shape(x))), trial)
    on_one = jax.tree.map(lambda x: x[-1], jax.device_get(jax.jit(function, compiler_options=QUICK)(stacked)))
    on_all = jax.device_get(on_all_threads(trial))
    for name in ("head", "values", "gradient", "stats"):
        np.testing.assert_equal(getattr(on_one, name), getattr(on_all, name))
    np.testing.assert_equal(on_one.update.params, on_all.update.params)


def test_an_agents_action_has_the_same_bits_in_any_batch(seeing):
    case, trial, _ = seeing
    backend = native(case.policy())
    act = jax.jit(
        lambda *inputs: backend.act(backend.acting_weights(trial.weights), *inputs), compiler_options=QUICK
    )
    inputs = trial.observation, trial.batch.memory[:2, 0].reshape(90, -1), trial.noise
    whole = jax.device_get(act(*inputs))
    for rows in (slice(37, 38), slice(41, 60)):
        part = jax.device_get(act(*jax.tree.map(lambda x, rows=rows: x[rows], inputs)))
        np.testing.assert_equal(part, jax.tree.map(lambda x, rows=rows: x[rows], whole))


def with_features(trial, vector=None, image=None):
    old = trial.batch.features
    new = old._replace(vector=old.vector if vector is None else vector)
    new = new if image is None else new._replace(separate={"obs.seen.image_0": image})
    return trial._replace(batch=trial.batch._replace(features=new))


def test_one_nan_pixel_reaches_the_parameters(seeing):
    _, trial, ours = seeing
    image = trial.batch.features.separate["obs.seen.image_0"].copy()
    image[trial.minibatches.tiles[0, 0], 0, 0, 0, 0, 0] = np.nan
    assert np.isnan(ours(with_features(trial, image=image)).update.params).all()


def test_blank_images_and_choices_out_of_range_are_as_in_xla(seeing):
    """A blank image makes every pooling a tie. A value that is no choice picks no row."""
    case, trial, ours = seeing
    vector, image = trial.batch.features.vector.copy(), trial.batch.features.separate["obs.seen.image_0"]
    vector[:, :, :4, 0] = -1, 3, 2**31, -(2**31)
    changed = with_features(trial, vector, np.zeros_like(image))
    exact = jax.jit(self_check.exact_answers_of(case.policy()), compiler_options=QUICK)
    assert_agree(ours(changed), exact(changed))


def test_a_discrete_observation_is_never_made_one_hot():
    policy = Case(0, choices=(1999,)).policy()
    trial = jax.eval_shape(lambda: make_trial(policy, Case().workload()))
    ours, theirs = (
        str(
            jax.make_jaxpr(lambda t, x=x: x.grad_fn(t.batch, t.hp)(t.weights.params, first(t.minibatches)))(
                trial
            )
        )
        for x in (native(policy), Backend(policy))
    )
    assert ",1999]" in theirs and ",1999]" not in ours


def first(stacked):
    return jax.tree.map(lambda x: x[0], stacked)


def test_random_numbers_have_jaxs_own_bits():
    def draws(seed):
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), 7), 37)
        sizes = (), (0,), (1,), (15,), (3, 1371)  # the last is many tasks, and ends in part of a vector
        return [jax.vmap(lambda key, size=size: jax.random.bits(key, size))(keys) for size in sizes]

    expected = jax.device_get(jax.jit(draws, compiler_options=QUICK)(5))
    for isa in BUILDS:
        lowered = native(Case().policy(), isa).lower(jax.jit(draws), 5)
        assert "ppo_jax_threefry" in lowered.as_text() and "while" not in lowered.as_text()
        np.testing.assert_equal(jax.device_get(lowered.compile(QUICK)(5)), expected)
