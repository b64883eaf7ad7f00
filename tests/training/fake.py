"""A trainer whose program only counts and whose clock only the program moves, for tests of all but learning.

Checkpoints, logs, models and mirrors are real. A test takes a fraction of a second, since nothing is traced.
"""

import functools
from dataclasses import dataclass

import jax
import numpy as np

import ppo_jax as pj
from ppo_jax.algo import obs_samples, space_check
from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.algo.metrics import FAULT_COUNTS
from ppo_jax.utils import interrupts
from tests.training import in_memory, small

BEST_ITERATION = 16  # where evaluations score highest


@dataclass
class Clock:
    now: float = 0.0

    def __call__(self):
        return self.now


class Program:
    """Its state, metrics and scores follow from the iteration alone, so a resume that slips shows in them.

    Args:
        state: A real program's snapshot, whose parameters it scales.
    """

    asynchronous = True
    max_iterations = 64
    is_scored_by_training = False
    iteration_seconds = 0.01
    evaluation_seconds = 0.0

    def __init__(self, columns, state, clock):
        self._columns, self._state, self._clock = columns, state, clock
        self.iteration = 0

    def check(self, saved):
        assert saved.keys() == self._state.keys()

    def compile_jobs(self, needs_init):
        return []

    def load(self, starts):
        (start,) = starts
        self.iteration = int(start.saved["iteration"]) if start.saved else 0

    def advance(self, iterations):
        numbers = self.iteration + 1 + np.arange(iterations, dtype=np.float32)
        self.iteration += iterations
        self._clock.now += iterations * self.iteration_seconds
        metrics = {name: np.tile(numbers[:, None], len(keys)) for name, keys in self._columns.items()}
        for name, keys in self._columns.items():
            metrics[name][:, 0] = 0  # no NaN has appeared
            metrics[name][:, [key.startswith(space_check.PREFIX) for key in keys]] = np.nan
        return [metrics | {FAULT_COUNTS: np.zeros((iterations, 2), int)}]

    def snapshot(self):
        scale = np.float32(1 + self.iteration / (100 + self.iteration))
        state = {name: x * scale if ".weights.params." in name else x for name, x in self._state.items()}
        return [state | {"iteration": np.array(self.iteration, np.int32)}]

    def evaluate(self, which, sampled):
        self._clock.now += self.evaluation_seconds
        interrupts.check()
        score = 100.0 - abs(self.iteration - BEST_ITERATION)
        return [dict.fromkeys(self._columns, EpisodeStats(np.array([score]), np.array([10]), {}))]

    def play(self, run, match):
        raise AssertionError("It has no self-play.")

    def close(self):
        pass


@functools.cache
def _real(env_id):
    """Returns a real setup, with its exporters, and a state in which every slot of observations is filled."""
    setup = in_memory.build(small.config(env={"id": env_id}))
    program = in_memory.started(setup)
    program.advance(obs_samples.SLOTS)
    return setup, jax.device_get(program.snapshot()[0])


@dataclass
class Builder:
    clock: Clock
    may_be_cut_short = True

    def build(self, plan):
        setup, state = _real(plan.config.env.id)
        return setup, Program(setup.ppo.metric_columns(), state, self.clock)

    def close(self):
        pass


class Trainer(pj.Trainer):
    def __init__(self, *args, **options):
        self._clock = Clock()
        super().__init__(*args, **options)

    def _make_builder(self, source):
        return Builder(self._clock)


def train(run, settings=None, **options):
    """Like `small.train`. Settings that shape the network have no effect."""
    return Trainer(None, small.config(**settings or {}), run, **options).run()
