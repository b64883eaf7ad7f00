"""Writes a checkpoint's ONNX model, and verifies it before it is published."""

import dataclasses
import functools
import io
import json
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ppo_jax import spaces
from ppo_jax.config.schema import Config, ExportConfig
from ppo_jax.envs.identity.code import Code
from ppo_jax.envs.sharing import shared_metadata
from ppo_jax.errors import UsageError
from ppo_jax.export import quantization, rounding, statistics, verify
from ppo_jax.export.godot import GodotModel
from ppo_jax.export.interface import (
    Tensors,
    forward_on_sorted_lists,
    model_inputs,
    model_outputs,
    output_units,
)
from ppo_jax.export.lean import lean_outputs
from ppo_jax.export.lowering.convert import NoiseSpec, lower
from ppo_jax.export.lowering.template import Template, append_metadata
from ppo_jax.export.runtime import MODEL_FORMAT, OnnxPolicy, Session
from ppo_jax.export.samples import Samples
from ppo_jax.export.unity import UnityModel
from ppo_jax.export.variant import FULL, Variant
from ppo_jax.policy.policy import Policy, Weights
from ppo_jax.run import named_arrays
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.spaces import Arrays, BehaviorSpec
from ppo_jax.utils import files, imports
from ppo_jax.utils.kept import NOTHING_KEPT, Kept
from ppo_jax.version import __version__

VERIFIED_ROWS = 256  # observations that each model is run on before it is published
ENGINE_PROFILES = ("unity", "godot")

RunModel = Callable[[Tensors], dict[str, np.ndarray]]


