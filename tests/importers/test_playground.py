"""These tests convert settings of Brax's PPO, and compare with values worked out by hand."""

from ppo_jax.config.load import validate_config
from ppo_jax.importers.playground import convert

SETTINGS = {
    "num_timesteps": 1_200_000,
    "num_evals": 4,
    "episode_length": 500,
    "action_repeat": 2,
    "num_envs": 64,
    "batch_size": 32,
    "num_minibatches": 8,
    "unroll_length": 5,
    "discounting": 0.97,
    "reward_scaling": 10.0,
    "network_factory": {"policy_hidden_layer_sizes": (8, 4), "value_obs_key": "privileged_state", "new": 1},
    "desired_kl": 0.02,
}


def test_the_batch_and_the_budget_are_braxs():
    config = validate_config(convert("Task", SETTINGS, {"episode_length": 500}).settings)
    assert config.env.num_envs * config.ppo.rollout_steps == 32 * 8 * 5
    assert (config.ppo.minibatches, config.total_steps, config.eval.every_steps) == (8, 600_000, 200_000)
    assert (config.env.id, config.env.kwargs) == ("playground:Task", {"action_repeat": 2})


def test_what_is_left_out_gets_braxs_default():
    config = validate_config(convert("Task", SETTINGS, {}).settings)
    ppo, network = config.ppo, config.network
    assert (ppo.gamma, ppo.clip, ppo.epochs, ppo.value_coef, ppo.max_grad_norm) == (0.97, 0.3, 2, 0.25, None)
    assert (network.hidden, network.critic_hidden) == ([8, 4], [256] * 5)
    assert network.critic_only == ["privileged_state"]


def test_each_difference_has_a_note():
    keys = {note.partition("=")[0] for note in convert("Task", SETTINGS, {}).notes}
    assert keys == {"unroll_length", "reward_scaling", "value_obs_key", "network_factory.new", "desired_kl"}
