"""A policy as an ONNX model: its inputs and outputs, and writing one that is verified."""

import functools
import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax import spaces
from ppo_jax.algo import obs_samples
from ppo_jax.config.schema import Config
from ppo_jax.export import statistics, verify
from ppo_jax.export.lowering.convert import Noise, lower
from ppo_jax.export.lowering.template import append_metadata
from ppo_jax.export.runtime import MODEL_FORMAT, Session
from ppo_jax.export.unity import UnityModel
from ppo_jax.policy import distributions, normalizer
from ppo_jax.policy.policy import Forward, Policy, Weights
from ppo_jax.run import named_arrays
from ppo_jax.run.index import Checkpoint
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.utils import files
from ppo_jax.version import __version__

VERIFIED_ROWS = 256

Arrays = Mapping[str, Any]


def model_inputs(policy: Policy) -> dict[str, jax.ShapeDtypeStruct]:
    """Without their batch axis."""
    leaves = spaces.leaves(policy.spec.observation_space, "obs")
    inputs = {
        name: jax.ShapeDtypeStruct(leaves[name].shape, spaces.dtype_of(leaves[name]))
        for name in leaves
        if name in policy.actor_inputs
    }
    if policy.spec.masked:
        inputs["action_mask"] = jax.ShapeDtypeStruct((sum(policy.actions.branches),), bool)
    if policy.memory_size:
        inputs["memory"] = jax.ShapeDtypeStruct((policy.memory_size,), jnp.float32)
    return inputs


def model_outputs(
    policy: Policy,
    weights: Weights,
    inputs: Arrays,
    noise: Arrays | None = None,
    forward: Forward | None = None,
) -> dict[str, jax.Array]:
    """The contract of docs/onnx.md, on top of the inference that acts in training."""
    batch = next(iter(inputs.values())).shape[0]
    obs = {
        name: inputs[name]
        if name in inputs
        else jnp.zeros((batch, *(leaf.shape or ())), spaces.dtype_of(leaf))
        for name, leaf in spaces.leaves(policy.spec.observation_space, "obs").items()
    }
    memory = inputs["memory"] if policy.memory_size else policy.no_memory(batch)
    inference = policy.infer(weights, obs, inputs.get("action_mask"), memory, forward)
    distribution, actions = inference.distribution, policy.actions
    outputs = actions.to_env(distribution.mode())
    if noise is not None:
        draw = distributions.Noise(distributions.gumbel_from_uniform(noise["uniform"]), noise["normal"])
        outputs |= {f"sampled_{name}": x for name, x in actions.to_env(distribution.sample(draw)).items()}
    if not policy.privileged:
        outputs["value"] = inference.value
    if actions.branches:
        outputs["action_probs"] = distribution.probs()
    if actions.size:
        outputs["action_mean"] = actions.in_env_units(distribution.mean)
        std = actions.scale * jnp.exp(distribution.log_std)
        outputs["action_std"] = jnp.broadcast_to(std, distribution.mean.shape)
    if policy.memory_size:
        outputs["next_memory"] = inference.memory
    return outputs


def output_units(policy: Policy, weights: Weights) -> dict[str, float]:
    """An output that is rescaled has its rounding errors rescaled too, however near 0 it is."""
    returns: normalizer.Moments = weights.return_moments
    return {
        "value": float(np.sqrt(returns.var + np.square(returns.mean))),
        "action_probs": 1.0,
        "action": float(policy.actions.scale.max(initial=1)),
    }


