"""These functions build a run's PPO and its program, with no directory and no training loop."""

from ppo_jax.envs.opener import ForTraining, open_env
from ppo_jax.envs.source import EnvSource
from ppo_jax.training.build import build_training, make_program
from ppo_jax.training.builder import prepare_run
from ppo_jax.training.plan import RunPlan
from ppo_jax.training.programs.base import run_compile_jobs


def build(config, env=None):
    """Returns the `TrainingSetup` for an instance of an env, or for the config's."""
    return build_training(open_env(config.env, ForTraining(config, EnvSource(env))), RunPlan(config))


def started(setup):
    """Returns the compiled program at step 0."""
    program = make_program(setup)
    start = prepare_run(setup, program, RunPlan(setup.config))
    run_compile_jobs(program.compile_jobs(needs_init=True))
    program.load([start])
    return program
