"""Times the kernels against XLA on the training device, at the shapes of the run."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from ppo_jax.algo.backend import Backend
from ppo_jax.algo.minibatches import as_rows
from ppo_jax.backends.base import Workload
from ppo_jax.backends.trial import Trial, make_trial

_TURNS = 5
_UNROLL = 8  # as in a rollout


def iteration_seconds(
    backends: Sequence[Backend], workload: Workload, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Returns the time that each backend of one policy takes for an iteration, without the env.

    They take turns and each one's best counts, so that a passing load on the device decides nothing.
    """
    trial = make_trial(backends[0].policy, workload)
    programs = [jax.jit(_iteration(backend, workload)) for backend in backends]
    for program in programs:
        jax.block_until_ready(program(trial))  # compiles it

    def seconds(program: Callable[[Trial], Any]) -> float:
        began = clock()
        jax.block_until_ready(program(trial))
        return clock() - began

    turns = [[seconds(program) for program in programs] for _ in range(_TURNS)]
    return np.min(turns, axis=0).tolist()


def _iteration(backend: Backend, workload: Workload) -> Callable[[Trial], Any]:
    """Returns a function that acts for a rollout, computes its values, and makes a whole update."""
    ppo = workload.ppo
    assert ppo.minibatches
    updates, pieces = ppo.epochs * ppo.minibatches, ppo.minibatches

    def iteration(trial: Trial) -> Any:
        weights, observation, noise, batch, minibatches, adam, hp = trial
        acting_weights = backend.acting_weights(weights)
        memory = backend.policy.initial_memory(workload.num_agents)

        def act(inputs: Any, _: None) -> Any:
            # Without the barrier XLA would see that every step is the same, and compute only one.
            return lax.optimization_barrier(
                (inputs, backend.act(acting_weights, inputs[0], memory, inputs[1]))
            )

        sampled = lax.scan(act, (observation, noise), length=ppo.rollout_steps, unroll=_UNROLL)[1]
        features, memories = jax.tree.map(lambda x: as_rows(as_rows(x)), (batch.features, batch.memory))
        values = backend.values(weights.params, features, memories, len(memories) // pieces)
        repeated = jax.tree.map(lambda x: x[np.arange(updates) % len(x)], minibatches)
        end = backend.run_epochs(weights.params, adam, batch, repeated, hp, False, workload.with_muon)
        return sampled, values, end

    return iteration
