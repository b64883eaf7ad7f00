"""Reads the `.demo` files that ML-Agents' Demonstration Recorder writes."""

import io
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import proto
from google.protobuf.message import DecodeError

from ppo_jax.config.errors import validated
from ppo_jax.envs.adapters.unity import messages
from ppo_jax.envs.adapters.unity.behavior import UnityBehavior
from ppo_jax.envs.adapters.unity.options import ImageFormat, UnityOptions
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.errors import UsageError
from ppo_jax.spaces import Arrays

_BEHAVIOR_OFFSET = 33  # the header is written last, into the room before this
_VERSIONS = (0, 1)


def read_demo(path: Path, max_bytes: int, game_kwargs: Mapping[str, object] = {}) -> Arrays:
    """Returns a file's steps as `demos.files.read` does.

    Each record holds the action and the reward that led to its observation. So an observation is paired with
    the next record's, and an episode's last observation, which nothing answers, is left out.

    Args:
        game_kwargs: The `env.kwargs` of the run's Unity game, which say how to read images.
    """
    images = ImageFormat.of_demonstration(validated(UnityOptions, dict(game_kwargs), ("env", "kwargs")))
    try:
        if path.stat().st_size > max_bytes:
            raise UsageError(f"{path} is past the limit of {max_bytes:,} bytes. Record fewer episodes.")
        description, records = _read_records(io.BytesIO(path.read_bytes()))
        pairs = [(first, second) for first, second in itertools.pairwise(records) if not first.agent.done]
        if not pairs:
            raise EnvApiError("holds no step with its action")
        asking, answers = [first.agent for first, _ in pairs], [second for _, second in pairs]
        behavior = UnityBehavior(description, asking[0], images)
        step_bytes = sum(math.prod(x.space.shape) * x.space.dtype.itemsize for x in behavior.sensors)
        if step_bytes * len(pairs) > max_bytes:
            raise UsageError(f"{path} holds over the limit of {max_bytes:,} bytes. Record fewer episodes.")
        masks = behavior.masks(asking)
        return {
            **behavior.observations(asking),
            **behavior.read_actions([answer.action for answer in answers]),
            **({} if masks is None else {"action_mask": masks}),
            "reward": behavior.rewards([answer.agent for answer in answers]),
            "ended": np.array([answer.agent.done for answer in answers[:-1]] + [True]),
        }
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except EnvApiError as error:
        raise UsageError(f"{path} is not a whole demonstration: it {error}. Record it again.") from None
    except (DecodeError, ValueError, OverflowError):
        raise UsageError(
            f"{path} is damaged, or is not a demonstration of ML-Agents. Record it again."
        ) from None


def _read_records(file: io.BytesIO) -> tuple[Any, list[Any]]:
    """Returns the behavior and the steps. Bytes of an earlier, longer recording may follow them."""
    header: Any = proto.parse_length_prefixed(messages.DemoHeader, file)
    if header is None or header.version not in _VERSIONS:
        raise EnvApiError("has no header of version 0 or 1")
    file.seek(_BEHAVIOR_OFFSET)
    description, records = proto.parse_length_prefixed(messages.Behavior, file), list[Any]()
    while len(records) < header.steps:
        if (record := proto.parse_length_prefixed(messages.DemoStep, file)) is None:
            raise EnvApiError(f"ends after {len(records):,} of its {header.steps:,} steps")
        sensors = record.agent.observations
        if sensors and sensors[-1].shape == [0]:  # how old versions wrote that there is no vector sensor
            del sensors[-1]
        records.append(record)
    # Old versions count a last record that has no action.
    return description, records if records and records[-1].action.ByteSize() else records[:-1]
