"""Knows the ids that are bare names, without importing jax, so that a mistyped one is refused at once."""

from ppo_jax.envs import registered

BUILT_IN_IDS = ("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0")
OWN_ENV = "An env of your own is named path/file.py:Name or pkg.mod:Name."


def find_registered(name: str) -> registered.Registered:
    """Returns Gymnasium's env of a name that is not built in, or raises UsageError with the nearest name."""
    return registered.find(name, BUILT_IN_IDS, OWN_ENV)


def refuse_unknown_name(env_id: str | None) -> None:
    """Raises UsageError for a bare name that no env has. Other ids need their library or their file."""
    if env_id and env_id not in BUILT_IN_IDS and ":" not in env_id and not env_id.endswith(".py"):
        find_registered(env_id)
