"""This module makes the `unity` profile: the policy, with the inputs and outputs that ML-Agents expects."""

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
from ppo_jax.export.lowering.convert import NoiseSpec, lower
from ppo_jax.export.lowering.template import Template
from ppo_jax.policy.policy import Policy, Weights

API_VERSION = 3
# Unity's engine lacks these. The built-in rules emit none of them, but a user's rule may.
_UNSUPPORTED_OPERATORS = {"GRU", "RNN", "If", "Loop", "Scan", "GroupNormalization", "LpNormalization"}
# For each action of the default profile, what the names of Unity's outputs start with.
_UNITY_PREFIXES = {"action": "deterministic_", "sampled_action": ""}

Arrays = Mapping[str, Any]


class UnityModel:
    """A UnityModel translates between the default profile's inputs and outputs and Unity's.

    Creating it traces the policy.

    Args:
        outputs: The default profile's outputs, as a function of the weights, the inputs and the noise.

    Attributes:
        sensors: For each of `obs_0`, `obs_1`, ..., the input of the default model that it stands for.
        template: The Unity model, ready to be written with any weights.
    """

    def __init__(
        self,
        policy: Policy,
        outputs: Callable[[Weights, Arrays, Arrays], Arrays],
        weights: Weights,
        noise: Mapping[str, NoiseSpec],
    ) -> None:
        self._policy = policy
        self.sensors = {f"obs_{i}": name for i, name in enumerate(policy.actor_inputs)}
        shapes = {sensor: self._sensor_shape(name) for sensor, name in self.sensors.items()}
        if policy.actions.branches:
            shapes["action_masks"] = (sum(policy.actions.branches),)
        if policy.memory_size:
            shapes["recurrent_in"] = (1, policy.memory_size)

        def model(weights: Weights, inputs: Arrays, noise: Arrays) -> Arrays:
            return self._outputs_for_unity(outputs(weights, self._inputs_from_unity(weights, inputs), noise))

        inputs = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
        self.template = lower(model, weights, inputs, noise)
        _check_operators(self.template, weights)

    def _sensor_shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape that Unity gives an input: `[channels, height, width]`, or a flat vector."""
        if image := self._policy.featurize.images.get(name):
            return (math.prod(image.per_channel), *image.sides)
        return (math.prod(self._policy.featurize.leaves[name].shape or ()),)

    def _is_camera(self, name: str) -> bool:
        """Returns whether Unity gives this input's bytes as floats from 0 to 1."""
        leaf = self._policy.featurize.leaves[name]
        is_bytes = isinstance(leaf, Box) and leaf.dtype == np.uint8 and bool((leaf.high == 255).all())
        return is_bytes and name in self._policy.featurize.images

    def _inputs_from_unity(self, weights: Weights, unity_inputs: Arrays) -> Arrays:
        """Converts Unity's inputs to the default profile's, inside the graph.

        Nothing becomes uint8, since Unity's engine has no such tensors.
        """
        featurize, inputs = self._policy.featurize, {}
        for sensor, name in self.sensors.items():
            x, leaf = unity_inputs[sensor], featurize.leaves[name]
            if image := featurize.images.get(name):
                channels = (*image.shape[: image.height_axis], *image.shape[image.height_axis + 2 :])
                x = x.reshape(x.shape[0], *channels, *image.sides)
                x = jnp.moveaxis(x, (-2, -1), (image.height_axis + 1, image.height_axis + 2))
            x = x.reshape(x.shape[0], *(leaf.shape or ()))
            # Without a normalizer the networks divide bytes by 255 themselves, and take floats as they are.
            if self._is_camera(name) and name in weights.obs_moments:
                x = x * 255
            inputs[name] = x if isinstance(leaf, Box) else jnp.round(x).astype(jnp.int32)
        if "action_masks" in unity_inputs:
            inputs["action_mask"] = unity_inputs["action_masks"] > 0.5
        if "recurrent_in" in unity_inputs:
            inputs["memory"] = unity_inputs["recurrent_in"].reshape(-1, self._policy.memory_size)
        return inputs

    def _outputs_for_unity(self, outputs: Arrays) -> Arrays:
        """Converts the default profile's outputs to Unity's, inside the graph."""
        policy, actions = self._policy, self._policy.actions
        unity_outputs: dict[str, Any] = {
            "version_number": jnp.float32([API_VERSION]),
            "memory_size": jnp.float32([policy.memory_size]),
        }
        for action_name, unity_prefix in _UNITY_PREFIXES.items():
            parts: dict[str, list[jax.Array]] = {}
            for name, leaf in spaces.leaves(policy.spec.action_space, action_name).items():
                flat = outputs[name].reshape(outputs[name].shape[0], math.prod(leaf.shape or ()))
                if isinstance(leaf, Box):
                    parts.setdefault("continuous", []).append(flat)
                else:
                    parts.setdefault("discrete", []).append(flat - spaces.choices(leaf)[1])
            unity_outputs |= {
                f"{unity_prefix}{kind}_actions": jnp.concatenate(xs, 1) for kind, xs in parts.items()
            }
        if actions.size:
            unity_outputs["continuous_action_output_shape"] = jnp.float32([actions.size])
        if actions.branches:
            unity_outputs["discrete_action_output_shape"] = jnp.float32([actions.branches])
        if policy.memory_size:
            unity_outputs["recurrent_out"] = outputs["next_memory"].reshape(-1, 1, policy.memory_size)
        return unity_outputs

    def run(self, session: Callable[[Arrays], Arrays], inputs: Arrays) -> dict[str, np.ndarray]:
        """Runs a Unity model on the default profile's inputs, and returns that profile's actions and memory.

        This converts in numpy, outside the graph, so that the file is verified in the same way as a default
        one.
        """
        policy, unity_inputs = self._policy, {}
        rows = len(next(iter(inputs.values())))
        for sensor, name in self.sensors.items():
            x = inputs[name].astype(np.float32) / (255 if self._is_camera(name) else 1)
            if image := policy.featurize.images.get(name):
                x = np.moveaxis(x, (image.height_axis + 1, image.height_axis + 2), (-2, -1))
            unity_inputs[sensor] = x.reshape(rows, *self._sensor_shape(name))
        unity_inputs["action_masks"] = inputs.get(
            "action_mask", np.ones((rows, sum(policy.actions.branches)))
        )
        if policy.memory_size:
            unity_inputs["recurrent_in"] = inputs["memory"][:, None]
        unity_outputs = session(unity_inputs)

        outputs = {"next_memory": unity_outputs["recurrent_out"][:, 0]} if policy.memory_size else {}
        for action_name, unity_prefix in _UNITY_PREFIXES.items():
            offsets = {"continuous": 0, "discrete": 0}
            for name, leaf in spaces.leaves(policy.spec.action_space, action_name).items():
                kind = "continuous" if isinstance(leaf, Box) else "discrete"
                width = math.prod(leaf.shape or ())
                flat = unity_outputs[f"{unity_prefix}{kind}_actions"][
                    :, offsets[kind] : offsets[kind] + width
                ]
                offsets[kind] += width
                flat = flat if isinstance(leaf, Box) else flat + spaces.choices(leaf)[1]
                outputs[name] = flat.reshape(rows, *(leaf.shape or ()))
        return outputs


def _check_operators(template: Template, weights: Weights) -> None:
    file = io.BytesIO()
    template.write(file, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), weights))
    used = {node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node}
    if unsupported := sorted(used & _UNSUPPORTED_OPERATORS):
        raise UsageError(
            f"The model uses the operator {unsupported[0]}, which Unity's Inference Engine lacks. "
            "Write the ONNX rule that adds it with other operators, or use the default profile."
        )
