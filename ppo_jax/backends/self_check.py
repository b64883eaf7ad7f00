"""The start-up check, which compares a backend with float32 autodiff on a made-up trial."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ppo_jax.algo import epochs
from ppo_jax.algo.backend import Backend, Sampled
from ppo_jax.algo.epochs import UpdateState
from ppo_jax.algo.losses import LossStats
from ppo_jax.algo.minibatches import as_rows
from ppo_jax.backends.base import Unusable, Workload
from ppo_jax.backends.trial import Trial, complete, draft_trial
from ppo_jax.policy.policy import Params, Policy

Options = dict[str, Any] | None

_TRIALS = 3


class Answers(NamedTuple):
    """What each method of a backend gives for a trial."""

    head: Any  # of one step's agents
    sampled: Sampled
    values: Any  # of the whole rollout, asked for in two parts
    gradient: Params  # of the first minibatch
    stats: LossStats
    update: UpdateState  # over all minibatches; its arrays hold what the gradients have added


Reference = Callable[[int], tuple[Trial, Answers]]  # from a seed


def references(policy: Policy, workload: Workload, options: Options = None) -> Reference:
    """Returns a function that gives a trial, and autodiff's answers to it. `options` are XLA's."""

    @functools.partial(jax.jit, compiler_options=options)
    def trial_and_answers(draft: Trial) -> tuple[Trial, Answers]:
        trial = complete(policy, workload, draft)
        return trial, exact_answers_of(policy, with_muon=workload.with_muon)(trial)

    return lambda seed: trial_and_answers(draft_trial(policy, workload, seed=seed))


def require_agreement(backend: Backend, workload: Workload, tolerance: float) -> None:
    """Raises `Unusable` unless `backend` runs on this device and agrees with autodiff."""
    # The trial has no target KL, so this changes the code that runs, and not the answers.
    stops_early = workload.ppo.target_kl is not None
    reference = references(backend.policy, workload)
    require_answers(backend, reference, tolerance, stops_early=stops_early, with_muon=workload.with_muon)


def require_answers(
    backend: Backend,
    reference: Reference,
    tolerance: float,
    options: Options = None,
    stops_early: bool = False,
    with_muon: bool = False,
) -> None:
    """Raises `Unusable` unless `backend` gives all the expected answers to one of a few trials.

    A mistake shows in every trial. Rounding spoils one now and then, by carrying a ReLU's input across 0.
    """
    ask = jax.jit(answers_of(backend, stops_early, with_muon), compiler_options=options)
    for seed in range(_TRIALS):
        trial, expected = reference(seed)
        try:
            actual = jax.device_get(ask(trial))
        except Exception as error:  # Pallas, Triton and the driver each raise their own kinds
            summary = str(error).strip().partition("\n")[0][:200].rstrip(".")
            raise Unusable(f"they failed to compile or run ({type(error).__name__}: {summary})") from error
        gaps = errors(actual, jax.device_get(expected))
        if not (wrong := [name for name, gap in gaps.items() if not gap <= tolerance]):
            return
    raise Unusable(
        f"at start-up their {wrong[0]} differed from float32 autodiff's by {100 * gaps[wrong[0]]:.2g}%, "
        f"where {100 * tolerance:.2g}% is allowed"
    )


def answers_of(
    backend: Backend, stops_early: bool = False, with_muon: bool = False
) -> Callable[[Trial], Answers]:
    """Returns a function that asks a backend everything that training does."""

    def answers(trial: Trial) -> Answers:
        weights, observation, noise, batch, minibatches, adam, hp = trial
        params, agents = weights.params, len(noise.normal)
        features, memory = jax.tree.map(lambda x: as_rows(as_rows(x)), (batch.features, batch.memory))
        head = backend.head(params, *jax.tree.map(lambda x: x[:agents], (features, memory)))
        sampled = backend.act(backend.acting_weights(weights), observation, memory[:agents], noise)
        first = jax.tree.map(lambda x: x[0], minibatches)
        rows, wanted = first.tiles.size * batch.log_prob[0].size, jnp.arange(len(memory)) % 7 > 0
        values = jnp.where(
            wanted, *(backend.values(params, features, memory, rows, x) for x in (wanted, ~wanted))
        )
        end = backend.run_epochs(params, adam, batch, minibatches, hp, stops_early, with_muon)
        steps = end.opt_state.count - adam.count
        added = end.opt_state._replace(
            count=steps,
            mu=end.opt_state.mu - epochs.ADAM_B1**steps * adam.mu,
            nu=end.opt_state.nu - epochs.ADAM_B2**steps * adam.nu,
        )
        update = UpdateState(end.params - ravel_pytree(params)[0], added, end.totals)
        return Answers(head, sampled, values, *backend.grad_fn(batch, hp)(params, first), update)

    return answers


def exact_answers_of(
    policy: Policy, stops_early: bool = False, with_muon: bool = False
) -> Callable[[Trial], Answers]:
    """Returns the same from XLA in full float32, whatever precision `policy` has."""
    answers = answers_of(Backend(policy.in_float32()), stops_early, with_muon)
    return jax.default_matmul_precision("highest")(answers)


def errors(actual: Answers, expected: Answers) -> dict[str, float]:
    """Returns the relative error of each answer, and of each parameter's gradient apart."""

    def rms(x: Any) -> float:
        return math.sqrt(np.square(x, dtype=np.float64).mean()) if x.size else 0.0

    def relative(actual: Any, expected: Any, least: float = 0.0) -> float:
        return rms(actual - expected) / max(rms(expected), least, 1e-30)

    def named(answers: Answers) -> tuple[dict[str, Any], ...]:
        action, update = answers.sampled.action, answers.update
        return (
            {
                "policy output": answers.head,
                "discrete action": action.discrete,
                "continuous action": action.continuous,
                "value": answers.values,
                "memory": answers.sampled.memory,
            },
            {
                "log probability": answers.sampled.log_prob,
                **answers.stats._asdict(),
                **{
                    f"total {name}": total
                    for name, total in zip(("count", *epochs.STAT_NAMES), update.totals, strict=True)
                },
            },
            {
                "parameter update": update.params,
                "count of Adam steps": update.opt_state.count,
                "first moment in Adam": update.opt_state.mu,
                "second moment in Adam": update.opt_state.nu,
            },
        )

    (outputs, scalars, update), (exact_outputs, exact_scalars, exact_update) = named(actual), named(expected)
    gaps = {name: relative(x, exact_outputs[name]) for name, x in outputs.items()}
    wanted = {_name(path): x for path, x in jax.tree.leaves_with_path(expected.gradient)}
    for path, x in jax.tree.leaves_with_path(actual.gradient):
        # A few numbers may all be near 0 by chance, so a layer's weights set the scale for its vectors.
        name = _name(path)
        layer = "actor_head" if name == "log_std" else name.rpartition(".")[0].replace("norm_", "dense_")
        gaps[f"gradient of {name}"] = relative(
            x, wanted[name], rms(wanted.get(f"{layer}.kernel", wanted[name]))
        )
    gaps |= {name: relative(x, exact_scalars[name], 0.1) for name, x in scalars.items()}
    return gaps | {name: relative(x, exact_update[name]) for name, x in update.items()}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
