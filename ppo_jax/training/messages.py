"""Words what the trainer prints as it starts and ends."""

import json
from collections.abc import Sequence

from ppo_jax.config.defaults import FOLLOWING_THE_ENV
from ppo_jax.config.schema import Config
from ppo_jax.config.values import dotted
from ppo_jax.errors import TrainingError
from ppo_jax.run import index
from ppo_jax.run.callbacks import Result
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import METRICS, sample_rows
from ppo_jax.run.record import Record, Timings
from ppo_jax.run.timeline import final_step
from ppo_jax.training import stalls
from ppo_jax.training.plan import RunPlan
from ppo_jax.utils.units import format_count, format_duration

_STOPPED = {"stopped": "Stopped", "time_limit": "Stopped for the time limit", "interrupted": "Interrupted"}


def opening(plan: RunPlan, record: Record) -> str:
    """Returns the lines that open training."""
    run_dir, config = plan.run_dir, record.config()
    how = f"Resuming {run_dir} from step {plan.start.step:,}" if plan.start else f"Starting {run_dir}"
    count = f"{record.device_count} x " * (record.device_count > 1)
    if plan.init_checkpoint:
        how += f" with the weights of {plan.init_checkpoint.path}"
    if teachers := sorted({str(config.distill_for(name).teacher) for name in record.teachers}):
        how += f", taught by {' and '.join(teachers)}"
    return (
        f"{how}: {record.env['env_id']}, {format_count(final_step(config, record.behaviors))} steps, "
        f"{config.env.num_envs:,} env{'s' * (config.env.num_envs != 1)} x {config.ppo.rollout_steps} an "
        f"iteration.\n{'' if plan.start else _chosen(plan.config, config)}"
        f"Device: {count}{record.device}, {record.kernels} kernels, "
        f"{record.precision}. Compiling..."
    )


def _chosen(requested: Config, resolved: Config) -> str:
    """Returns a line with the settings that a new run has taken from its env and its budget."""
    given, plain = dotted(requested.model_dump(exclude_unset=True)), dotted(Config().model_dump())
    values = dotted(resolved.model_dump())
    chosen = [
        f"{key}={_as_typed(values[key])}"
        for key in ("ppo.minibatches", *FOLLOWING_THE_ENV)
        if values[key] not in (given.get(key), plain[key])
    ]
    chosen += ["self_play={}"] * bool(resolved.self_play and not requested.self_play)
    return f"Chosen for it: {' '.join(chosen)}\n" if chosen else ""


def _as_typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def closing(
    result: Result,
    run: RunDirectory | None,
    kept: Sequence[Checkpoint],
    finish_reason: str | None,
    timings: Timings | None,
) -> str:
    """Returns the summary that ends training.

    Args:
        finish_reason: From `why_finished`.
        timings: None unless this start has trained.
    """
    trained = timings is not None
    if run is None or not kept:
        return f"{_STOPPED[result.status]} before training began, with nothing to save."
    if finish_reason and trained:
        lines = [f"Finished at step {result.step:,}: {finish_reason}."]
    elif finish_reason:
        hint = "change that rule with --allow-changes"
        if "total_steps" in finish_reason:
            is_at_total = result.step >= run.config().total_steps
            hint = "raise total_steps" if is_at_total else "raise a behavior's budget with --allow-changes"
        lines = [
            f"{run.path} is already finished, at step {result.step:,}: {finish_reason}. "
            f"To train on, give --run-dir and {hint}."
        ]
    else:
        how = (
            "Rerun without --stop-at-step"
            if result.status == "stopped" and not (trained and result.step)
            else "Rerun"
        )
        lines = [f"{_STOPPED[result.status]} at step {result.step:,}, which is saved. {how} to continue."]
    if timings and timings.steps:
        steps, seconds = timings.steps, max(timings.train_seconds, 1e-4)
        lines.append(
            f"  trained   {format_count(steps)} steps in {format_duration(seconds)}, "
            f"{format_count(steps / seconds)} steps/s, "
            f"after {format_duration(timings.prepare_seconds)} to start"
        )
        if count := timings.checkpoints_put_off:
            lines.append(f"  put off   {count:,} periodic checkpoints, as the writer was behind")
    if count := kept[-1].record.env_faults:
        lines.append(f"  faults    {count:,} episode{'s' * (count > 1)} ended in a fault of the env")
    if count := kept[-1].record.undone_updates:
        lines.append(f"  undone    {count:,} update{'s' * (count > 1)}, for a NaN or an infinity")
    behaviors = list(run.record.behaviors)
    mean = ", as the mean of the behaviors'" * (len(behaviors) > 1)
    if result.episode_return is not None:
        lines.append(f"  return    {result.episode_return:.5g} in training{mean}")
    elif trained and result.step:
        lines.append("  return    none, since no episode has ended")
    if finish_reason and "total_steps" in finish_reason:
        lines += [f"  stalled   {text}" for text in stalls.causes(sample_rows(run.path / METRICS), kept[-1])]
    whose = f" for {scored}" if (scored := run.config().eval.behavior) else mean
    if best := index.best(kept):
        model = run.model_folder("*" if mean else behaviors[0]) / "best.onnx"
        metric = f" {best.objective}" * (best.objective.metric != "episode_return")
        score = _tested(best, whose) or f"{best.score:.5g}{metric} in evaluation{whose}"
        lines.append(f"  best      {score}, at step {best.step:,}: {model}")
    if kept[-1] != best and (tested := _tested(kept[-1], whose)):
        lines.append(f"  last      {tested}")
    if trained and finish_reason and (gap := run.record.device_gap) is not None:
        lines.append(f"  rounding  the policy as it trained is within {gap:.1g} of the float32 model")
    if run.record.mirror_complete:
        lines.append(f"  mirror    {run.config().checkpoint.mirror}, complete")
    if result.model:
        lines += [f"  model     {run.final_model(behavior)}" for behavior in run.record.behaviors]
        if (profile := run.config().export.profile) != "default":
            models = [run.final_model(name).with_suffix(f".{profile}.onnx") for name in behaviors]
            lines += [f"  {profile.title():<10}{path}, for the game" for path in models if path.exists()]
    return "\n".join(lines)


def _tested(checkpoint: Checkpoint, whose: str) -> str | None:
    """Words a checkpoint's test, if it had one, and says where its models act otherwise than in that."""
    record = checkpoint.record
    if not record.test:
        return None
    metric = f"{checkpoint.objective} " * (checkpoint.objective.metric != "episode_return")
    sampled = [name for name, test in record.behavior_tests.items() if test.sampled]
    actions = "sampled actions" if sampled else "the most likely actions"
    if 0 < len(sampled) < len(record.behavior_tests):
        actions += f" for {', '.join(sampled)}"
    if not all(record.sample.get(name) for name in sampled):
        actions += ", which the model does not take"
    return f"{metric}{record.test}{whose}, with {actions}"


def with_saved_state(error: Exception, newest: Checkpoint | None) -> Exception:
    """Returns the error with a sentence on what is saved. A callback's error keeps its type and message."""
    saved = (
        f"The checkpoint of step {newest.step:,} is intact, and a rerun continues from it." if newest else ""
    )
    if not isinstance(error, TrainingError):
        if saved:
            error.add_note(saved)
        return error
    ends_in_output = str(error).endswith("\n")  # a game's
    text = f"{error}\n" if ends_in_output else f"{str(error).rstrip('.')}. "
    failure = type(error)(f"{text}{saved or 'No checkpoint was saved yet.'}")
    failure.__cause__ = error.__cause__
    return failure
