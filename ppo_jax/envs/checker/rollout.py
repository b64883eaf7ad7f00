"""Finds the mistakes that show only in values, from one compiled rollout with random actions.

It does not use `EnvBatch`, which casts observations and so would hide some of them.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.envs.base import Env, EnvParams, TimeStep
from ppo_jax.envs.batch import strip_weak_type
from ppo_jax.envs.checker.findings import EnvFinding, state_leaves
from ppo_jax.envs.multi_agent import TO_MOVE, TO_MOVE_HINT, multi_agent_spec
from ppo_jax.utils.space_checks import bounds, rounded_bounds

NUM_ENVS = 16

_NO_BOUND = 1e30  # envs write the largest float where they mean infinity
_NAN_ADVICE = "Look for a division by zero, the root or log of a negative number, or physics that blows up."


class _BadValue(NamedTuple):
    """The first bad element of an array, so that a rollout need not keep the whole array."""

    exists: jax.Array  # if false, the array has no bad element and the other fields are meaningless
    flat_index: jax.Array
    value: jax.Array


class RolloutRecord(NamedTuple):
    """What the checks need from each step of a rollout. Arrays are `[steps, envs]`."""

    bad_values: dict[tuple[str, str, str], _BadValue]  # by (kind of mistake, array's name, method)
    episode_step: jax.Array  # the step's number within its episode
    rewarded: jax.Array
    ended: jax.Array  # the env terminated or truncated the episode; the time limit does not count
    key_matters: jax.Array  # a reset with another key gave another result
    action_matters: jax.Array  # a step with another action gave another result


class _Episode(NamedTuple):
    """The running episode of one env."""

    state: Any
    mask: jax.Array | None
    episode_step: jax.Array  # the steps taken; at 0 a reset is due


class _Output(NamedTuple):
    """The result of `reset` or `step`, as strongly typed arrays."""

    state: Any
    obs: dict[str, jax.Array]  # in the env's own dtypes
    mask: jax.Array | None
    scalars: dict[str, jax.Array]  # the reward and the metrics
    ended: jax.Array


def roll_out(
    env: Env, params: EnvParams, limit: int | None, steps: int, seed: int
) -> tuple[Any, RolloutRecord]:
    """Takes `steps` random steps in `NUM_ENVS` envs, and returns the first env's last state and the record.

    Args:
        limit: The time limit of an episode, if there is one.
    """

    def reset(key: jax.Array, params: EnvParams) -> _Output:
        return _to_output(env, "reset", *env.reset(key, params))

    def step_env(
        episode: _Episode,
        reset_output: _Output,
        other_reset: _Output,
        key: jax.Array,
        noise: Any,
        params: EnvParams,
    ) -> tuple[_Episode, RolloutRecord]:
        """Takes one step in one env, starting from `reset_output` if a reset is due."""
        state, mask, episode_step = jax.tree.map(
            lambda new, old: jax.lax.select(episode.episode_step == 0, new, old),
            _Episode(reset_output.state, reset_output.mask, episode.episode_step),
            episode,
        )

        def step(noise: Mapping[str, jax.Array]) -> _Output:
            action = _random_action(env.action_space, noise, mask)
            return _to_output(env, "step", *env.step(key, state, action, params), previous_state=state)

        # Two random actions are tried. The second only shows whether the action matters.
        outputs = jax.vmap(step)(noise)
        output, other_output = _take(outputs, 0), _take(outputs, 1)
        done = output.ended if limit is None else output.ended | (episode_step + 1 >= limit)
        record = RolloutRecord(
            bad_values=_find_bad_values(env, "reset", reset_output)
            | _find_bad_values(env, "step", output, state, done),
            episode_step=episode_step + 1,
            rewarded=output.scalars["reward"] != 0,
            ended=output.ended,
            key_matters=~_are_equal(reset_output, other_reset),
            action_matters=~_are_equal(output, other_output),
        )
        return _Episode(output.state, output.mask, jnp.where(done, 0, episode_step + 1)), record

    @jax.jit
    def run(key_data: jax.Array, noise: Any, params: EnvParams) -> tuple[Any, RolloutRecord]:
        def step_batch(episode: _Episode, randomness: Any) -> tuple[_Episode, RolloutRecord]:
            (reset_keys, step_keys), noise = randomness
            reset_output = jax.vmap(reset, (0, None))(reset_keys, params)
            other_resets = jax.tree.map(lambda leaf: leaf[::-1], reset_output)
            return jax.vmap(step_env, (0, 0, 0, 0, 0, None))(
                episode, reset_output, other_resets, step_keys, noise, params
            )

        keys = jax.random.wrap_key_data(key_data)
        shapes = jax.eval_shape(jax.vmap(reset, (0, None)), keys[0, 0], params)
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        start = _Episode(zeros.state, zeros.mask, jnp.zeros(NUM_ENVS, jnp.int32))
        episode, record = jax.lax.scan(step_batch, start, (keys, noise))
        return _take(episode.state, 0), record

    # Drawn on the host: each use of jax.random would add to the wait for the compiler.
    rng = np.random.default_rng(seed)
    key_shape = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape
    key_data = rng.integers(2**32, size=(steps, 2, NUM_ENVS, *key_shape), dtype=np.uint32)
    noise = {
        name: rng.random((steps, NUM_ENVS, 2, *(leaf.shape or ())), np.float32)
        for name, leaf in spaces.leaves(env.action_space, "action").items()
    }
    state, record = run(key_data, noise, params)
    return jax.tree.map(lambda x: x if _is_key(x) else np.asarray(x), state), jax.device_get(record)


def _take(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _is_key(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _to_output(env: Env, method: str, state: Any, time_step: TimeStep, previous_state: Any = None) -> _Output:
    """Converts the result of the env's `method`. After a step, the state keeps its previous dtypes."""
    state = jax.tree.map(jnp.asarray, state)
    obs = spaces.flatten(env.observation_space, time_step.obs, "obs")
    scalars, ended = {}, jnp.array(False)
    if method == "step":  # the reward, metrics and flags of a reset are ignored
        scalars = {"reward": time_step.reward} | {f"metrics[{k!r}]": v for k, v in time_step.metrics.items()}
        ended = jnp.logical_or(time_step.terminated, time_step.truncated)
    return _Output(
        jax.tree.map(strip_weak_type, state, previous_state if method == "step" else state),
        {name: jnp.asarray(value) for name, value in obs.items()},
        None if time_step.action_mask is None else jnp.asarray(time_step.action_mask, bool),
        {name: jnp.asarray(value, jnp.float32) for name, value in scalars.items()},
        ended,
    )


