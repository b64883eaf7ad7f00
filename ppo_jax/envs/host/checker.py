"""The usual mistakes in a Gymnasium env, found by stepping it as training would."""

import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.config.env import EnvConfig
from ppo_jax.envs import registry
from ppo_jax.envs.checker_findings import Finding
from ppo_jax.envs.host.board import RESET, STEP, Board, Layouts
from ppo_jax.envs.host.local import Failure, Local
from ppo_jax.envs.host.probe import RandomActions, probe
from ppo_jax.errors import TrainingError, UsageError


def check(settings: EnvConfig, steps: int, seed: int) -> list[Finding]:
    recipe = registry.recipe(settings)
    env = recipe.make()
    try:
        layouts = Layouts(probe(env, recipe.label, settings.timeout_seconds).spec, 1)
    except (UsageError, TrainingError) as error:
        return [Finding("error", str(error))]

    def play() -> np.ndarray:
        board, words = Board(layouts, 1), []
        crew, actions = Local(board, 1, recipe.make, settings.timeout_seconds), RandomActions(board, seed)
        board.seed[:] = seed % 2**31
        try:
            crew.open()
            for order in [RESET, *[STEP] * steps]:
                board.order[:] = order
                crew.run()
                words.append(board.report_words.copy())
                actions.draw()
        finally:
            crew.close()
        return np.array(words)

    try:
        first, second = play(), play()
    except Failure as failure:
        return [Finding("error", f"The env {str(failure).rstrip()}")]
    seen, found = layouts.report.views(first), []
    for name, leaf in (spaces.leaves(layouts.spec.observation_space, "obs") | {"reward": None}).items():
        if not np.isfinite(seen[name]).all():
            found.append(Finding("error", f"{name} has NaN or infinity. Look for a division by zero."))
        elif isinstance(leaf, Box) and ((seen[name] < leaf.low) | (seen[name] > leaf.high)).any():
            problem = f"{name} runs from {seen[name].min():.4g} to {seen[name].max():.4g}, outside its space."
            found.append(Finding("warning", f"{problem} Widen the space, or clip the values."))
    if (differs := (first != second).any(1)).any():
        problem = f"The env does not obey its seed: two copies differ at step {differs.argmax()}."
        advice = "Draw from self.np_random after super().reset(seed=seed), or resuming will not be exact."
        found.append(Finding("warning", f"{problem} {advice}"))
    return found
