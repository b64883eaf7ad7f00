"""Runs an exported model with onnxruntime. It does not import jax."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from ppo_jax import spaces
from ppo_jax.errors import UsageError
from ppo_jax.export.variant import Variant
from ppo_jax.spaces import in_space
from ppo_jax.utils import space_checks
from ppo_jax.utils.console import warn
from ppo_jax.utils.foreign_files import refuse_foreign_model

MODEL_FORMAT = 1  # the newest version of the metadata entry `format` that can be read

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(int64)": np.int64,
    "tensor(uint8)": np.uint8,
    "tensor(bool)": np.bool_,
}


class Session:
    """Runs an ONNX graph on named arrays. It uses one thread, to leave the cores to training.

    Attributes:
        inputs: By name, each input's shape without the batch axis, and its dtype.
    """

    def __init__(self, model: Path | bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # errors are raised
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self.inputs = {x.name: (tuple(x.shape[1:]), _DTYPES.get(x.type)) for x in self._session.get_inputs()}
        self.outputs = [x.name for x in self._session.get_outputs()]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        feed = {name: np.asarray(inputs[name], dtype) for name, (_, dtype) in self.inputs.items()}
        return dict(zip(self.outputs, self._session.run(None, feed), strict=True))


class _InputCheck:
    """Names the values of one observation input that do not fit its leaf.

    Right values cost two comparisons, and bytes for a full range of bytes cost none.
    """

    def __init__(self, leaf: spaces.Leaf, name: str) -> None:
        self._leaf, self._name, self._has_warned = leaf, name, False
        self._holds_floats = spaces.dtype_of(leaf).kind == "f"
        self._low, self._high = (
            np.clip(bound.astype(float), -_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32)
            if self._holds_floats
            else bound
            for bound in space_checks.bounds(leaf)
        )
        self._takes_any_byte = bool((self._low <= 0).all() and (self._high >= 255).all())

    def check(self, values: np.ndarray) -> None:
        """Raises for a value that the leaf cannot hold, and warns once of one that is past its bounds."""
        if self._takes_any_byte and values.dtype == np.uint8:
            return
        is_right_kind = values.dtype.kind in ("biuf" if self._holds_floats else "biu")
        if is_right_kind and ((values >= self._low) & (values <= self._high)).all():
            return
        self._refuse_invalid(values)
        if not self._has_warned and (problem := space_checks.out_of_bounds(self._leaf, values, self._name)):
            self._has_warned = True
            warn(f"The policy was given {problem}, or check how the value is computed.")

    def check_cast(self, values: np.ndarray) -> None:
        """Raises only for floats that the cast to an integer input would change."""
        if values.dtype.kind == "f" and not self._holds_floats:
            self._refuse_invalid(values)

    def _refuse_invalid(self, values: np.ndarray) -> None:
        if problem := space_checks.invalid_value(self._leaf, values, self._name):
            raise UsageError(f"The policy was given {problem}.")


class OnnxPolicy:
    """An exported model that chooses actions. `load_policy` returns one.

    It takes one observation as the env gives it, or a batch of them. A recurrent model keeps its memory
    between calls, until `reset`.

    Attributes:
        step: The number of env steps that it was trained for.
        sample: Whether it samples its actions by default, as it did in its run's evaluations.
        observation_space, action_space: As in training.
        inputs: The shape of each of the model's inputs, without its batch axis.
        metadata: The file's metadata, as text. docs/onnx.md lists the keys.
    """

    def __init__(self, model: bytes, name: object) -> None:
        try:
            self._session = Session(model)
        except Exception as error:  # onnxruntime's errors share no base class
            refuse_foreign_model(model, name)
            raise UsageError(f"{name} is not an ONNX model, or is damaged: {error}") from None
        self.metadata = dict(self._session.metadata)
        if (profile := self.metadata.get("profile")) in ("unity", "godot"):
            raise UsageError(
                f"{name} is a model for {profile.title()}. Give its run, or a model of the default profile."
            )
        try:
            if int(self.metadata["format"]) > MODEL_FORMAT:
                raise UsageError(f"{name} has a newer format than this ppo_jax reads. Upgrade ppo-jax.")
            self.step = int(self.metadata["step"])
            self.observation_space = spaces.from_json(json.loads(self.metadata["observation_space"]))
            self.action_space = spaces.from_json(json.loads(self.metadata["action_space"]))
        except UsageError:
            raise
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"{name} lacks ppo_jax's metadata. Give a model that it exported.") from None
        self.sample = self.metadata.get("sample") == "true"
        self.inputs = {name: shape for name, (shape, _) in self._session.inputs.items()}
        self._memory: np.ndarray | None = None
        self._action_leaves = spaces.leaves(self.action_space, "action")
        self._checks = {
            name: _InputCheck(leaf, name)
            for name, leaf in spaces.leaves(self.observation_space, "obs").items()
            if name in self.inputs
        }
        self._has_warned_of_mask = False

    def __call__(self, obs: Any, action_mask: Any = None, sample: bool | None = None) -> Any:
        """Returns an action drawn as in training, or the most likely one. None takes `self.sample`."""
        prefix = "sampled_" if will_sample(self, sample) else ""
        outputs = self.outputs(obs, action_mask)
        leaves = {name: in_space(leaf, outputs[prefix + name]) for name, leaf in self._action_leaves.items()}
        return spaces.unflatten(self.action_space, leaves, "action")

    def outputs(self, obs: Any, action_mask: Any = None) -> dict[str, np.ndarray]:
        """Returns every output of the model, by name. A recurrent model's memory advances by one step."""
        inputs, unbatched = self._batched_inputs(obs, action_mask)
        for name, input_check in self._checks.items():
            input_check.check(inputs[name])
        if "action_mask" in inputs:
            if problem := space_checks.invalid_mask(inputs["action_mask"]):
                raise UsageError(f"The policy was given {problem}.")
        elif action_mask is not None and not self._has_warned_of_mask and not np.all(action_mask):
            self._has_warned_of_mask = True
            warn("This model was trained without action masks, so it may choose what action_mask forbids.")
        outputs = self._run(inputs)
        return {name: array[0] for name, array in outputs.items()} if unbatched else outputs

    def _batched_inputs(self, obs: Any, action_mask: Any) -> tuple[dict[str, np.ndarray], bool]:
        """Returns the inputs `[batch, ...]` in their own dtypes, and whether they came without that axis."""
        shapes = self.inputs
        inputs = dict(flatten_present(self.observation_space, obs, "obs"))
        if "action_mask" in shapes:
            if action_mask is None:
                raise UsageError("This model was trained with action masks. Pass action_mask.")
            inputs["action_mask"] = action_mask
        required = [name for name in shapes if name != "memory"]
        if missing := [name for name in required if name not in inputs]:
            raise lacking(missing[0], self._checks)
        inputs = {name: np.asarray(inputs[name]) for name in required}
        unbatched = inputs[required[0]].ndim == len(shapes[required[0]])
        batch = () if unbatched else inputs[required[0]].shape[:1]
        for name, array in inputs.items():
            if array.shape != (*batch, *shapes[name]):
                raise UsageError(
                    f"{name} has shape {array.shape}. The model takes {shapes[name]}, or a batch of them."
                )
        return {name: array[None] if unbatched else array for name, array in inputs.items()}, unbatched

    def _run(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if "memory" in self.inputs:
            inputs["memory"] = self._memory_for(len(next(iter(inputs.values()))))
        outputs = self._session.run(inputs)
        self._memory = outputs.get("next_memory")
        return outputs

    def reset(self, ended: Any = None) -> None:
        """Clears a recurrent model's memory for a new episode: all of it, or the rows where `ended`."""
        if ended is None or self._memory is None:
            self._memory = None
        else:
            self._memory = np.where(np.reshape(ended, (-1, 1)), np.float32(0), self._memory)

    def check_fit(self, env: Any) -> None:
        """Raises `UsageError` unless the model has the env's shapes and choices. Bounds may differ."""
        for name, model_space, env_space in (
            ("obs", self.observation_space, env.observation_space),
            ("action", self.action_space, env.action_space),
        ):
            model_shapes, env_shapes = (
                {path: leaf.shape for path, leaf in spaces.leaves(space, name).items()}
                for space in (model_space, env_space)
            )
            has_same_choices = spaces.choice_ranges(model_space) == spaces.choice_ranges(env_space)
            if model_shapes != env_shapes or not has_same_choices:
                raise UsageError(
                    f"The model's {name} space is {model_space}, and the env's is {env_space}. Check --env."
                )

    def _memory_for(self, batch: int) -> np.ndarray:
        if self._memory is None:
            return np.zeros((batch, *self._session.inputs["memory"][0]), np.float32)
        if len(self._memory) != batch:
            raise UsageError(
                f"The model remembers {len(self._memory)} envs, not {batch}. Call reset() first."
            )
        return self._memory


def will_sample(policy: OnnxPolicy, sample: bool | None) -> bool:
    """Returns whether a policy samples when it is asked with `sample`. Raises if it is to, and cannot."""
    if sample and Variant.from_metadata(policy.metadata).deterministic:
        raise UsageError(
            "This model was exported with --deterministic, so it cannot sample. Take its most likely "
            "actions, or give its run or a model exported without that flag."
        )
    return policy.sample if sample is None else sample


def outputs_with_memory(
    policy: OnnxPolicy, obs: Any, action_mask: Any, memory: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns `policy.outputs` for a batch of an env's agents, whose memory the caller keeps."""
    inputs, _ = policy._batched_inputs(obs, action_mask)
    for name, input_check in policy._checks.items():
        input_check.check_cast(inputs[name])
    return policy._session.run(inputs | {"memory": memory})


def lacking(name: str, taken: Iterable[str]) -> UsageError:
    """Returns the error for an observation without a leaf. `taken` leaves out what only the critic saw."""
    keys = ", ".join(leaf.removeprefix("obs.") for leaf in taken)
    return UsageError(f"The observation lacks {name}. Nest it as the env does, with these parts: {keys}.")


def flatten_present(space: Any, value: Any, name: str) -> list[tuple[str, Any]]:
    """Returns the named leaves of `value` as `spaces.flatten` does, but critic-only parts may be absent."""
    if isinstance(space, spaces.Leaf):
        return [(name, value)]
    parts = value if isinstance(value, Mapping) else dict(enumerate(value))
    keys = space.spaces if isinstance(space.spaces, Mapping) else range(len(space.spaces))
    return [
        leaf
        for key in keys
        if key in parts
        for leaf in flatten_present(space[key], parts[key], f"{name}.{key}")
    ]