def _are_equal(first: _Output, second: _Output) -> jax.Array:
    same = jax.tree.map(lambda a, b: ((a == b) | ((a != a) & (b != b))).all(), first, second)  # or both NaN
    return jnp.stack(jax.tree.leaves(same)).all()


def _mask_by_branch(counts: np.ndarray, mask: jax.Array | None) -> jax.Array:
    """Returns a flat mask over branches of these sizes as `[branches, most choices]`, padded with False."""
    choice = np.arange(counts.max())
    exists = choice < counts[:, None]
    starts = np.cumsum(counts) - counts
    allowed = True if mask is None else mask[np.where(exists, starts[:, None] + choice, 0)]
    return jnp.logical_and(exists, allowed)


def _random_action(space: Space, noise: Mapping[str, jax.Array], mask: jax.Array | None) -> Any:
    """Returns an allowed action, from a number in [0, 1) for each of its elements."""
    action, mask_offset = {}, 0
    for name, leaf in spaces.leaves(space, "action").items():
        if isinstance(leaf, Box):
            low = np.where(leaf.low > -_NO_BOUND, leaf.low, np.minimum(leaf.high, 0) - 3)
            high = np.where(leaf.high < _NO_BOUND, leaf.high, np.maximum(leaf.low, 0) + 3)
            # The value may overshoot and is clipped, since a policy's actions often lie exactly on a bound.
            value = jnp.clip(low + (high - low) * (1.2 * noise[name] - 0.1), low, high)
        else:
            counts, first_choices = spaces.choices(leaf)
            allowed = _mask_by_branch(
                counts, None if mask is None else mask[mask_offset : mask_offset + counts.sum()]
            )
            mask_offset += int(counts.sum())
            ranks = allowed.cumsum(-1)
            chosen = (ranks > noise[name].reshape(-1, 1) * ranks[:, -1:]).argmax(-1)
            value = (first_choices + chosen).reshape(leaf.shape)
        action[name] = value.astype(spaces.dtype_of(leaf))
    return spaces.unflatten(space, action, "action")


def _first_bad_value(bad: jax.Array, values: jax.Array) -> _BadValue:
    index = bad.ravel().argmax()
    return _BadValue(bad.any(), index, values.ravel()[index])


