"""`ppo.minibatch_size`, and the minibatches and rollouts that are chosen without it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppo_jax import Config, UsageError, load_config
from ppo_jax.config.batch_shape import counted_ppo
from ppo_jax.config.defaults import EnvTraits
from ppo_jax.config.load import dump_config
from ppo_jax.config.resolve import resolve
from ppo_jax.run.changes import continue_config
from tests.training import small


def resolved(settings, length=1, agents=None, on_host=False):
    agents = agents or {"agent": 1}
    env = EnvTraits(on_host, 0, 200, agents=agents)
    return resolve(Config(**settings), env, dict.fromkeys(agents, length))


@pytest.mark.parametrize(
    ("total", "envs", "stagger", "steps", "minibatch"),
    [
        (1e6, 128, True, 32, 512),
        (4e6, 256, True, 64, 512),
        (4e6, 1024, True, 16, 512),
        (4e6, 4096, True, 8, 512),
        (4e6, 4096, False, 32, 512),
        (1e8, 4096, True, 64, 16384),
        (1e9, 4096, True, 64, 32768),
        (1e9, 65536, True, 32, 131072),
        (1e4, 4, True, 64, 64),
    ],
)
def test_more_envs_do_not_mean_fewer_gradient_steps(total, envs, stagger, steps, minibatch):
    ppo = resolved({"total_steps": total, "env": {"num_envs": envs}, "ppo": {"stagger": stagger}}).ppo
    assert (ppo.rollout_steps, envs * steps // ppo.minibatches) == (steps, minibatch)


@given(st.integers(1, 3000), st.none() | st.integers(1, 300), st.sampled_from([1, 6]), st.integers(1, 3))
def test_a_rollout_that_is_left_unset_holds_whole_minibatches(sequences, envs, length, agents):
    settings = {"env": {"num_envs": envs}, "ppo": {"minibatch_size": (size := sequences * length)}}
    config = resolved(settings | {"total_steps": 1e8}, length, {"agent": agents})
    ppo = counted_ppo(config, "agent", agents)
    assert config.env.num_envs * agents * ppo.rollout_steps == size * ppo.minibatches
    assert size % (length * ppo.shuffle_block) == 0
    assert (config.ppo.minibatch_size, config.ppo.minibatches) == (size, None)
    assert resolved(config.model_dump(), length, {"agent": agents}) == config


@pytest.mark.parametrize(
    ("ppo", "length", "message"),
    [
        ({"minibatch_size": 1000}, 1, r"minibatch_size=1000 does not divide .* 4,096 .* Try 512 or 1024"),
        ({"minibatch_size": 8192}, 1, "Try 4096"),
        ({"minibatch_size": 8}, 16, "not a multiple of network.memory.sequence_length=16. Try 16"),
        ({"minibatch_size": 2, "shuffle_block": 4}, 1, "not a multiple of ppo.shuffle_block=4. Try 4"),
        ({"minibatch_size": 512, "minibatches": 8}, 1, "both set.*Leave one out"),
    ],
)
def test_a_size_that_cannot_be_is_refused(ppo, length, message):
    with pytest.raises(UsageError, match=message):
        resolved({"env": {"num_envs": 64}, "ppo": {"rollout_steps": 64} | ppo}, length)


def test_a_size_may_not_stretch_the_batch_past_the_budget():
    assert resolved({"total_steps": 1e5, "ppo": {"minibatch_size": 100_000}}).ppo.rollout_steps == 25_000
    with pytest.raises(UsageError, match=r"needs a batch of 100,004 steps.*Try 512"):
        resolved({"total_steps": 1e5, "ppo": {"minibatch_size": 25_001}})


@pytest.mark.parametrize(
    ("shared", "own", "counts"),
    [
        ({"minibatch_size": 128}, {}, (4, 12)),
        ({"minibatch_size": 128}, {"minibatches": 2}, (2, 12)),
        ({"minibatches": 2}, {"minibatch_size": 128}, (4, 2)),
        ({}, {"minibatch_size": 128}, (4, 8)),
    ],
)
def test_a_behaviors_size_or_number_replaces_the_shared_one(shared, own, counts):
    settings = {
        "env": {"num_envs": 16},
        "ppo": {"rollout_steps": 32} | shared,
        "behaviors": {"a": {"ppo": own}},
    }
    config = resolved(settings, agents=(agents := {"a": 1, "b": 3}))
    assert tuple(counted_ppo(config, name, n).minibatches for name, n in agents.items()) == counts


def test_an_override_replaces_a_files_other_key_but_not_another_overrides(tmp_path):
    (file := tmp_path / "a.yaml").write_text("ppo: {minibatches: 4, epochs: 3}")
    ppo = (config := load_config(file, ["ppo.minibatch_size=64"])).ppo
    assert (ppo.minibatches, ppo.minibatch_size, ppo.epochs) == (None, 64, 3)
    file.write_text(dump_config(config))
    assert load_config(file) == config
    with pytest.raises(UsageError, match=r"override ppo.minibatch_size=64: .* both set"):
        load_config(None, ["ppo.minibatches=4", "ppo.minibatch_size=64"])


def test_a_stored_run_may_change_from_the_number_to_the_size():
    config, changes = continue_config(resolved({}), Config(ppo={"minibatch_size": 64}), same_preset=True)
    assert (config.ppo.minibatches, config.ppo.minibatch_size, config.ppo.shuffle_block) == (None, 64, None)
    assert list(map(str, changes)) == ["ppo.minibatches: 16 -> null", "ppo.minibatch_size: null -> 64"]


def test_a_size_trains_and_resumes_as_its_number_does(tmp_path):
    by_size = {"ppo": {"minibatches": None, "minibatch_size": small.BATCH // 2}}
    small.train(tmp_path / "number")
    for stop in (6 * small.BATCH, None):
        small.train(tmp_path / "size", by_size, stop_at_step=stop)
    assert small.rows(tmp_path / "size") == small.rows(tmp_path / "number")
