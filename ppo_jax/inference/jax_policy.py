"""Opens a checkpoint's policy as parameters and a pure jax function."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax import spaces
from ppo_jax.errors import UsageError
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.export.interface import model_inputs, model_outputs
from ppo_jax.export.runtime import flatten_present, lacking
from ppo_jax.inference.load import ATTEMPTS, choose_behavior
from ppo_jax.policy.policy import Policy, Weights
from ppo_jax.run import checkpoints, index
from ppo_jax.run.directory import PathLike, RunDirectory, find_checkpoint, is_run
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.mirror.download import local_copy
from ppo_jax.utils import space_checks


class JaxPolicy:
    """A trained policy as parameters and a pure function. `load_jax_policy` returns one.

    Attributes:
        params: A pytree. The networks' weights are under "params", and the normalizers lie beside them.
        initial_memory: The memory at the start of an episode, `[size]`, or None if the policy has none.
        step: The number of env steps that it was trained for.
        observation_space, action_space: As in training.
    """

    def __init__(self, policy: Policy, weights: Weights, step: int) -> None:
        self.params: dict[str, Any] = jax.tree.map(jnp.asarray, weights._asdict())
        self.initial_memory = policy.initial_memory(1)[0] if policy.memory_size else None
        self.step = step
        self.observation_space, self.action_space = policy.spec.observation_space, policy.spec.action_space
        self._policy, self._inputs = policy, model_inputs(policy)
        self._obs_leaves = {
            name: leaf
            for name, leaf in spaces.leaves(self.observation_space, "obs").items()
            if name in self._inputs
        }
        self._compiled_outputs = jax.jit(self._outputs)

    def apply(
        self, params: dict[str, Any], obs: Any, action_mask: Any = None, memory: Any = None, key: Any = None
    ) -> dict[str, jax.Array]:
        """Returns the outputs of the ONNX model, by name and without a batch axis, for one observation.

        It is pure, and works under `jit`, `vmap` and `grad`. The normalizers' gradients are 0.

        Args:
            params: `self.params`, or a pytree of the same shapes.
            obs: One raw observation, nested like its space.
            action_mask: `[sum of branches]`, true where a choice is allowed.
            memory: The last step's `next_memory`. None starts an episode.
            key: A random key. Without one there are no sampled outputs.
        """
        if not isinstance(params, dict) or params.keys() != self.params.keys():
            raise UsageError("The first argument of apply is the parameters: apply(policy.params, obs).")
        inputs = self._obs_inputs(obs) | self._mask_input(action_mask) | self._memory_input(memory)
        return self._compiled_outputs(params, inputs, key)

    def _outputs(self, params: dict[str, Any], inputs: dict[str, Any], key: Any) -> dict[str, jax.Array]:
        weights = Weights(**jax.lax.stop_gradient(params))._replace(params=params["params"])
        noise, actions = None, self._policy.actions
        if key is not None:
            discrete_key, continuous_key = jax.random.split(key)
            noise = {
                "uniform": jax.random.uniform(discrete_key, (1, sum(actions.branches)), jnp.float32),
                "normal": jax.random.normal(continuous_key, (1, actions.size), jnp.float32),
            }
        # A GPU or a TPU would otherwise multiply float32 matrices at lower precision than the model does.
        with jax.default_matmul_precision("highest"):
            outputs = model_outputs(self._policy, weights, {n: x[None] for n, x in inputs.items()}, noise)
        return {name: x[0] for name, x in outputs.items()}

    def _obs_inputs(self, obs: Any) -> dict[str, Any]:
        given, inputs = dict(flatten_present(self.observation_space, obs, "obs")), {}
        for name, leaf in self._obs_leaves.items():
            if name not in given:
                raise lacking(name, self._obs_leaves)
            x, dtype = _as_array(name, given[name], self._inputs[name].shape), spaces.dtype_of(leaf)
            if isinstance(x, np.ndarray):
                if problem := space_checks.invalid_value(leaf, x, name):
                    raise UsageError(f"The policy was given {problem}.")
            elif dtype.kind != "f" and not np.can_cast(x.dtype, dtype, "same_kind"):
                raise UsageError(
                    f"{name} is {x.dtype}, and its space holds whole numbers. Give it as {dtype}."
                )
            inputs[name] = x.astype(dtype)
        return inputs

    def _mask_input(self, action_mask: Any) -> dict[str, Any]:
        if action_mask is None:
            if "action_mask" in self._inputs:
                raise UsageError("This policy was trained with action masks. Pass action_mask.")
            return {}
        if not (branches := self._policy.actions.branches):
            raise UsageError("This policy has no discrete actions to mask. Leave action_mask out.")
        mask = _as_array("action_mask", action_mask, (sum(branches),))
        if isinstance(mask, np.ndarray):
            if problem := space_checks.invalid_mask(mask):
                raise UsageError(f"The policy was given {problem}.")
        elif mask.dtype.kind not in "biu":
            raise UsageError(f"action_mask is {mask.dtype}. Give it as bool, true for each allowed choice.")
        return {"action_mask": mask.astype(bool)}

    def _memory_input(self, memory: Any) -> dict[str, Any]:
        if self.initial_memory is None:
            if memory is not None:
                raise UsageError("This policy has no memory. Leave memory out, and pass a key as key=.")
            return {}
        if memory is None:
            return {"memory": self.initial_memory}
        return {"memory": _as_array("memory", memory, self.initial_memory.shape).astype(np.float32)}


def _as_array(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    """Returns an argument as a numpy array, whose values can be checked, unless jax is tracing it."""
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value))
    array = jnp.asarray(value) if is_traced else np.asarray(value)
    if array.shape != shape:
        raise UsageError(
            f"{name} has shape {array.shape}, and apply takes {shape}. For a batch, use jax.vmap."
        )
    return array


def load_jax_policy(
    run_or_checkpoint: PathLike, step: int | str | None = None, behavior: str | None = None
) -> JaxPolicy:
    """Returns the policy of a run directory, a checkpoint's directory or a mirror's URL, in JAX.

    It needs no env, but imports a network or an encoder of the user's.

    Args:
        step: For a run: a kept checkpoint's step, "latest" (the default) or "best".
        behavior: For a run with several.
    """
    with local_copy(run_or_checkpoint) as (source, _):
        path = Path(source).expanduser()
        checkpoint, arrays = _read_checkpoint(path, step)
        exporter = OnnxExporter.from_checkpoint(
            checkpoint, choose_behavior(checkpoint.specs(), behavior, path)
        )
        exporter.check_code_unchanged(checkpoint, arrays)
    return JaxPolicy(exporter.policy, exporter.weights(arrays), checkpoint.step)


def _read_checkpoint(path: Path, step: int | str | None) -> tuple[Checkpoint, spaces.Arrays]:
    """Returns a checkpoint and its arrays. If a trainer has just pruned it, it chooses again."""
    for _ in range(ATTEMPTS - 1):
        checkpoint = _choose_checkpoint(path, step)
        try:
            return checkpoint, checkpoints.read(checkpoint)
        except Exception:  # the error depends on which file vanished under the reader
            if checkpoint.path.exists():
                raise
    checkpoint = _choose_checkpoint(path, step)
    return checkpoint, checkpoints.read(checkpoint)


def _choose_checkpoint(path: Path, step: int | str | None) -> Checkpoint:
    if path.suffix.lower() == ".onnx" and not os.path.isdir(path):
        raise UsageError(f"{path} is a model, and JAX needs a checkpoint. Give its run, or use load_policy.")
    if is_run(path) or not (path.parent.name == "checkpoints" or os.path.isfile(path / index.RECORD)):
        return RunDirectory.open(path).checkpoint("latest" if step is None else step)
    if step is not None:
        raise UsageError(f"{path} is one checkpoint. To choose a step, give its run directory.")
    return find_checkpoint(path)
