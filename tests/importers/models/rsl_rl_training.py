"""Trains with rsl_rl itself for a moment, and notes what the policy that it saves does.

Run as a script under an older rsl_rl, it writes that version's files in tests/fixtures/rsl_rl/.
"""

import importlib.metadata
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

SIZES = {"policy": 3, "extra": 2, "critic": 4}
ROWS, STEPS, ACTIONS = 4, 3, 2
MAJOR = int(importlib.metadata.version("rsl-rl-lib").partition(".")[0])


def observations():
    return {key: 5 + torch.randn(ROWS, size) * torch.logspace(-1, 1, size) for key, size in SIZES.items()}


class Noise:
    num_envs, num_actions, max_episode_length, device, cfg = ROWS, ACTIONS, 10, "cpu", {}
    episode_length_buf, unwrapped = torch.zeros(ROWS), SimpleNamespace(step_dt=0.1)

    def get_observations(self):
        obs = observations()
        if MAJOR < 3:
            return obs["policy"], {"observations": {"critic": obs["critic"]}}
        from tensordict import TensorDict

        return TensorDict(obs, [ROWS])

    def step(self, actions):
        obs, extras = self.get_observations() if MAJOR < 3 else (self.get_observations(), {})
        return obs, actions.sum(1), torch.zeros(ROWS), extras


def settings(actor, critic, activation, cell):
    agent = {"num_steps_per_env": 4, "save_interval": 99, "logger": "tensorboard"}
    agent["algorithm"] = {"class_name": "PPO", "num_learning_epochs": 1, "num_mini_batches": 1, "gamma": 0.9}
    memory = {"rnn_type": cell, "rnn_hidden_dim": 5} if cell else {}
    if MAJOR < 4:
        agent["policy"] = {"actor_hidden_dims": [6, 5], "critic_hidden_dims": [7], "activation": activation}
        agent["policy"] |= {"class_name": "ActorCriticRecurrent" if cell else "ActorCritic", **memory}
        agent["policy"] |= {"actor_obs_normalization": True, "critic_obs_normalization": True}
        return agent | {"empirical_normalization": True, "obs_groups": {"policy": actor, "critic": critic}}
    model = {"class_name": "RNNModel" if cell else "MLPModel", "activation": activation, **memory}
    spread = (
        {"stochastic": True} if MAJOR < 5 else {"distribution_cfg": {"class_name": "GaussianDistribution"}}
    )
    agent["actor"] = model | {"hidden_dims": [6, 5], "obs_normalization": True, **spread}
    agent["critic"] = model | {"hidden_dims": [7], "obs_normalization": True}
    return agent | {"obs_groups": {"actor": actor, "critic": critic}}


def trained(path, folder, actor=("policy",), critic=("critic",), activation="elu", cell=None):
    """Saves a checkpoint. Returns some steps' observations, with the mean, spread and value at each."""
    from rsl_rl.runners import OnPolicyRunner

    torch.manual_seed(0)
    runner = OnPolicyRunner(Noise(), settings(list(actor), list(critic), activation, cell), folder)
    runner.git_status_repos = []
    runner.learn(2)
    runner.save(str(path))
    act, steps = runner.get_inference_policy(), []
    with torch.inference_mode():
        networks = [runner.alg.actor, runner.alg.critic] if MAJOR > 3 else [runner.alg.policy]
        for network in networks:
            network.eval()
            network.reset(torch.ones(ROWS))
        for _ in range(STEPS):
            obs = observations()
            if MAJOR > 3:
                mean, value = act(obs), runner.alg.critic(obs)
                std = act.std if MAJOR < 5 else act.distribution.std_param
            elif MAJOR == 3:
                mean, value, std = act(obs), networks[0].evaluate(obs), networks[0].std
            else:
                value = networks[0].evaluate(runner.privileged_obs_normalizer(obs["critic"]))
                mean, std = act(obs["policy"]), networks[0].std
            steps.append(obs | {"action_mean": mean, "action_std": std.expand_as(mean), "value": value[:, 0]})
    return {key: np.stack([step[key].detach().numpy() for step in steps]) for key in steps[0]}


if __name__ == "__main__":
    import tempfile

    stem = Path(sys.argv[1]) / f"version-{MAJOR}"
    with tempfile.TemporaryDirectory() as logs:
        np.savez(stem.with_suffix(".npz"), **trained(stem.with_suffix(".pt"), logs))