class OnnxExporter:
    """Makes one behavior's models from checkpoints.

    Creating it traces the policy, and fails for one that cannot be lowered. After `compile`, making a
    model needs no tracing and no accelerator, so it can run beside training.
    """

    def __init__(self, behavior: str, spec: BehaviorSpec, config: Config) -> None:
        network, ppo = config.for_behavior(behavior)
        self.behavior = behavior
        self.policy = policy = Policy(spec, network, ppo.normalize_obs)
        self._weights = jax.eval_shape(lambda: policy.init(jax.random.key(0)))
        self._inputs = model_inputs(policy)
        self._noise = {
            "uniform": Noise("uniform", sum(policy.actions.branches)),
            "normal": Noise("normal", policy.actions.size),
        }
        self._outputs = functools.partial(model_outputs, policy)
        self._template = lower(self._outputs, self._weights, self._inputs, self._noise)
        self._unity = self._lower_for_unity() if config.export.profile == "unity" else None
        # On the CPU, since a GPU's float32 products are not float32.
        cpu = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
        batch = {
            name: jax.ShapeDtypeStruct((VERIFIED_ROWS, *x.shape), x.dtype) for name, x in self._inputs.items()
        }
        reference = jax.jit(lambda *args: model_outputs(policy, *args), in_shardings=cpu, out_shardings=cpu)
        self._lowered = reference.lower(self._weights, batch)
        self._reference: Any = None
        self._compiling = threading.Lock()

    @classmethod
    def of(cls, checkpoint: Checkpoint, behavior: str) -> "OnnxExporter":
        return cls(behavior, checkpoint.specs()[behavior], checkpoint.config())

    def _lower_for_unity(self) -> UnityModel:
        return UnityModel(self.policy, self._outputs, self._weights, self._noise)

    def compile(self) -> None:
        with self._compiling:  # the members of a sweep share their makers
            self._reference = self._reference or self._lowered.compile()

    def weights(self, arrays: Arrays, behavior: str | None = None) -> Weights:
        return named_arrays.from_arrays(
            self._weights, arrays, named_arrays.weights_prefix(behavior or self.behavior)
        )

    def witnessed(self, arrays: Arrays, iteration: int, field: str) -> np.ndarray:
        """One array of the checkpoint's `Witness`, as rows."""
        slots = np.asarray(arrays[named_arrays.obs_samples_prefix(self.behavior) + field])[
            : min(iteration, obs_samples.SLOTS)
        ]
        return slots.reshape(-1, *slots.shape[2:])

    def real_inputs(self, arrays: Arrays, iteration: int) -> dict[str, np.ndarray]:
        """`VERIFIED_ROWS` of what the agents met in training."""
        fields = {"action_mask": "seen.mask", "memory": "memory"}
        rows = {
            name: self.witnessed(
                arrays, iteration, fields.get(name, f"seen.obs.{named_arrays.escaped(name)}")
            )
            for name in self._inputs
        }
        return {name: x[np.arange(VERIFIED_ROWS) * len(x) // VERIFIED_ROWS] for name, x in rows.items()}

    def reference(self, weights: Weights, inputs: Arrays) -> dict[str, np.ndarray]:
        """The float32 policy's outputs."""
        self.compile()
        return {name: np.asarray(x) for name, x in self._reference(weights, inputs).items()}

    def publish(self, checkpoint: Checkpoint, arrays: Arrays, path: Path, profile: str = "default") -> float:
        """Writes the model, runs that very file, and renames it to `path` only if it acts as the policy does.

        Returns the parity error, or raises `verify.WrongModel`.
        """
        weights, inputs = self.weights(arrays), self.real_inputs(arrays, checkpoint.record["iteration"])
        unity, entries = None, self._metadata(checkpoint) | {"profile": profile}
        if profile == "unity":
            unity = self._unity = self._unity or self._lower_for_unity()
            entries["sensors"] = unity.sensors
        else:
            entries["statistics"] = self._statistics(arrays, checkpoint.record["iteration"], weights)
        with files.publishing(path) as draft:
            with draft.open("wb") as file:
                (unity.template if unity else self._template).write(file, weights)
            run, expected = Session(draft).run, self.reference(weights, inputs)
            # Unity's contract has no value and no distribution, so there is nothing of theirs to compare.
            found = expected | unity.run(run, inputs) if unity else run(inputs)
            try:
                error = verify.parity_error(
                    found,
                    expected,
                    self.policy.spec.action_space,
                    inputs.get("action_mask"),
                    output_units(self.policy, weights),
                )
            except verify.WrongModel as wrong:
                raise verify.WrongModel(
                    f"The {'Unity' if unity else 'ONNX'} model of step {checkpoint.step} was not published: "
                    f"{wrong}."
                ) from None
            with draft.open("ab") as file:
                append_metadata(file, _as_text(entries | {"parity_error": f"{error:.3g}"}))
        return error

    def _statistics(self, arrays: Arrays, iteration: int, weights: Weights) -> dict[str, Any]:
        obs, next_obs = (
            {
                name: self.witnessed(arrays, iteration, f"{field}.{named_arrays.escaped(name)}")
                for name in self.policy.actor_inputs
            }
            for field in ("seen.obs", "next_obs")
        )
        moments = {name: (np.asarray(m.mean), np.asarray(m.var)) for name, m in weights.obs_moments.items()}
        continued = self.witnessed(arrays, iteration, "continued")
        return statistics.describe(obs, next_obs, continued, self.policy.featurize.images, moments)

    def _metadata(self, checkpoint: Checkpoint) -> dict[str, Any]:
        spec = self.policy.spec
        return {
            "format": MODEL_FORMAT,
            "ppo_jax_version": __version__,
            "step": checkpoint.step,
            "behavior": self.behavior,
            "observation_space": spaces.to_json(spec.observation_space),
            "action_space": spaces.to_json(spec.action_space),
            **checkpoint.record["env"],
        }


def _as_text(entries: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in entries.items()
        if value is not None
    }
