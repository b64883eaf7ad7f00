"""The settings that a command would train with."""

from ppo_jax.config.load import dump_config
from ppo_jax.config.schema import Config
from ppo_jax.training import features
from ppo_jax.training.assembly import make_policies, resolved
from ppo_jax.training.plan import make_plan
from ppo_jax.training.request import Request
from ppo_jax.training.venue import Venue
from ppo_jax.training.world import EnvSource, open_world


def settings_text(
    config: Config, run_dir: str | None, init_from: str | None, resume_from: str | None, allow_changes: bool
) -> str:
    """As YAML. It builds the env, since sizes follow it, and writes nothing."""
    request = Request.of(None, config, run_dir, init_from, resume_from, allow_changes)
    return dump_config(checked(make_plan(request).config))


def checked(config: Config) -> Config:
    """The resolved config, after the checks of its settings against its env."""
    world = open_world(EnvSource(), config)
    shards = Venue().mesh(world, config).shards
    config = resolved(world, config, make_policies(world, config), shards.count)
    features.curriculum(config, world.lineup, shards)
    features.two_sided(config, world.lineup.agents)
    return config
