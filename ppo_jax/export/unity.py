"""The `unity` profile: the same policy behind the inputs and outputs that ML-Agents' loader asks for."""

import io
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.errors import UsageError
from ppo_jax.export.lowering.convert import Noise, lower
from ppo_jax.export.lowering.template import Template
from ppo_jax.policy.policy import Policy, Weights

API_VERSION = 3
# The built-in rules make none of these, but a user's rule may.
_ABSENT_OPERATORS = {"GRU", "RNN", "If", "Loop", "Scan", "GroupNormalization", "LpNormalization"}
_ACTIONS = {"action": "deterministic_", "sampled_action": ""}  # our name -> the start of theirs

Arrays = Mapping[str, Any]


class UnityModel:
    """Translates between the two contracts. Creating it traces the policy.

    Attributes:
        sensors: For each of `obs_0`, `obs_1`, ..., the input of the default model that it stands for.
    """

    def __init__(
        self,
        policy: Policy,
        outputs: Callable[[Weights, Arrays, Arrays], Arrays],
        weights: Weights,
        noise: Mapping[str, Noise],
    ) -> None:
        """`outputs` is the default contract, as a function of weights, inputs and noise."""
        self._policy = policy
        self.sensors = {f"obs_{i}": name for i, name in enumerate(policy.actor_inputs)}
        shapes = {sensor: self._sensor_shape(name) for sensor, name in self.sensors.items()}
        if policy.actions.branches:
            shapes["action_masks"] = (sum(policy.actions.branches),)
        if policy.memory_size:
            shapes["recurrent_in"] = (1, policy.memory_size)

        def model(weights: Weights, inputs: Arrays, noise: Arrays) -> Arrays:
            return self._their_outputs(outputs(weights, self._our_inputs(weights, inputs), noise))

        inputs = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
        self.template = lower(model, weights, inputs, noise)
        _check_operators(self.template, weights)

    def _sensor_shape(self, name: str) -> tuple[int, ...]:
        if image := self._policy.featurize.images.get(name):
            return (math.prod(image.per_channel), *image.sides)
        return (math.prod(self._policy.featurize.leaves[name].shape or ()),)

    def _is_camera(self, name: str) -> bool:
        """Whether Unity gives this input's bytes as floats from 0 to 1."""
        leaf = self._policy.featurize.leaves[name]
        is_bytes = isinstance(leaf, Box) and leaf.dtype == np.uint8 and bool((leaf.high == 255).all())
        return is_bytes and name in self._policy.featurize.images

    # Inside the graph.

    def _our_inputs(self, weights: Weights, theirs: Arrays) -> Arrays:
        """Nothing becomes uint8, since Unity's engine has no such tensors."""
        featurize, ours = self._policy.featurize, {}
        for sensor, name in self.sensors.items():
            x, leaf = theirs[sensor], featurize.leaves[name]
            if image := featurize.images.get(name):
                channels = (*image.shape[: image.top], *image.shape[image.top + 2 :])
                x = x.reshape(x.shape[0], *channels, *image.sides)
                x = jnp.moveaxis(x, (-2, -1), (image.top + 1, image.top + 2))
            x = x.reshape(x.shape[0], *(leaf.shape or ()))
            # Without a normalizer the networks divide bytes by 255 themselves, and take floats as they are.
            if self._is_camera(name) and name in weights.obs_moments:
                x = x * 255
            ours[name] = x if isinstance(leaf, Box) else jnp.round(x).astype(jnp.int32)
        if "action_masks" in theirs:
            ours["action_mask"] = theirs["action_masks"] > 0.5
        if "recurrent_in" in theirs:
            ours["memory"] = theirs["recurrent_in"].reshape(-1, self._policy.memory_size)
        return ours

    def _their_outputs(self, ours: Arrays) -> Arrays:
        policy, actions = self._policy, self._policy.actions
        theirs: dict[str, Any] = {
            "version_number": jnp.float32([API_VERSION]),
            "memory_size": jnp.float32([policy.memory_size]),
        }
        for prefix, start in _ACTIONS.items():
            parts: dict[str, list[jax.Array]] = {}
            for name, leaf in spaces.leaves(policy.spec.action_space, prefix).items():
                flat = ours[name].reshape(ours[name].shape[0], math.prod(leaf.shape or ()))
                if isinstance(leaf, Box):
                    parts.setdefault("continuous", []).append(flat)
                else:
                    parts.setdefault("discrete", []).append(flat - spaces.choices(leaf)[1])
            theirs |= {f"{start}{kind}_actions": jnp.concatenate(xs, 1) for kind, xs in parts.items()}
        if actions.size:
            theirs["continuous_action_output_shape"] = jnp.float32([actions.size])
        if actions.branches:
            theirs["discrete_action_output_shape"] = jnp.float32([actions.branches])
        if policy.memory_size:
            theirs["recurrent_out"] = ours["next_memory"].reshape(-1, 1, policy.memory_size)
        return theirs

    # Around the file, to verify it as the default model is.

    def run(self, session: Callable[[Arrays], Arrays], inputs: Arrays) -> dict[str, np.ndarray]:
        """The default model's actions and memory for its `inputs`, from a Unity model."""
        policy, theirs = self._policy, {}
        rows = len(next(iter(inputs.values())))
        for sensor, name in self.sensors.items():
            x = inputs[name].astype(np.float32) / (255 if self._is_camera(name) else 1)
            if image := policy.featurize.images.get(name):
                x = np.moveaxis(x, (image.top + 1, image.top + 2), (-2, -1))
            theirs[sensor] = x.reshape(rows, *self._sensor_shape(name))
        theirs["action_masks"] = inputs.get("action_mask", np.ones((rows, sum(policy.actions.branches))))
        if policy.memory_size:
            theirs["recurrent_in"] = inputs["memory"][:, None]
        found = session(theirs)

        ours = {"next_memory": found["recurrent_out"][:, 0]} if policy.memory_size else {}
        for prefix, start in _ACTIONS.items():
            used = {"continuous": 0, "discrete": 0}
            for name, leaf in spaces.leaves(policy.spec.action_space, prefix).items():
                kind, width = (
                    "continuous" if isinstance(leaf, Box) else "discrete",
                    math.prod(leaf.shape or ()),
                )
                flat = found[f"{start}{kind}_actions"][:, used[kind] : used[kind] + width]
                used[kind] += width
                flat = flat if isinstance(leaf, Box) else flat + spaces.choices(leaf)[1]
                ours[name] = flat.reshape(rows, *(leaf.shape or ()))
        return ours


def _check_operators(template: Template, weights: Weights) -> None:
    file = io.BytesIO()
    template.write(file, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), weights))
    used = {node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node}
    if absent := sorted(used & _ABSENT_OPERATORS):
        raise UsageError(
            f"The model uses the operator {absent[0]}, which Unity's Inference Engine lacks. "
            "Write the ONNX rule that adds it with other operators, or use the default profile."
        )
