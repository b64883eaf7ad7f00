"""Makes the `unity` profile: the policy, with the inputs and outputs that ML-Agents expects."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.envs import unity_package
from ppo_jax.errors import UsageError
from ppo_jax.export import barracuda
from ppo_jax.export.interface import Tensors
from ppo_jax.export.lowering.convert import NoiseSpec, lower
from ppo_jax.policy.policy import Policy, Weights
from ppo_jax.policy.preprocessing import flattened, is_bytes

API_VERSION = 3
# The operators of opset 15 that the manual of Unity's Inference Engine lists as supported.
_OPERATORS = """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization
Bernoulli Cast CastLike Ceil Celu Clip Compress Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh
CumSum DepthToSpace Div Dropout Einsum Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND
Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual HardSigmoid HardSwish Hardmax Identity
InstanceNormalization IsInf IsNaN LRN LSTM LeakyRelu Less LessOrEqual Log LogSoftmax MatMul Max MaxPool Mean
Min Mod Mul Multinomial Neg NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow RandomNormal
RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum
ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize
RoiAlign Round ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice Softmax Softplus
Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze
Where Xor"""
# The engine ignores these attributes, so a model is right there only if they have these default values.
_IGNORED_ATTRIBUTES: dict[str, dict[str, float | None]] = {
    "AveragePool": {"ceil_mode": 0, "count_include_pad": 0},
    "BatchNormalization": {"training_mode": 0},
    "Constant": {"sparse_value": None, "value_string": None, "value_strings": None},
    "ConvTranspose": {"output_shape": None},
    "MaxPool": {"ceil_mode": 0, "dilations": 1, "storage_order": 0},
    "Resize": {"cubic_coeff_a": -0.75, "exclude_outside": 0, "extrapolation_value": 0},
}
# What the names of an action start with in the default profile, and in Unity's.
_PREFIXES = (("", "deterministic_"), ("sampled_", ""))
_COLOURS = 3  # 0.1.0 read a grid sensor of one channel as the mean of its red and two empty colours


class UnityModel:
    """Translates between the default profile's inputs and outputs and Unity's.

    Creating it traces the policy.

    Args:
        outputs: The default profile's outputs, as a function of the weights, the inputs and the noise.
        from_game: Whether the leaves of the observation are a Unity game's own sensors. The model then takes
            each of them in its own shape, also those that the actor does not read.
        package: The version of com.unity.ml-agents that will run the model. By default, 3 or later.
        misread: By leaf, how the policy's values differed from the game's, as `Sensor.misreading` says.
        sample: Whether the outputs that an agent follows by default are sampled. Otherwise they repeat the
            deterministic ones.

    Attributes:
        sensors: For each of `obs_0`, `obs_1`, ..., the input of the default model that it stands for.
        template: The Unity model, ready to be written with any weights.
    """

    def __init__(
        self,
        policy: Policy,
        outputs: Callable[[Weights, Tensors, Tensors], Tensors],
        weights: Weights,
        noise: Mapping[str, NoiseSpec],
        from_game: bool = False,
        package: str | None = None,
        misread: Mapping[str, str] = {},
        sample: bool = True,
    ) -> None:
        self._policy, self._from_game, self._misread = policy, from_game, misread
        self._for_barracuda = unity_package.has_barracuda(package or "")
        if self._for_barracuda:
            barracuda.check_policy(policy, str(package))
        if "unknown" in misread.values():
            raise UsageError(
                "This run learned from images in the order in which they were sent, and the version "
                f"{package} of com.unity.ml-agents does not tell that order, which a model for the game "
                "needs. Add --allow-changes and env.kwargs.pixel_order=interleaved for the released 4.0.0, "
                f"or =planar for {unity_package.PLANAR_CHECKOUT}."
            )
        names = policy.featurize.leaves if from_game else policy.actor_inputs
        self.sensors = {f"obs_{i}": name for i, name in enumerate(names)}
        shapes = {sensor: self._sensor_shape(name) for sensor, name in self.sensors.items()}
        if policy.actions.branches:
            shapes["action_masks"] = (sum(policy.actions.branches),)
        if policy.memory_size:
            shapes["recurrent_in"] = (1, policy.memory_size + 1)

        def model(weights: Weights, inputs: Tensors, noise: Tensors) -> Tensors:
            results = dict(outputs(weights, self._inputs_from_unity(inputs), noise))
            if not sample:
                results |= {f"sampled_{name}": results[name] for name in policy.actions.leaves}
            memory = (
                {"recurrent_out": self._kept(results["next_memory"], inputs)} if policy.memory_size else {}
            )
            return {**self._outputs_for_unity(results), **memory}

        inputs = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
        self.template = lower(
            model, weights, inputs, noise, rewrite=barracuda.rewrite if self._for_barracuda else None
        )
        _check_nodes(self.template.graph.node)

    def _sensor_shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape that Unity gives an input: an image's, a buffer sensor's or a vector's."""
        if self._from_game or name in self._policy.featurize.entities:
            return self._policy.featurize.leaves[name].shape or ()
        if image := self._policy.featurize.images.get(name):
            return (math.prod(image.per_channel), *image.sides)
        return (math.prod(self._policy.featurize.leaves[name].shape or ()),)

    def _is_camera(self, name: str) -> bool:
        """Returns whether Unity gives this input's bytes as floats from 0 to 1."""
        featurize = self._policy.featurize
        return is_bytes(featurize.leaves[name]) and (self._from_game or name in featurize.images)

    def _order(self, name: str) -> tuple[int, ...]:
        """Returns the order of an input's axes in which its values are the policy's, or () for their own."""
        if self._misread.get(name) == "interleaved":
            return 2, 3, 1
        # ML-Agents 2 writes a buffer sensor straight into Barracuda's tensor, whose first axis lies last.
        return (2, 1) if self._for_barracuda and len(self._sensor_shape(name)) == 2 else ()

    def _inputs_from_unity(self, unity_inputs: Tensors) -> Tensors:
        """Converts Unity's inputs to the default profile's, inside the graph.

        Nothing becomes uint8, since Unity's engine has no such tensors.
        """
        featurize, inputs = self._policy.featurize, {}
        for sensor, name in self.sensors.items():
            x, leaf = unity_inputs[sensor], featurize.leaves[name]
            if order := self._order(name):
                x = x.transpose(0, *order)
            if self._misread.get(name) == "dimmed":
                x = x / _COLOURS
            if (image := featurize.images.get(name)) and not self._from_game:
                channels = (*image.shape[: image.height_axis], *image.shape[image.height_axis + 2 :])
                x = x.reshape(x.shape[0], *channels, *image.sides)
                x = jnp.moveaxis(x, (-2, -1), (image.height_axis + 1, image.height_axis + 2))
            x = x.reshape(x.shape[0], *(leaf.shape or ()))
            # The networks divide those images by 255 themselves, and take floats as they are.
            if self._is_camera(name) and name not in featurize.uint8_images:
                x = x * 255
            inputs[name] = x if isinstance(leaf, Box) else jnp.round(x).astype(jnp.int32)
        if "action_masks" in unity_inputs:
            inputs["action_mask"] = unity_inputs["action_masks"] > 0.5
        if "recurrent_in" in unity_inputs:
            inputs["memory"] = flattened(unity_inputs["recurrent_in"])[:, :-1]
        return inputs

    def _kept(self, memory: jax.Array, unity_inputs: Tensors) -> jax.Array:
        """Returns the memory that Unity keeps for an agent, `[batch, 1, memory size + 1]`.

        Unity also runs the model for an agent that is done, with zeros for its sensors and its memory, and
        starts the next episode from the result. So that is zeros. The last column is always 1, which tells
        such a run from a step whose sensors happen to be zero.
        """
        has_memory = flattened(unity_inputs["recurrent_in"])[:, -1:]
        seen = [jnp.abs(flattened(unity_inputs[sensor])).max(1, keepdims=True) for sensor in self.sensors]
        is_playing = sum(seen, has_memory) > 0
        return jnp.concatenate([jnp.where(is_playing, memory, 0), jnp.ones_like(has_memory)], 1)[:, None]

    def _outputs_for_unity(self, outputs: Tensors) -> Tensors:
        """Converts the default profile's outputs to Unity's, inside the graph."""
        policy, actions = self._policy, self._policy.actions
        unity_outputs: dict[str, Any] = {
            "version_number": jnp.float32([API_VERSION]),
            "memory_size": jnp.float32([policy.memory_size and policy.memory_size + 1]),
        }
        for prefix, unity_prefix in _PREFIXES:
            parts: dict[str, list[jax.Array]] = {}
            for name, leaf in actions.leaves.items():
                flat = flattened(outputs[prefix + name])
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
        return unity_outputs

    def run(self, session: Callable[[Tensors], Tensors], inputs: Tensors) -> dict[str, np.ndarray]:
        """Runs a Unity model on the default profile's inputs, and returns that profile's actions and memory.

        This converts in numpy, outside the graph, so that the file is verified in the same way as a default
        one.
        """
        policy, unity_inputs = self._policy, {}
        rows = len(next(iter(inputs.values())))
        for sensor, name in self.sensors.items():
            x = inputs.get(name, np.zeros((rows, *self._sensor_shape(name))))  # absent if for the critic
            x = x.astype(np.float32) / (255 if self._is_camera(name) else 1)
            if (image := policy.featurize.images.get(name)) and not self._from_game:
                x = np.moveaxis(x, (image.height_axis + 1, image.height_axis + 2), (-2, -1))
            shape = (rows, *self._sensor_shape(name))
            if order := self._order(name):
                x = x.reshape(rows, *(shape[axis] for axis in order)).transpose(np.argsort([0, *order]))
            unity_inputs[sensor] = x.reshape(shape) * (_COLOURS if self._misread.get(name) == "dimmed" else 1)
        unity_inputs["action_masks"] = inputs.get(
            "action_mask", np.ones((rows, sum(policy.actions.branches)))
        )
        if policy.memory_size:
            unity_inputs["recurrent_in"] = np.hstack([inputs["memory"], np.ones((rows, 1))])[:, None]
        unity_outputs = session(unity_inputs)

        outputs = {"next_memory": unity_outputs["recurrent_out"][:, 0, :-1]} if policy.memory_size else {}
        for prefix, unity_prefix in _PREFIXES:
            discrete = unity_outputs.get(f"{unity_prefix}discrete_actions")
            continuous = unity_outputs.get(f"{unity_prefix}continuous_actions")
            outputs |= {prefix + name: x for name, x in policy.actions.by_leaf(discrete, continuous).items()}
        return outputs


def _check_nodes(nodes: Iterable[onnx.NodeProto]) -> None:
    """Refuses a graph that Unity would not load, or would compute differently from onnxruntime."""
    operators = set(_OPERATORS.split())
    for node in nodes:
        if node.op_type not in operators:
            raise UsageError(
                f"The model uses the operator {node.op_type}, which Unity's Inference Engine lacks. "
                "Write the ONNX rule that adds it with other operators, or use the default profile."
            )
        attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        is_padded = any(attributes.get("pads", ())) or attributes.get("auto_pad", b"").startswith(b"SAME")
        if not is_padded:
            attributes.pop("count_include_pad", None)  # which then has no effect
        for name, default in _IGNORED_ATTRIBUTES.get(node.op_type, {}).items():
            if name in attributes and any(value != default for value in np.ravel(attributes[name])):
                way_out = (
                    "Pad the input with jnp.pad and pool without padding"
                    if name == "count_include_pad"
                    else "Write the ONNX rule without it"
                )
                raise UsageError(
                    f"The model uses {node.op_type} with {name}, which Unity's Inference Engine ignores, so "
                    f"the agent would act differently there. {way_out}, or use the default profile."
                )
