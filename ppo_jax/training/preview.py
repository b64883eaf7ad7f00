"""The settings that a command would train with."""

from ppo_jax.config.load import dump_config
from ppo_jax.config.schema import Config
from ppo_jax.envs.source import EnvSource
from ppo_jax.training import features
from ppo_jax.training.build import make_policies, resolved
from ppo_jax.training.request import RunRequest
from ppo_jax.training.resume import make_plan
from ppo_jax.training.venue import Venue
from ppo_jax.training.world import open_world


def settings_text(
    config: Config, run_dir: str | None, init_from: str | None, resume_from: str | None, allow_changes: bool
) -> str:
    """As YAML. It builds the env, since sizes follow it, and writes nothing."""
    request = RunRequest.of(None, config, run_dir, init_from, resume_from, allow_changes)
    return dump_config(checked(make_plan(request).config))


def checked(config: Config) -> Config:
    """The resolved config, after the checks of its settings against its env."""
    world = open_world(EnvSource(), config)
    collectives = Venue().mesh(world, config).collectives
    config = resolved(world, config, make_policies(world, config), collectives.count)
    features.curriculum(config, world.splitter, collectives)
    features.two_sided(config, world.splitter.agents)
    return config
