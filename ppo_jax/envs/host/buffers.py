"""Holds what passes between a `HostEnv` and its caller for one behavior, and checks every value in it."""

from collections.abc import Iterable, Mapping

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike

from ppo_jax import spaces
from ppo_jax.envs.behaviors import Observation, Transition
from ppo_jax.envs.host.checks import NON_FINITE_REWARD, EnvApiError, EnvError, can_write, check_values
from ppo_jax.envs.host.layout import Layout, Shapes
from ppo_jax.envs.multi_agent import Roster, placeholder
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.utils import space_checks

Slots = np.ndarray | slice  # some rows of the buffers, by their numbers or as a mask
ALL = slice(None)

_FLAGS = ("terminated", "truncated", "done", "decides", "faulted")
_OF_GROUPS = {"group": np.int32, "group_reward": np.float32}


class BufferLayout:
    """Places the arrays of `AgentBuffers` in three vectors of words.

    Args:
        agents: The slots that belong to one env, and lie side by side.
        has_own_score: As in `EnvInfo`. Without it, `score` is another name for `reward`.
        roster: That of a lockstep env with several agents, whose turns, groups and state are reported too.

    Attributes:
        action: The actions.
        report: `obs`, and then all else that a step reports but `final_obs`.
        obs: `obs` alone, which is also the layout of `final_obs`.
        size: The words of all three.
    """

    def __init__(
        self,
        spec: BehaviorSpec,
        slots: int,
        agents: int = 1,
        has_own_score: bool = False,
        roster: Roster | None = None,
    ) -> None:
        roster = roster or Roster(spec, agents)
        self.spec, self.slots, self.agents, self.has_own_score = spec, slots, agents, has_own_score
        self.obs_leaves = roster.leaves()
        self.action_leaves = spaces.leaves(spec.action_space, "action")
        branches = spaces.branches(spec.action_space)
        self.branch_starts = np.cumsum([0, *branches[:-1]])  # in a mask
        self.action = Layout(self._shapes(self.action_leaves))
        self.obs = Layout(self._shapes(self.obs_leaves))
        self.report = Layout(
            {
                **self.obs.shapes,
                **{name: ((slots,), np.float32) for name in ("reward", "score")[: 1 + has_own_score]},
                **({"mask": ((slots, sum(branches)), bool)} if spec.masked else {}),
                **{name: ((slots,), bool) for name in _FLAGS},
                **({"waits": ((slots,), bool)} if roster.takes_turns else {}),
                **{name: ((slots,), dtype) for name, dtype in _OF_GROUPS.items() if roster.has_groups},
            }
        )
        self.size = self.action.size + self.report.size + self.obs.size

    def _shapes(self, leaves: Mapping[str, spaces.Leaf]) -> Shapes:
        return {
            name: ((self.slots, *map(int, leaf.shape or ())), spaces.dtype_of(leaf))
            for name, leaf in leaves.items()
        }


