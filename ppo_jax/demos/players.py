"""Players that are not models: a user's function, and a person at the keyboard."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.envs.multi_agent import blank, multi_agent_spec
from ppo_jax.errors import UsageError, suggest
from ppo_jax.inference.actors import FunctionActor, MultiAgentActor, random_actor
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.utils import imports

IDLE = "none"

_PAIRS = [("ArrowLeft", "ArrowRight"), ("ArrowDown", "ArrowUp"), ("a", "d"), ("s", "w")]


def focus_of(env: gymnasium.Env, behavior: str | None) -> tuple[str | None, BehaviorSpec]:
    if not (agent_spec := multi_agent_spec(env)):
        return None, BehaviorSpec(env.observation_space, env.action_space)
    name = behavior or (next(iter(agent_spec)) if len(agent_spec) == 1 else "")
    if name not in agent_spec:
        raise UsageError(f"--behavior must name whom to record. {suggest(name, agent_spec)}")
    return name, agent_spec[name].spec


def scripted(env: gymnasium.Env, behavior: str | None, act: Any, seed: int, two_sided: bool = False) -> Any:
    """An actor for the env. Other behaviors act at random, and with `two_sided` so does the other side."""
    agent_spec, (name, spec) = multi_agent_spec(env), focus_of(env, behavior)
    if not (agent_spec and name):
        return FunctionActor(spec, act, batched=False)
    players = {other: random_actor(team.spec, seed) for other, team in agent_spec.items()}
    rival = players[name] if two_sided and agent_spec[name].size == 2 else None
    return MultiAgentActor(agent_spec, players | {name: FunctionActor(spec, act)}, name, rival)


def function(id: str, spec: BehaviorSpec) -> Any:
    """`file.py:name` or `pkg.mod:name`, as a function of the observation and the mask."""
    name, found = id.rpartition(":")[2], imports.resolve(id, "PLAYER", inspect.isfunction)
    if not callable(found):
        raise UsageError(f"{id} is {type(found).__name__}, which cannot be called. Name a function.")
    takes_mask = "action_mask" in inspect.signature(found).parameters

    def act(obs: Any, mask: Any) -> Any:
        try:
            action = found(obs, action_mask=mask) if takes_mask else found(obs)
        except Exception as error:
            raise UsageError(imports.explain(name, error)) from error
        return _checked(spec.action_space, action, f"{name} returned")

    return act


def _checked(space: gymnasium.Space, action: Any, whose: str) -> Any:
    """Within the space. Continuous values are clipped, as a policy's are."""
    try:
        flat, fitted = spaces.flatten(space, action, "action"), {}
        for name, leaf in spaces.leaves(space, "action").items():
            given = np.asarray(flat[name], float).reshape(leaf.shape or ())
            if np.isnan(given).any():
                raise ValueError
            fitted[name] = (np.clip(given, leaf.low, leaf.high) if isinstance(leaf, Box) else given).astype(
                leaf.dtype
            )
            if not leaf.contains(fitted[name][()]) or not (
                isinstance(leaf, Box) or (fitted[name] == given).all()
            ):
                raise ValueError
    except (LookupError, TypeError, ValueError):
        raise UsageError(f"{whose} {action!r:.200}, which is not in {space}.") from None
    return spaces.unflatten(space, fitted, "action")


class Keyboard:
    """From the keys that are down to an action. Keys have the names of a browser's `KeyboardEvent.key`.

    Attributes:
        help: A line for the page.
    """

    def __init__(self, space: gymnasium.Space, given: Mapping[str, Any] | None) -> None:
        self._space, self._leaves = space, spaces.leaves(space, "action")
        if given is None and isinstance(space, gymnasium.spaces.Discrete):
            first, last = int(space.start), int(space.start + space.n - 1)
            given = {"ArrowLeft": first, "ArrowRight": last} | {
                str(i + 1): first + i for i in range(min(space.n, 9))
            }
        self._table = given and {
            key: _checked(space, x, f"--keys gives {key} the action") for key, x in given.items()
        }
        if given:
            self.keys = [key for key in given if key != IDLE]
            self.help = ", ".join(f"{key}: {action}" for key, action in given.items())
            return
        if (size := sum(int(np.prod(leaf.shape or ())) for leaf in self._leaves.values())) > len(_PAIRS):
            raise UsageError(
                f"The action has {size} parts, and the default keys serve {len(_PAIRS)}. Give --keys."
            )
        self.keys = [key for pair in _PAIRS[:size] for key in pair]
        self.help = ", ".join(
            f"{low} and {high}: part {i} of the action" for i, (low, high) in enumerate(_PAIRS[:size])
        )

    def action(self, down: Collection[str], mask: Any) -> Any:
        """None to wait: no key that is down has an action which the mask allows."""
        ends = np.cumsum(spaces.branches(self._space), dtype=int)
        choices = [] if mask is None else [np.flatnonzero(own) for own in np.split(mask, ends[:-1])]
        if (
            choices
            and all(len(own) == 1 for own in choices)
            and not any(isinstance(x, Box) for x in self._leaves.values())
        ):
            forced = spaces.random_action(self._leaves, mask, np.random.default_rng(0))
            return spaces.unflatten(self._space, forced, "action")
        if self._table:
            action = next((self._table[key] for key in (*down, IDLE) if key in self._table), None)
        else:
            action = self._steered(down)
        if action is None or not choices:
            return action
        flat = spaces.flatten(self._space, action, "action")
        taken = [
            np.ravel(flat[n]) - spaces.choices(x)[1]
            for n, x in self._leaves.items()
            if not isinstance(x, Box)
        ]
        return (
            action if all(x in own for x, own in zip(np.concatenate(taken), choices, strict=True)) else None
        )

    def _steered(self, down: Collection[str]) -> Any:
        """A pair of keys takes a part to its lowest or highest value. It rests in the middle."""
        pushes, flat = iter([1 + (high in down) - (low in down) for low, high in _PAIRS]), {}
        for name, leaf in self._leaves.items():
            if isinstance(leaf, Box):
                low = np.where(np.isfinite(leaf.low), leaf.low, blank(leaf) - 1).ravel()
                high = np.where(np.isfinite(leaf.high), leaf.high, blank(leaf) + 1).ravel()
                levels = np.stack([low, (low + high) / 2, high], 1)
            else:
                counts, firsts = spaces.choices(leaf)
                levels = firsts[:, None] + np.stack([0 * counts, (counts - 1) // 2, counts - 1], 1)
            flat[name] = np.array([own[next(pushes)] for own in levels], leaf.dtype).reshape(leaf.shape or ())
        return spaces.unflatten(self._space, flat, "action")
