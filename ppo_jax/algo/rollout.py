"""Acting, and collecting a rollout from JAX envs."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp

from ppo_jax.algo.backend import Backend
from ppo_jax.algo.state import AgentState, Games, OpponentPool, TrainState
from ppo_jax.envs.behaviors import Observation, Transition
from ppo_jax.envs.vector import Draws, EnvParams, VectorEnv
from ppo_jax.policy.distributions import Action, Noise

Tree = TypeVar("Tree")


class PolicyStep(NamedTuple):
    action: Action
    log_prob: jax.Array
    memory: jax.Array  # after this step
    env_action: dict[str, jax.Array]


class Trajectory(NamedTuple):
    """One step of a behavior's agents, or stacked, `[steps, agents, ...]`."""

    observation: Observation
    memory: jax.Array  # before the step
    action: Action
    log_prob: jax.Array
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    metrics: dict[str, jax.Array]
    restarted: jax.Array | None  # see `Transition`


class TruncationObs(NamedTuple):
    """Where truncated episodes ended, `[spans, agents, ...]`.

    The rollout is cut into equal spans so short that no agent is truncated twice in one. Under a
    plain time limit that is mostly a single span, which spares a second copy of all observations
    and a second pass of the critic.
    """

    obs: dict[str, jax.Array]
    memory: jax.Array


class Rollout(NamedTuple):
    steps: Trajectory
    finals: TruncationObs


def span_length(rollout_steps: int, truncation_gap: int | None) -> int:
    """The longest span of `TruncationObs` that divides the rollout."""
    longest = min(rollout_steps, truncation_gap or rollout_steps)
    return next(length for length in range(longest, 0, -1) if rollout_steps % length == 0)


def act(backend: Backend, acting_weights: Any, agents: AgentState, noise: Noise) -> PolicyStep:
    """Decides one step, with the weights that `Backend.acting_weights` has prepared."""
    action, log_prob, memory = backend.act(acting_weights, agents.observation, agents.memory, noise)
    return PolicyStep(action, log_prob, memory, backend.policy.actions.to_env(action))


def store_transition(
    agents: AgentState, decision: PolicyStep, transition: Transition
) -> tuple[AgentState, Trajectory]:
    """The agents after a step, and the step as the learner reads it."""
    ended = transition.terminated | transition.truncated
    if transition.acted is not None:
        ended |= ~transition.acted  # so that whoever joins starts with no memory
    step = Trajectory(
        agents.observation,
        agents.memory,
        decision.action,
        decision.log_prob,
        transition.reward,
        transition.terminated,
        transition.truncated,
        transition.metrics,
        transition.restarted,
    )
    return agents._replace(
        observation=transition.next, memory=jnp.where(ended[:, None], 0.0, decision.memory)
    ), step


def correlate(last: jax.Array, normal: jax.Array, correlation: jax.Array) -> jax.Array:
    """Makes noise `[steps, agents, size]` follow on from `last`. Each step's stays standard normal."""

    def step(last: jax.Array, fresh: jax.Array) -> tuple[jax.Array, jax.Array]:
        noise = correlation * last + jnp.sqrt(1 - correlation**2) * fresh
        return noise, noise

    return jax.lax.scan(step, last, normal)[1] if normal.size else normal


def sample_noise(
    backend: Backend, keys: jax.Array, agents: AgentState, steps: int, correlation: jax.Array | None
) -> tuple[AgentState, Noise]:
    """The exploration noise of a whole rollout, `[steps, agents, ...]`, from a key for each agent."""
    noise = jax.vmap(lambda key: backend.policy.draw_noise(key, (steps,)), out_axes=1)(keys)
    if correlation is not None:
        noise = noise._replace(normal=correlate(agents.noise, noise.normal, correlation))
    return agents._replace(noise=noise.normal[-1]), noise


class Rival(Protocol):
    """The seam for `self_play.SelfPlay`."""

    @property
    def behavior(self) -> str: ...
    def act(
        self, opponents: OpponentPool, games: Games, agents: AgentState, noise: Noise, own: PolicyStep
    ) -> PolicyStep: ...
    def after(
        self, opponents: OpponentPool, games: Games, step: Trajectory, draws: Any
    ) -> tuple[Games, Trajectory, jax.Array]: ...
    def rated(self, opponents: OpponentPool, games: Games, results: jax.Array) -> OpponentPool: ...


def collect(
    env: VectorEnv,
    backends: Mapping[str, Backend],
    state: TrainState,
    chances: tuple[Mapping[str, Noise], Draws, Any],
    params: EnvParams,
    rival: Rival | None,
    unroll: int,
) -> tuple[TrainState, dict[str, Rollout]]:
    """Plays a rollout. `chances` is the randomness of the agents, the envs and the rival, `[steps, ...]`."""
    steps, opponents = len(chances[1].step_keys), state.opponents
    span = span_length(steps, env.truncation_gap)
    weights = {name: b.acting_weights(state.learners[name].weights) for name, b in backends.items()}

    def env_step(carry: Any, inputs: Any) -> Any:
        (env_state, agents, games, finals), (noise, draws, next_games) = carry, inputs
        decisions = {
            name: act(backend, weights[name], agents[name], noise[name]) for name, backend in backends.items()
        }
        if rival and opponents:
            name = rival.behavior
            decisions[name] = rival.act(opponents, games, agents[name], noise[name], decisions[name])
        actions = {name: decision.env_action for name, decision in decisions.items()}
        env_state, transitions = env.step(draws, env_state, actions, params)
        agents, finals, recorded, results = dict(agents), dict(finals), {}, None
        for name, transition in transitions.items():
            agents[name], recorded[name] = store_transition(agents[name], decisions[name], transition)
            reached = TruncationObs(transition.final_obs, decisions[name].memory)
            finals[name] = where(transition.truncated, reached, finals[name])
        if rival and opponents:
            games, recorded[rival.behavior], results = rival.after(
                opponents, games, recorded[rival.behavior], next_games
            )
        packed = {name: backends[name].pack_step(step) for name, step in recorded.items()}
        return (env_state, agents, games, finals), (packed, results)

    def env_span(carry: Any, inputs: Any) -> Any:
        unused = {
            name: TruncationObs(agents.observation.obs, agents.memory) for name, agents in carry[1].items()
        }
        (*carry, finals), recorded = jax.lax.scan(env_step, (*carry, unused), inputs, unroll=unroll)
        return tuple(carry), (recorded, finals)

    inputs = jax.tree.map(lambda x: x.reshape(steps // span, span, *x.shape[1:]), chances)
    (env_state, agents, games), (recorded, finals) = jax.lax.scan(
        env_span,
        (state.env, state.agents, opponents and opponents.games),
        inputs,
        unroll=max(1, unroll // span),
    )
    recorded, results = jax.tree.map(lambda x: x.reshape(steps, *x.shape[2:]), recorded)
    rollouts = {name: Rollout(b.unpack_steps(recorded[name]), finals[name]) for name, b in backends.items()}
    if rival and opponents and games:
        opponents = rival.rated(opponents, games, results)
    return state._replace(env=env_state, agents=agents, opponents=opponents), rollouts


def where(chosen: jax.Array, new: Tree, old: Tree) -> Tree:
    """Row by row."""
    return jax.tree.map(lambda new, old: jax.vmap(jnp.where)(chosen, new, old), new, old)