def _find_bad_values(
    env: Env, method: str, output: _Output, previous_state: Any = None, done: Any = False
) -> dict[tuple[str, str, str], _BadValue]:
    """Looks for NaN, infinity, observations out of bounds and empty masks in the output of one call."""
    bad_values = {}
    for name, value in (output.obs | output.scalars).items():
        bad_values["not finite", name, method] = _first_bad_value(~jnp.isfinite(value), value)

    previous = state_leaves(previous_state)
    for name, value in state_leaves(output.state).items():
        if not value.size or not jnp.issubdtype(value.dtype, jnp.floating):
            continue
        if method == "reset":  # infinity may be meant here, as the start of a running minimum
            bad_values["not finite", name, method] = _first_bad_value(jnp.isnan(value), value)
            bad_values["starts infinite", name, method] = _first_bad_value(jnp.isinf(value), value)
        else:
            newly_bad = ~jnp.isfinite(value) & (value != previous[name])
            bad_values["not finite", name, method] = _first_bad_value(newly_bad, value)

    for name, leaf in spaces.leaves(env.observation_space, "obs").items():
        value = output.obs[name]
        low, high = rounded_bounds(leaf)
        with np.errstate(over="ignore"):  # a bound beyond float32 becomes infinite, which is right
            outside = (value < low.astype(np.float32)) | (value > high.astype(np.float32))
        bad_values["outside", name, method] = _first_bad_value(outside & jnp.isfinite(value), value)

    if output.mask is not None:  # the mask at an episode's end is never used, so it may be empty
        counts = np.array(spaces.branches(env.action_space))
        empty = ~_mask_by_branch(counts, output.mask).any(-1) & jnp.logical_not(done)
        bad_values["empty", "action_mask", method] = _first_bad_value(empty, empty)
    return bad_values


def value_findings(env: Env, state: Any, record: RolloutRecord) -> Iterator[EnvFinding]:
    """Yields a finding for the earliest bad value of each array."""
    leaves = spaces.leaves(env.observation_space, "obs")
    shapes = {name: array.shape for name, array in (leaves | state_leaves(state)).items()}
    reported = set()
    for (kind, name, method), bad_value in sorted(record.bad_values.items()):  # reset sorts before step
        if not bad_value.exists.any() or (kind, name) in reported:
            continue
        reported.add((kind, name))
        step_and_env = np.unravel_index(bad_value.exists.argmax(), bad_value.exists.shape)
        episode_step = record.episode_step[step_and_env]
        when = "after reset" if method == "reset" else f"after step {episode_step} of an episode"
        if kind == "empty":
            yield EnvFinding(
                "error",
                f"action_mask allows no choice in branch {bad_value.flat_index[step_and_env]} {when}. "
                "Always allow one, such as doing nothing, or end the episode there.",
            )
            continue
        index = np.unravel_index(bad_value.flat_index[step_and_env], shapes.get(name) or ())
        fact = f"{name}{[int(i) for i in index] or ''} is {bad_value.value[step_and_env].item():.7g} {when}"
        if kind == "outside":
            low, high = (bound[index].item() for bound in bounds(leaves[name]))
            hint = "Widen observation_space, or clip the value."
            if multi_agent_spec(env) and name.split(".")[2:] == [TO_MOVE]:
                hint = f"{TO_MOVE_HINT}."
            yield EnvFinding("error", f"{fact}, outside its bounds [{low:.7g}, {high:.7g}]. {hint}")
        else:
            yield EnvFinding("warning" if kind == "starts infinite" else "error", f"{fact}. {_NAN_ADVICE}")


def learnability_findings(record: RolloutRecord, limit: int | None) -> Iterator[EnvFinding]:
    """Yields a warning for each thing that would make the env hard or impossible to learn."""
    tried = f"in {record.episode_step.size:,} random steps"
    if not record.key_matters.any():
        yield EnvFinding(
            "warning",
            "reset ignores its key: every episode starts alike, so the policy may only learn that start. "
            "Draw the start with jax.random and the key.",
        )
    if limit is None and not record.ended.any():
        yield EnvFinding(
            "warning",
            f"No episode ended {tried}, and there is no time limit, so no return would be reported. "
            "Set max_episode_steps.",
        )
    if not record.rewarded.any():
        yield EnvFinding(
            "warning",
            f"The reward was always 0 {tried}, which leaves nothing to learn from. "
            "Pass reward= to the TimeStep, or reward progress if the goal is hard to reach by chance.",
        )
    if not record.action_matters.any():
        yield EnvFinding(
            "warning",
            f"Actions had no effect {tried}: two different ones always gave the same state, observation "
            "and reward. Check that step uses its action, and returns the new state.",
        )
