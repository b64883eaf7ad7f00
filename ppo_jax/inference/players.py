"""This module chooses who plays beside and against a model, from its run and the flag `--against`."""

import os
from pathlib import Path

from ppo_jax.errors import UsageError, suggest
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.actors import Actor, OnnxActor, Players, random_actor
from ppo_jax.inference.envs import EpisodeEnv
from ppo_jax.inference.load import load_policy
from ppo_jax.run.directory import PathLike, RunDirectory
from ppo_jax.spaces import AGENT


def model_players(
    env: EpisodeEnv, source: PathLike, policy: OnnxPolicy, seed: int, against: str | None = None
) -> Players:
    """Returns players in which `policy` has its own behavior. Every model is checked against the env.

    The other behaviors come from the same checkpoint, or act at random if `source` is a bare model.

    Args:
        source: The run or the file that `policy` came from.
        seed: For the actors that play at random.
        against: Who plays the other behaviors instead: `random`, a run, a model, or `latest`, `best` or a
            step of `source`. Where the run used self-play, or the env has one behavior, it plays the other
            side of the policy's own behavior.
    """
    specs = env.splitter.specs
    if not env.splitter.agent_spec:
        policy.check_fit(specs[AGENT])
        if against:
            raise UsageError(
                "--against is for an env with several agents, and this one has one. Leave it out."
            )
        return Players({AGENT: OnnxActor(policy)})

    focus, run = policy.metadata["behavior"], Path(source).expanduser()
    if focus not in specs:
        raise UsageError(f"The model drives {focus}, which this env does not have. {suggest(focus, specs)}")
    is_run = os.path.isdir(run)

    def actor_for(behavior: str, who: str | None) -> Actor:
        if who is None and is_run:
            model = load_policy(run, policy.step, behavior)
        elif who is None or who == "random":
            return random_actor(specs[behavior], seed + list(specs).index(behavior))
        elif is_run and (who in ("latest", "best") or who.isdigit()):
            model = load_policy(run, who, behavior)
        elif os.path.exists(path := Path(who).expanduser()):
            model = load_policy(path, None, behavior if os.path.isdir(path) else None)
        else:
            choices = "random, latest, best, a step, " if is_run else "random, "
            raise UsageError(
                f"--against is {who}, which does not exist. Give {choices}a run or an .onnx file."
            )
        model.check_fit(specs[behavior])
        return OnnxActor(model)

    policy.check_fit(specs[focus])
    self_play = RunDirectory.open(run).config().self_play if is_run else None
    opponent = None
    if (self_play and self_play.behavior in (None, focus)) or (against and len(specs) == 1):
        if env.splitter.agents[focus] % 2:
            raise UsageError(f"--against needs other behaviors or two equal sides, and {focus} has neither.")
        opponent = actor_for(focus, against or "random")
    others = None if opponent else against
    actors = {name: OnnxActor(policy) if name == focus else actor_for(name, others) for name in specs}
    return Players(actors, focus, opponent)


def has_random_player(players: Players) -> bool:
    """Returns whether any of the actors that `model_players` gave acts at random."""
    actors = [*players.actors.values(), players.opponent]
    return any(actor and not isinstance(actor, OnnxActor) for actor in actors)


def policies_by_behavior(source: PathLike, policy: OnnxPolicy) -> dict[str, OnnxPolicy]:
    """Returns `policy`, and if `source` is a run, the other behaviors' models of the same checkpoint."""
    focus, run = policy.metadata["behavior"], Path(source).expanduser()
    behaviors = []
    if os.path.isdir(run):  # one that appeared later in a game has no model of this step
        opened = RunDirectory.open(run)
        behaviors = [
            x
            for x in opened.record["behaviors"]
            if opened.model(x, policy.step).exists() or policy.step in opened.history(x)
        ]
    return {focus: policy} | {
        name: load_policy(run, policy.step, name) for name in behaviors if name != focus
    }
