"""The mistakes that show only in values: one compiled rollout with random actions.

It does not use the trainer's batching, which casts observations and so would hide some of them.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.envs.base import Env, TimeStep
from ppo_jax.envs.checker.findings import Finding, state_leaves

NUM_ENVS = 16

_ROUNDING = 1e-6  # the share by which float32 may pass a bound, as a unit vector's parts do
_NO_BOUND = 1e30  # envs write the largest float where they mean infinity
_NAN_ADVICE = "Look for a division by zero, the root or log of a negative number, or physics that blows up."


class _Offence(NamedTuple):
    """The first bad element of an array, so that a rollout need not keep the array."""

    found: jax.Array
    flat_index: jax.Array
    value: jax.Array


class Record(NamedTuple):
    """What a rollout saw. Arrays are `[steps, envs]`."""

    offences: dict[tuple[str, str, str], _Offence]  # by (what is wrong, with what, from which method)
    age: jax.Array  # the step's number within its episode
    rewarded: jax.Array
    ended: jax.Array  # by the env's own doing
    key_matters: jax.Array
    action_matters: jax.Array


class _Going(NamedTuple):
    """An episode under way."""

    state: Any
    mask: jax.Array | None
    age: jax.Array  # the steps taken; at 0 a reset is due


class _Output(NamedTuple):
    """A call's result, as strongly typed arrays."""

    state: Any
    obs: dict[str, jax.Array]  # in the env's own dtypes
    mask: jax.Array | None
    scalars: dict[str, jax.Array]  # the reward and the metrics
    ended: jax.Array


def roll_out(
    env: Env, params: Mapping[str, Any], limit: int | None, steps: int, seed: int
) -> tuple[Any, Record]:
    """One env's last state, and the record of `NUM_ENVS` envs."""

    def reset(key: jax.Array, params: Mapping[str, Any]) -> _Output:
        return _output(env, *env.reset(key, params))

    def advance(
        going: _Going, fresh: _Output, other: _Output, key: jax.Array, noise: Any, params: Mapping[str, Any]
    ) -> tuple[_Going, Record]:
        state, mask, age = jax.tree.map(
            lambda new, old: jax.lax.select(going.age == 0, new, old),
            _Going(fresh.state, fresh.mask, going.age),
            going,
        )

        def step(noise: Mapping[str, jax.Array]) -> _Output:
            action = _random_action(env.action_space, noise, mask)
            return _output(env, *env.step(key, state, action, params), like=state)

        both = jax.vmap(step)(noise)  # the second action is only tried, to see if it matters
        now, otherwise = _nth(both, 0), _nth(both, 1)
        over = now.ended if limit is None else now.ended | (age + 1 >= limit)
        record = Record(
            offences=_offences(env, "reset", fresh) | _offences(env, "step", now, state, over),
            age=age + 1,
            rewarded=now.scalars["reward"] != 0,
            ended=now.ended,
            key_matters=~_agree(fresh, other),
            action_matters=~_agree(now, otherwise),
        )
        return _Going(now.state, now.mask, jnp.where(over, 0, age + 1)), record

    @jax.jit
    def run(key_data: jax.Array, noise: Any, params: Mapping[str, Any]) -> tuple[Any, Record]:
        def advance_all(going: _Going, draws: Any) -> tuple[_Going, Record]:
            (reset_keys, step_keys), noise = draws
            fresh = jax.vmap(reset, (0, None))(reset_keys, params)
            others = jax.tree.map(lambda leaf: leaf[::-1], fresh)
            return jax.vmap(advance, (0, 0, 0, 0, 0, None))(going, fresh, others, step_keys, noise, params)

        keys = jax.random.wrap_key_data(key_data)
        shapes = jax.eval_shape(jax.vmap(reset, (0, None)), keys[0, 0], params)
        blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        start = _Going(blank.state, blank.mask, jnp.zeros(NUM_ENVS, jnp.int32))
        going, record = jax.lax.scan(advance_all, start, (keys, noise))
        return _nth(going.state, 0), record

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


