"""The seed and the actions of each episode under way, which stand for the envs' state in a checkpoint.

An env's own state is out of reach: many cannot be pickled, and some that can be then act differently.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ppo_jax.envs.host.buffers import IDLE, RESET, SEEDS, STEP, SharedBuffers, StepLayouts
from ppo_jax.envs.host.pool import EnvPool

MAX_STEPS = 100_000  # a longer episode is not replayed, so that neither checkpoints nor resuming grow forever
PREFIX = "env."


class EpisodeLog:
    """
    Attributes:
        seeds: Of each env's episode. Env i plays `first + i`, then `first + i + envs`, and so on.
        steps: Taken in that episode.
        lessons: That it began in, as in `WithOptions`.
    """

    def __init__(self, layouts: StepLayouts, seed: int, first_env: int = 0) -> None:
        """`first_env` is the place of these envs among those of all hosts."""
        self._layout, self._own = layouts.action, slice(first_env, first_env + layouts.rows)
        # Hashed, or neighbouring seeds of runs would share episodes.
        first = int(np.random.SeedSequence(seed).generate_state(1)[0])
        self.seeds = ((first + first_env + np.arange(layouts.rows)) % SEEDS).astype(np.int32)
        self.steps = np.zeros(layouts.rows, np.int64)
        self.lessons = np.zeros(layouts.rows, np.int32)
        self._rollouts: list[np.ndarray] = []  # the latest actions, `[steps, words]`

    def extend(self, actions: np.ndarray, ended: np.ndarray, buffers: SharedBuffers) -> None:
        """Adds a rollout's actions `[steps, words]` and endings `[steps, envs]`."""
        self.steps = np.where(ended.any(0), ended[::-1].argmax(0), self.steps + len(ended))
        self.seeds, self.lessons = buffers.seed.copy(), np.where(ended.any(0), buffers.lesson, self.lessons)
        self._rollouts.append(actions.copy())
        spare = sum(map(len, self._rollouts)) - self._needed()
        while self._rollouts and spare >= len(self._rollouts[0]):
            spare -= len(self._rollouts.pop(0))

    def _needed(self) -> int:
        return int(self.steps[self.steps <= MAX_STEPS].max(initial=0))

    def _actions(self) -> np.ndarray:
        kept = np.concatenate([self._layout.zeros(0), *self._rollouts])
        return kept[max(len(kept) - self._needed(), 0) :]

    def arrays(self) -> dict[str, np.ndarray]:
        """Actions are `[steps, envs, ...]`, and an env's episode is the last of those steps."""
        own: dict[str, np.ndarray] = self._layout.views(self._actions()) | {
            "seeds": self.seeds,
            "steps": self.steps,
        }
        own |= {"lessons": self.lessons} if self.lessons.any() else {}
        return {PREFIX + name: array.copy() for name, array in own.items() if array.size}

    def load(self, saved: Mapping[str, np.ndarray]) -> None:
        """What does not fit is left out, and then fails to replay."""
        self.steps = self.steps + MAX_STEPS + 1
        for name in ("seeds", "steps", "lessons"):
            if PREFIX + name in saved:
                setattr(self, name, saved[PREFIX + name][self._own].copy())
        actions = self._layout.zeros(self._needed())
        for name, view in self._layout.views(actions).items():
            own = saved.get(PREFIX + name, np.zeros((0, 0)))[::-1][: len(view)][::-1, self._own]
            if own.shape == view.shape:
                view[...] = own
        self._rollouts = [actions]

    def replay(self, pool: EnvPool) -> np.ndarray:
        """Plays each episode again. Returns the envs that got to its last step, in whatever state."""
        buffers, on_track = pool.buffers, self.steps <= MAX_STEPS
        buffers.seed[:], buffers.order[:] = self.seeds, np.where(on_track, RESET, IDLE)
        buffers.lesson[:] = self.lessons
        pool.run()
        actions = self._actions()
        for left, words in zip(range(len(actions), 0, -1), actions, strict=True):
            buffers.action_words[:] = words
            on_track &= (self.steps < left) | buffers.allowed()
            buffers.order[:] = np.where(on_track & (self.steps >= left), STEP, IDLE)
            pool.run()
            on_track &= ~(buffers.terminated | buffers.truncated)
        return on_track

    def begin(self, pool: EnvPool, rows: np.ndarray, moved_on: bool, lesson: int) -> None:
        """Starts episodes in the envs where `rows`, from their next seeds if `moved_on`."""
        buffers = pool.buffers
        buffers.seed[:], buffers.order[:] = self.seeds, np.where(rows, RESET, IDLE)
        buffers.next_seed(rows & moved_on)
        buffers.lesson[:], self.lessons = lesson, np.where(rows, np.int32(lesson), self.lessons)
        pool.run()
        self.seeds, self.steps = buffers.seed.copy(), np.where(rows, 0, self.steps)
        buffers.order[:] = STEP


def combined(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The `arrays` of each host's envs, as those of all. Actions are aligned at their last step."""
    whole = {}
    for name in sorted({name for part in parts for name in part}):
        like = max((part[name] for part in parts if name in part), key=len)
        if like.ndim == 1:
            whole[name] = np.concatenate([part[name] for part in parts])
            continue
        owns = [part.get(name, like[:0]) for part in parts]
        whole[name] = np.concatenate([np.concatenate([np.zeros_like(like[len(x) :]), x]) for x in owns], 1)
    return whole
