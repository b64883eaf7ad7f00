"""Imports a model in memory, with no env and no run, and computes its outputs."""

from types import SimpleNamespace

import jax
import numpy as np

import ppo_jax as pj
from ppo_jax import spaces
from ppo_jax.export.interface import model_outputs
from ppo_jax.importers.models import run
from ppo_jax.importers.models.options import Options
from ppo_jax.policy.policy import Policy
from tests.policy.cases import quickly


class Imported:
    def __init__(self, path, obs, action, masked=False, overrides=(), **flags):
        spec, given = spaces.BehaviorSpec(obs, action, masked), pj.load_config(None, overrides)
        env, options = SimpleNamespace(specs={"agent": spec}, num_envs=None), Options(given, **flags)
        self.config, weights_for, self.notes = run.converted(path, env, options)
        self.policy = Policy(spec, self.config.network, self.config.ppo.normalize_obs)
        self.weights = weights_for(self.policy)

    def outputs(self, steps, mask=None):
        """Returns those of an episode's steps, whose leaves are `[steps, rows, ...]`."""

        def step(memory, obs):
            inputs = obs | {"memory": memory} | ({} if mask is None else {"action_mask": mask})
            outputs = model_outputs(self.policy, self.weights, inputs)
            return outputs.get("next_memory", memory), outputs

        memory = np.zeros((next(iter(steps.values())).shape[1], self.policy.memory_size), np.float32)
        return jax.device_get(quickly(lambda: jax.lax.scan(step, memory, steps)[1])())