def _nth(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _is_key(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _output(env: Env, state: Any, time_step: TimeStep, like: Any = None) -> _Output:
    def strong(leaf: jax.Array, model: jax.Array) -> jax.Array:
        return leaf if _is_key(leaf) else jnp.asarray(leaf, model.dtype)

    state = jax.tree.map(jnp.asarray, state)
    obs = spaces.flatten(env.observation_space, time_step.obs, "obs")
    scalars, ended = {}, jnp.array(False)
    if like is not None:  # those of a reset are ignored
        scalars = {"reward": time_step.reward} | {f"metrics[{k!r}]": v for k, v in time_step.metrics.items()}
        ended = jnp.logical_or(time_step.terminated, time_step.truncated)
    return _Output(
        jax.tree.map(strong, state, state if like is None else like),
        {name: jnp.asarray(value) for name, value in obs.items()},
        None if time_step.action_mask is None else jnp.asarray(time_step.action_mask, bool),
        {name: jnp.asarray(value, jnp.float32) for name, value in scalars.items()},
        ended,
    )


def _agree(first: _Output, second: _Output) -> jax.Array:
    same = jax.tree.map(lambda a, b: ((a == b) | ((a != a) & (b != b))).all(), first, second)  # or both NaN
    return jnp.stack(jax.tree.leaves(same)).all()


def _by_branch(counts: np.ndarray, mask: jax.Array | None) -> jax.Array:
    """A flat mask as `[branches, most choices]`, padded with False."""
    choice = np.arange(counts.max())
    exists = choice < counts[:, None]
    starts = np.cumsum(counts) - counts
    allowed = True if mask is None else mask[np.where(exists, starts[:, None] + choice, 0)]
    return jnp.logical_and(exists, allowed)


def _random_action(space: Space, noise: Mapping[str, jax.Array], mask: jax.Array | None) -> Any:
    """An allowed action, from a number in [0, 1) for each of its elements."""
    action, used = {}, 0
    for name, leaf in spaces.leaves(space, "action").items():
        if isinstance(leaf, Box):
            low = np.where(leaf.low > -_NO_BOUND, leaf.low, np.minimum(leaf.high, 0) - 3)
            high = np.where(leaf.high < _NO_BOUND, leaf.high, np.maximum(leaf.low, 0) + 3)
            # Past the bounds and clipped, since a policy's actions often lie exactly on one.
            value = jnp.clip(low + (high - low) * (1.2 * noise[name] - 0.1), low, high)
        else:
            counts, firsts = spaces.choices(leaf)
            allowed = _by_branch(counts, None if mask is None else mask[used : used + counts.sum()])
            used += int(counts.sum())
            ranks = allowed.cumsum(-1)
            chosen = (ranks > noise[name].reshape(-1, 1) * ranks[:, -1:]).argmax(-1)
            value = (firsts + chosen).reshape(leaf.shape)
        action[name] = value.astype(spaces.dtype_of(leaf))
    return spaces.unflatten(space, action, "action")


def _bounds(leaf: spaces.Leaf) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(leaf, Box):
        return leaf.low, leaf.high
    counts, firsts = spaces.choices(leaf)
    return firsts.reshape(leaf.shape), (firsts + counts - 1).reshape(leaf.shape)


def _first(bad: jax.Array, values: jax.Array) -> _Offence:
    index = bad.ravel().argmax()
    return _Offence(bad.any(), index, values.ravel()[index])


def _offences(
    env: Env, method: str, output: _Output, before: Any = None, over: Any = False
) -> dict[tuple[str, str, str], _Offence]:
    found = {}
    for name, value in (output.obs | output.scalars).items():
        found["not finite", name, method] = _first(~jnp.isfinite(value), value)

    earlier = state_leaves(before)
    for name, value in state_leaves(output.state).items():
        if not value.size or not jnp.issubdtype(value.dtype, jnp.floating):
            continue
        if method == "reset":  # infinity may be meant here, as the start of a running minimum
            found["not finite", name, method] = _first(jnp.isnan(value), value)
            found["starts infinite", name, method] = _first(jnp.isinf(value), value)
        else:
            found["not finite", name, method] = _first(~jnp.isfinite(value) & (value != earlier[name]), value)

    for name, leaf in spaces.leaves(env.observation_space, "obs").items():
        value = output.obs[name]
        low, high = (bound.astype(np.float64) for bound in _bounds(leaf))
        if jnp.issubdtype(value.dtype, jnp.floating):
            low, high = low - _ROUNDING * np.abs(low), high + _ROUNDING * np.abs(high)
        with np.errstate(over="ignore"):  # a bound beyond float32 becomes infinite, which is right
            outside = (value < low.astype(np.float32)) | (value > high.astype(np.float32))
        found["outside", name, method] = _first(outside & jnp.isfinite(value), value)

    if output.mask is not None:  # nobody acts on the mask at an episode's end
        counts = np.array(spaces.branches(env.action_space))
        empty = ~_by_branch(counts, output.mask).any(-1) & jnp.logical_not(over)
        found["empty", "action_mask", method] = _first(empty, empty)
    return found


def value_findings(env: Env, state: Any, record: Record) -> Iterator[Finding]:
    """The earliest bad value of each array."""
    leaves = spaces.leaves(env.observation_space, "obs")
    shapes = {name: array.shape for name, array in (leaves | state_leaves(state)).items()}
    reported = set()
    for (wrong, name, method), offence in sorted(record.offences.items()):  # reset sorts before step
        if not offence.found.any() or (wrong, name) in reported:
            continue
        reported.add((wrong, name))
        at = np.unravel_index(offence.found.argmax(), offence.found.shape)
        when = "after reset" if method == "reset" else f"after step {record.age[at]} of an episode"
        if wrong == "empty":
            yield Finding(
                "error",
                f"action_mask allows no choice in branch {offence.flat_index[at]} {when}. "
                "Always allow one, such as doing nothing, or end the episode there.",
            )
            continue
        index = np.unravel_index(offence.flat_index[at], shapes.get(name) or ())
        fact = f"{name}{[int(i) for i in index] or ''} is {offence.value[at].item():.7g} {when}"
        if wrong == "outside":
            low, high = (bound[index].item() for bound in _bounds(leaves[name]))
            hint = "Widen observation_space, or clip the value."
            yield Finding("error", f"{fact}, outside its bounds [{low:.7g}, {high:.7g}]. {hint}")
        else:
            yield Finding("warning" if wrong == "starts infinite" else "error", f"{fact}. {_NAN_ADVICE}")


def behavior_findings(record: Record, limit: int | None) -> Iterator[Finding]:
    """What would make the env hard or impossible to learn."""
    tried = f"in {record.age.size:,} random steps"
    if not record.key_matters.any():
        yield Finding(
            "warning",
            "reset ignores its key: every episode starts alike, so the policy may only learn that start. "
            "Draw the start with jax.random and the key.",
        )
    if limit is None and not record.ended.any():
        yield Finding(
            "warning",
            f"No episode ended {tried}, and there is no time limit, so no return would be reported. "
            "Set max_episode_steps.",
        )
    if not record.rewarded.any():
        yield Finding(
            "warning",
            f"The reward was always 0 {tried}, which leaves nothing to learn from. "
            "Pass reward= to the TimeStep, or reward progress if the goal is hard to reach by chance.",
        )
    if not record.action_matters.any():
        yield Finding(
            "warning",
            f"Actions had no effect {tried}: two different ones always gave the same state, observation "
            "and reward. Check that step uses its action, and returns the new state.",
        )