class OnnxExporter:
    """Makes one behavior's ONNX models from checkpoints.

    Creating it traces the policy, and fails for one that cannot be lowered. After `compile`, making a model
    needs no tracing and no accelerator, so it can run beside training. The policy is traced again only
    for an engine's model in the other way of acting, and to measure the rounding of one that misses the plain
    tolerance.

    Args:
        variant: The form of its models. The engines' profiles can only be lean.
        kept: What earlier starts have traced for this spec and config. Every model is verified all the same.
        env: The env's metadata, which says what a Unity game needs of its models.

    Attributes:
        outputs: What its models compute, as a jax function of float32 weights, the inputs and any noise.
    """

    def __init__(
        self,
        behavior: str,
        spec: BehaviorSpec,
        config: Config,
        variant: Variant = FULL,
        kept: Kept = NOTHING_KEPT,
        env: Mapping[str, Any] = {},
    ) -> None:
        self.behavior, self._variant = behavior, variant
        self.policy = policy = Policy.of(config, behavior, spec)
        kept = kept.under(behavior, variant)
        self.weight_shapes = kept.value("weight-shapes", policy.weight_shapes)
        self._inputs = model_inputs(policy)
        self._noise = {
            "uniform": NoiseSpec("uniform", sum(policy.actions.branches)),
            "normal": NoiseSpec("normal", policy.actions.size),
        }
        self.outputs = functools.partial(lean_outputs if variant.lean else model_outputs, policy)
        self._template = kept.value("onnx-graph", self._lower)
        self._has_unity_sensors = str(config.env.id).startswith("unity:")
        self._unity_game = env.get("unity_package"), env.get("misread_sensors", {}).get(behavior, {})
        self._engine_models: dict[tuple[str, bool], UnityModel | GodotModel] = {}
        self._engine_model(config.export.profile)
        # The reference runs on the CPU, since a GPU multiplies float32 matrices at lower precision (TF32).
        cpu = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
        batch = {
            name: jax.ShapeDtypeStruct((VERIFIED_ROWS, *x.shape), x.dtype) for name, x in self._inputs.items()
        }
        reference = jax.jit(lambda *args: self.outputs(*args), in_shardings=cpu, out_shardings=cpu)
        self._compile_reference = kept.program(
            "reference", lambda: reference.lower(self.weight_shapes, batch)
        )
        self._reference: Any = None
        self._compile_lock = threading.Lock()
        self._code_may_differ = False  # from the code that the checkpoints were trained with

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, behavior: str, variant: Variant = FULL, env: Mapping[str, Any] = {}
    ) -> "OnnxExporter":
        """Returns an exporter for the spaces and the config that a checkpoint was saved with.

        `env` replaces entries of its env's metadata. An engine's model is traced only if it is published.
        """
        config = checkpoint.config().model_copy(update={"export": ExportConfig()})
        exporter = cls(
            behavior, checkpoint.specs()[behavior], config, variant, env={**checkpoint.record.env, **env}
        )
        exporter._code_may_differ = bool(exporter.policy.config.encoder or exporter.policy.config.module)
        return exporter

    def _lower(self) -> Template:
        # A list's order shows only in the rounding of a large value, which a lean model and an engine's lack.
        # Nor could Unity's pixel shaders sort.
        forward = functools.partial(forward_on_sorted_lists, self.policy)
        outputs = self.outputs if self._variant.lean else functools.partial(self.outputs, forward=forward)

        def model(stored: Weights, inputs: Tensors, noise: Tensors) -> Tensors:
            return outputs(quantization.dequantize(stored), inputs, noise or None)

        weights = self.weight_shapes
        if self._variant.is_rounded:
            weights = jax.eval_shape(self._quantize, weights)
        return lower(model, weights, self._inputs, {} if self._variant.deterministic else self._noise)

    def _quantize(self, weights: Weights) -> Weights:
        return quantization.quantize(weights, self._variant.weights)

    def stored_weights(self, weights: Weights) -> Weights:
        """Returns the weights as a model of the default profile holds them."""
        if not self._variant.is_rounded:
            return weights
        quantization.check_range(weights, self._variant.weights)
        return jax.device_get(jax.jit(self._quantize)(weights))

    def _engine_model(self, profile: str, sample: bool | None = None) -> UnityModel | GodotModel | None:
        """Returns the model of one of `ENGINE_PROFILES`, which is traced once, or None for the default.

        Unless `sample` says how it is to act, it does as the engine's own models do: only Unity's sample.
        """
        arguments = self.policy, self.outputs, self.weight_shapes
        key = profile, (sample := profile == "unity" if sample is None else sample)
        if profile == "unity" and key not in self._engine_models:
            self._engine_models[key] = UnityModel(
                *arguments, self._noise, self._has_unity_sensors, *self._unity_game, sample
            )
        elif profile == "godot" and key not in self._engine_models:
            self._engine_models[key] = GodotModel(*arguments, self._noise if sample else {})
        return self._engine_models.get(key)

    def compile(self) -> None:
        """Compiles the reference policy that models are verified against, unless that is done already."""
        with self._compile_lock:  # the runs of a sweep share their exporters
            self._reference = self._reference or self._compile_reference()

    def weights(self, arrays: Arrays) -> Weights:
        """Returns this behavior's weights among a checkpoint's arrays."""
        prefix = named_arrays.weights_prefix(self.behavior)
        return named_arrays.from_arrays(self.weight_shapes, arrays, prefix)

    def weight_bytes(self) -> int:
        """Returns the size of the weights, which is nearly that of a large model."""
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.weight_shapes))

    def verification_inputs(self, arrays: Arrays, iteration: int) -> dict[str, np.ndarray]:
        """Returns `VERIFIED_ROWS` model inputs, spread evenly over the checkpoint's observation samples."""
        samples, inputs = Samples(arrays, self.behavior, iteration), {}
        for name in self._inputs:
            rows = samples.model_input(name)
            inputs[name] = rows[np.arange(VERIFIED_ROWS) * len(rows) // VERIFIED_ROWS]
        return inputs

    def reference(self, weights: Weights, inputs: Tensors) -> dict[str, np.ndarray]:
        """Returns the outputs of the float32 policy on the CPU, for `VERIFIED_ROWS` inputs."""
        self.compile()
        return {name: np.asarray(x) for name, x in self._reference(weights, inputs).items()}

    def rounded_outputs(self, weights: Weights, inputs: Tensors) -> Iterator[dict[str, np.ndarray]]:
        """Yields the policy's outputs under other rounding errors, for `verify.parity_error`."""
        return rounding.rounded_outputs(self.outputs, weights, inputs)

    def check(self, run: RunModel, weights: Weights, inputs: Tensors) -> float:
        """Returns a model's parity error on `VERIFIED_ROWS` inputs, or raises `verify.WrongModel`."""
        expected, actual = self.reference(weights, inputs), run(inputs)
        return verify.parity_error(
            expected | actual,  # an engine's model has no value or distribution outputs
            expected,
            self.policy.spec.action_space,
            inputs.get("action_mask"),
            output_units(self.policy, weights),
            self.rounded_outputs(weights, inputs),
        )

    def check_rounded(
        self, run: RunModel, weights: Weights, stored: Weights, inputs: Tensors
    ) -> dict[str, float]:
        """Returns the errors of a model with rounded weights, as its metadata names them.

        Raises `verify.WrongModel` unless the model passes `check` with the weights that it stores, and its
        outputs are near those of the policy with the checkpoint's `weights`.
        """
        self.check(run, quantization.dequantize(stored), inputs)
        mean, largest = quantization.output_errors(
            run(inputs),
            self.reference(weights, inputs),
            output_units(self.policy, weights),
            self._variant.weights,
        )
        return {"parity_error": largest, "mean_error": mean}

    def errors(self, run: RunModel, weights: Weights, stored: Weights, inputs: Tensors) -> dict[str, float]:
        """Verifies a model of this variant, and returns its errors as its metadata names them."""
        if self._variant.is_rounded:
            return self.check_rounded(run, weights, stored, inputs)
        return {"parity_error": self.check(run, weights, inputs)}

    def model_bytes(self, stored: Weights) -> bytes:
        """Returns the default profile's model of these `stored_weights`, unverified and with no metadata."""
        self._template.write(file := io.BytesIO(), stored)
        return file.getvalue()

    def publish(
        self,
        checkpoint: Checkpoint,
        arrays: Arrays,
        path: Path,
        profile: str = "default",
        with_statistics: bool = True,
    ) -> float:
        """Writes the model, runs that very file, and renames it to `path` only if it acts as the policy does.

        Returns the parity error, or raises `verify.WrongModel`.
        """
        assert profile == "default" or not self._variant.is_rounded
        iteration = checkpoint.record.iteration
        weights, inputs = self.weights(arrays), self.verification_inputs(arrays, iteration)
        self.check_code_unchanged(checkpoint, arrays)
        stored = self.stored_weights(weights)
        metadata = self.metadata(checkpoint) | {"profile": profile}
        if engine := self._engine_model(profile, checkpoint.record.sample.get(self.behavior)):
            metadata["sensors"] = engine.sensors
        elif with_statistics and not self._variant.lean:
            metadata["statistics"] = self._describe_observations(arrays, iteration, weights)
        with files.publishing(path) as draft:
            with draft.open("wb") as file:
                (engine.template if engine else self._template).write(file, stored)
            run: RunModel = Session(draft).run
            run = functools.partial(engine.run, run) if engine else run
            try:
                errors = self.errors(run, weights, stored, inputs)
            except verify.WrongModel as mismatch:
                raise verify.WrongModel(
                    f"The {profile.title() if engine else 'ONNX'} model of step {checkpoint.step} was not "
                    f"published: {mismatch}."
                ) from None
            with draft.open("ab") as file:
                append_metadata(file, _as_text(metadata | {key: f"{x:.3g}" for key, x in errors.items()}))
        return errors["parity_error"]

    def check_code_unchanged(self, checkpoint: Checkpoint, arrays: Arrays) -> None:
        """Raises `verify.WrongModel` if the policy differs from the model that the run has for this step.

        A user's encoder or network is imported anew, and an edit to it would change a new model and its
        reference alike.
        """
        if not self._code_may_differ:
            return
        try:
            path = RunDirectory.open(checkpoint.path.parent.parent).model(self.behavior, checkpoint.step)
            model = path.read_bytes()
            stored_inputs = OnnxPolicy(model, path).inputs
        except (FileNotFoundError, UsageError):  # exporting is how a lost or damaged model is replaced
            stored_inputs = None
        if stored_inputs != {name: x.shape for name, x in self._inputs.items()}:
            return self._check_files_unchanged(checkpoint)
        inputs = self.verification_inputs(arrays, checkpoint.record.iteration)
        outputs, config = Session(model).run(inputs), self.policy.config
        if self._variant.lean:  # the run's model also advances the critic's memory
            outputs.pop("next_memory", None)
        try:
            self.check(lambda _: outputs, self.weights(arrays), inputs)
        except verify.WrongModel as mismatch:
            code = f"network {config.module}" if config.module else f"encoder {config.encoder}"
            raise verify.WrongModel(
                f"The {code} has changed since step {checkpoint.step} was trained, so it is not that step's "
                f"policy. It disagrees with {path}: {mismatch}. Use that model, or restore the code."
            ) from None

    def _check_files_unchanged(self, checkpoint: Checkpoint) -> None:
        """With no model to compare with, only the same code is known to give the same policy."""
        if (stored := checkpoint.record.task.files) is None:  # a checkpoint of 0.1.0
            return
        address = self.policy.config.module or self.policy.config.encoder
        assert address
        for file, digest in Code([imports.resolve(address, "network")]).digests.items():
            if digest not in stored.values():
                raise verify.WrongModel(
                    f"{file} has changed since step {checkpoint.step} was trained, and no model of that step "
                    f"can show that {address} is still its policy. Restore the code."
                )

    def _describe_observations(self, arrays: Arrays, iteration: int, weights: Weights) -> dict[str, Any]:
        transitions = Samples(arrays, self.behavior, iteration).transitions(self.policy.actor_inputs)
        moments = {name: (np.asarray(m.mean), np.asarray(m.var)) for name, m in weights.obs_moments.items()}
        featurize = self.policy.featurize
        return statistics.describe(*transitions, featurize.images, moments, featurize.entities)

    def metadata(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Returns what every model of a checkpoint says of itself. None stands for an absent entry."""
        spec, record = self.policy.spec, checkpoint.record
        sample, test = record.sample.get(self.behavior), record.behavior_tests.get(self.behavior)
        sample = False if self._variant.deterministic else sample
        score = None
        if test and test.sampled == bool(sample) and not self._variant.is_rounded:  # or else it is another's
            score = {"metric": record.objective.metric, **dataclasses.asdict(test)}
        return {
            "format": MODEL_FORMAT,
            "ppo_jax_version": __version__,
            "step": checkpoint.step,
            "behavior": self.behavior,
            "sample": sample,
            "score": score,
            "observation_space": spaces.to_json(spec.observation_space),
            "action_space": spaces.to_json(spec.action_space),
            **shared_metadata(checkpoint.record.settings["env"]["id"], checkpoint.record.env),
            **self._variant.metadata,
        }


def arrays_for_export(arrays: Mapping[str, Any], behaviors: Collection[str]) -> dict[str, Any]:
    """Returns those arrays of a state from which the behaviors' models are made."""
    prefixes = (
        *map(named_arrays.weights_prefix, behaviors),
        *map(named_arrays.obs_samples_prefix, behaviors),
    )
    return {name: array for name, array in arrays.items() if name.startswith(prefixes)}


def _as_text(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Returns metadata as ONNX stores it: strings as they are, other values as JSON, and no None."""
    return {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in metadata.items()
        if value is not None
    }