class AgentBuffers:
    """One behavior's arrays, with a row for each slot. An agent keeps its slot until its episode ends.

    They are written in place. Observations and actions are dicts of leaves, as in `spaces.flatten`. A step
    may both end a slot's episode and ask for the first action of its next. `reset` and `restart` zero the
    outcome.

    Attributes:
        decides: Which slots ask for an action. The others hold valid values that mean nothing.
        waits: Which others are in play, in a turn-based env.
        obs, mask: What each that decides shows. `mask` is bool `[slots, choices]`, or None.
        actions: What the next step applies to them.
        reward: What the last step paid for the slot's latest decision.
        terminated, truncated: Whether its episode ended there. No slot is both.
        final_obs: The last observation of an episode that was truncated. Other rows mean nothing.
        score, done: The reward and the ending as they are scored. `done` is that of the slot's env, so it
            waits for all the env's agents, and for the last of an Atari game's lives.
        faulted: The last step is void, for a fault of the env. It counts as terminated and done, with no
            reward, but the episode is to be learned from as cut short before it, and is not to be scored.
        group, group_reward: Each agent's group, or 0, and the part of `reward` that is that group's.
        team: Each agent's side, in an env that has teams.
        action_words, report_words, final_words: The same memory, as the words of `layout`.
    """

    def __init__(self, layout: BufferLayout, words: np.ndarray | None = None) -> None:
        self.layout = layout
        memory = np.zeros(layout.size, np.uint32) if words is None else words
        ends = np.cumsum([layout.action.size, layout.report.size])
        self.action_words, self.report_words, self.final_words = np.split(memory, ends)
        self.actions = layout.action.views(self.action_words)
        self.final_obs = layout.obs.views(self.final_words)
        self.report = report = layout.report.views(self.report_words)
        self.obs, self.mask = {name: report[name] for name in self.final_obs}, report.get("mask")
        self.reward, self.score = report["reward"], report.get("score", report["reward"])
        self.terminated, self.truncated, self.done, self.decides, self.faulted = map(
            report.__getitem__, _FLAGS
        )
        self.team = np.zeros(layout.slots, np.int64)
        self.waits = report.get("waits", np.zeros(layout.slots, bool))
        self.group = report.get("group", np.zeros(layout.slots, np.int64))
        self.group_reward = report.get("group_reward", np.zeros(layout.slots, np.float32))

        # What the checks of every step look at. A leaf of bytes can hold nothing invalid.
        self._continuous_actions = [x for x in self.actions.values() if x.dtype.kind == "f"]
        self._floats = _float_runs(layout.report, self.report_words)
        self._final_floats = [x for x in self.final_obs.values() if x.dtype.kind == "f"]
        self._discrete_leaves = {name: x for name, x in layout.obs_leaves.items() if not isinstance(x, Box)}
        self._discrete = [
            (self.obs[name], *space_checks.bounds(x)) for name, x in self._discrete_leaves.items()
        ]
        if words is None:
            self.clear_obs(ALL)
            for name, leaf in layout.action_leaves.items():
                self.actions[name][...] = placeholder(leaf)

    @classmethod
    def of_roster(cls, roster: Roster, num_envs: int) -> "AgentBuffers":
        """Returns those of a behavior in a batch of envs. The later half of each env's agents is team 1."""
        buffers = cls(BufferLayout(roster.spec, num_envs * roster.size, roster.size, roster=roster))
        buffers.team[:] = np.arange(len(buffers)) % roster.size >= roster.size // 2
        return buffers

    def __len__(self) -> int:
        return self.layout.slots

    @property
    def in_play(self) -> np.ndarray:
        """Which slots have an agent that decides, or waits for its turn."""
        return self.decides | self.waits

    def shown(self) -> dict[str, np.ndarray]:
        """Returns what an agent decides on: the leaves of `obs`, and any `mask`."""
        return self.obs if self.mask is None else self.obs | {"mask": self.mask}

    def grown(self, slots: int) -> "AgentBuffers":
        """Returns a copy with more slots."""
        larger = AgentBuffers(BufferLayout(self.layout.spec, slots))
        for new, old in ((larger.report, self.report), (larger.final_obs, self.final_obs)):
            for name, array in old.items():
                new[name][: len(self)] = array
        for name in ("team", *_OF_GROUPS):
            getattr(larger, name)[: len(self)] = getattr(self, name)
        return larger

    # Writing what an env gave. These raise `EnvApiError` for whatever a cast would hide.

    def write_obs(self, slots: Slots, obs: Mapping[str, np.ndarray], final: bool = False) -> None:
        count = len(self.reward[slots])
        for name, view in (self.final_obs if final else self.obs).items():
            if (values := obs[name]).shape != (shape := (count, *view.shape[1:])):
                raise EnvApiError(f"gave {name} of shape {values.shape} for {count} agents, and not {shape}")
            if not can_write(values.dtype, view.dtype) or (final and view.dtype.kind != "f"):
                check_values(self.layout.obs_leaves[name], values, name)
            view[slots] = values

    def clear_obs(self, slots: Slots) -> None:
        """Puts valid values in the observations and masks of slots that do not decide."""
        for name, leaf in self.layout.obs_leaves.items():
            self.obs[name][slots] = placeholder(leaf)
        if self.mask is not None:
            self.mask[slots] = True

    def write_outcome(
        self, slots: Slots, reward: ArrayLike, terminated: ArrayLike, truncated: ArrayLike
    ) -> None:
        """Writes a step's rewards and endings, for agents that are scored as they are learned from."""
        count = len(self.reward[slots])
        try:
            rewards = np.asarray(reward)
        except ValueError:  # ragged
            rewards = np.asarray(None)
        if rewards.shape != (count,) or rewards.dtype.kind not in "biuf":
            given = f"of shape {rewards.shape}" if rewards.ndim > 1 else f"{reward!r:.200}"
            raise EnvApiError(f"gave the rewards {given}, and not one number for each of {count} agents")
        if not np.shape(terminated) == np.shape(truncated) == (count,):
            raise EnvApiError(f"must give terminated and truncated for each of {count} agents")
        self.reward[slots] = self.score[slots] = rewards
        self.terminated[slots] = terminated
        self.done[slots] = np.logical_or(terminated, truncated)
        self.truncated[slots] = self.done[slots] & ~self.terminated[slots]

    def write_transition(self, transition: Transition) -> None:
        """Writes all slots from a step of a joint agent or a JAX env, whose arrays fit already."""
        self.write_observation(ALL, transition.next)
        for name, leaf in self.final_obs.items():
            leaf[...] = transition.final_obs[name]
        if transition.group_reward is not None:
            self.group_reward[:] = transition.group_reward
        self.reward[:], self.terminated[:], self.truncated[:] = transition[:3]
        self.done[:] = (
            self.terminated | self.truncated if transition.env_done is None else transition.env_done
        )

    def write_observation(self, slots: Slots, observation: Observation) -> None:
        """Writes some rows of an observation of all slots, whose arrays fit already."""
        for name, leaf in self.obs.items():
            leaf[slots] = observation.obs[name][slots]
        for name in ("mask", "waits", "group"):
            if (values := getattr(observation, name)) is not None:
                getattr(self, name)[slots] = values[slots]
        self.decides[slots] = True if observation.active is None else observation.active[slots]
        self.decides[slots] &= ~self.waits[slots]

    def take_out_of_play(self, slots: Slots) -> None:
        self.decides[slots] = self.waits[slots] = False

    def clear_outcome(self, slots: Slots = ALL) -> None:
        for array in (self.reward, self.score, self.group_reward, self.terminated, self.truncated, self.done):
            array[slots] = 0

    # The checks of every step. They look at all slots at once, and for the slot only if something is wrong.

    def check_actions(self) -> None:
        """Raises `EnvError` for an action that is not finite."""
        for actions in self._continuous_actions:
            if np.count_nonzero(np.isfinite(actions)) < actions.size:
                for slot in range(len(self)):
                    if problem := self._problem(slot, self.layout.action_leaves, self.actions):
                        clause = f"was not stepped, since the policy gave {problem}."
                        raise EnvError(slot // self.layout.agents, clause, broke_api=True)

    def check_report(self, envs: np.ndarray | None = None) -> None:
        """Raises `EnvError` for an invalid observation, reward or mask, in all envs or those numbered."""
        if self.is_valid():
            return
        agents, has_non_finite = self.layout.agents, np.logical_or(*self.non_finite())
        for slot in range(len(self)) if envs is None else self.slots_of(envs).tolist():
            if has_non_finite[slot]:
                raise self.describe_non_finite(slot)
            for name, leaf in self._discrete_leaves.items():
                if problem := space_checks.invalid_value(leaf, self.obs[name][slot], name):
                    raise EnvError(slot // agents, f"gave {problem}.", broke_api=True)
            if self.mask is None or np.logical_or.reduceat(self.mask[slot], self.layout.branch_starts).all():
                continue
            if self.decides[slot]:
                problem = "gave an action mask that allows no action. Allow one, or end the episode."
                raise EnvError(slot // agents, problem, broke_api=True)
            self.mask[slot] = True

    def non_finite(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns which slots have NaN or infinity in their step's outcome, and which in `obs`."""

        def in_any(arrays: Iterable[np.ndarray]) -> np.ndarray:
            rows = [~np.isfinite(x).reshape(len(self), -1).all(1) for x in arrays if x.dtype.kind == "f"]
            return np.any([np.zeros(len(self), bool), *rows], axis=0)

        in_outcome = in_any([self.reward, self.score]) | self.truncated & in_any(self.final_obs.values())
        return in_outcome, in_any(self.obs.values())

    def describe_non_finite(self, slot: int) -> EnvError:
        shown = self.final_obs if self.truncated[slot] else self.obs
        problem = self._problem(slot, self.layout.obs_leaves, shown)
        if not (problem or np.isfinite([self.reward[slot], self.score[slot]]).all()):
            clause = NON_FINITE_REWARD
        else:
            clause = f"gave {problem or self._problem(slot, self.layout.obs_leaves, self.obs)}"
        return EnvError(slot // self.layout.agents, f"{clause}.", broke_api=True, is_fault=True)

    def slots_of(self, envs: np.ndarray) -> np.ndarray:
        """Returns the slots of the envs with these numbers."""
        return (self.layout.agents * envs[:, None] + np.arange(self.layout.agents)).ravel()

    def is_valid(self) -> bool:
        """Returns whether `check_report` would find nothing."""
        for floats in self._floats:
            if np.count_nonzero(np.isfinite(floats)) < floats.size:
                return False
        if 1 in (truncated := self.truncated.tobytes()):  # which is many times faster than `any`
            for leaf in self._final_floats:  # by that copy, since a worker may be writing the other half
                if not np.isfinite(leaf[np.frombuffer(truncated, bool)]).all():
                    return False
        for values, low, high in self._discrete:
            if np.count_nonzero((low <= values) & (values <= high)) < values.size:
                return False
        return self.mask is None or bool(
            np.logical_or.reduceat(self.mask, self.layout.branch_starts, 1).all()
        )

    def _problem(
        self, slot: int, leaves: Mapping[str, spaces.Leaf], arrays: Mapping[str, np.ndarray]
    ) -> str | None:
        problems = (space_checks.invalid_value(x, arrays[name][slot], name) for name, x in leaves.items())
        return next(filter(None, problems), None)


def _float_runs(layout: Layout, words: np.ndarray) -> list[np.ndarray]:
    """Returns the float fields as few flat arrays, with neighbours joined, since each check is a call."""
    runs: list[slice] = []
    for place, _, dtype in layout.fields.values():
        if dtype.kind == "f":
            start = runs.pop().start if runs and runs[-1].stop == place.start else place.start
            runs.append(slice(start, place.stop))
    return [words[run].view(np.float32) for run in runs]
