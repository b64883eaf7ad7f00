"""The `export` command, which writes a checkpoint's verified ONNX model."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ppo_jax.cli import common
from ppo_jax.envs import unity_package
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.export.variant import FULL, MEAN_TOLERANCES, Variant

if TYPE_CHECKING:
    from ppo_jax.run.directory import RunDirectory

_EPISODES = 20


def _parser() -> argparse.ArgumentParser:
    parser = common.parser("export", "Make a checkpoint's ONNX model, and verify it in onnxruntime.")
    add = parser.add_argument
    add("run", metavar="RUN", help="a run directory, one checkpoint's, or the URL of a mirror")
    add("--step", default="latest", metavar="N|latest|best", help="default: latest")
    add("--behavior", metavar="NAME", help="for a run with several")
    add(
        "--profile",
        choices=["default", "unity", "godot"],
        default="default",
        help="for ML-Agents, or Godot RL Agents",
    )
    add(
        "--unity-package",
        metavar="VERSION",
        help="the game's version of com.unity.ml-agents; default: the run's, or 3 and later",
    )
    common.add_sample_argument(parser)
    add("--lean", action="store_true", help="leave out the critic and the statistics")
    add("--weights", choices=list(MEAN_TOLERANCES), help="store the matrices in fewer bits than float32")
    add(
        "--episodes",
        type=common.number_from(0, common.MAX_EPISODES),
        metavar="N",
        help=f"to measure what --weights costs in return; default: {_EPISODES}",
    )
    add("--env", metavar="ID", help="play those episodes in this env, or a config file's, and not the run's")
    add(
        "-o",
        "--output",
        metavar="FILE",
        help="default: RUN/exports/<behavior>/[<profile>/]step-<step>[.lean][.<weights>].onnx",
    )
    return parser


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if args.weights and args.profile != "default":
        raise UsageError(
            f"--weights {args.weights} is for the default profile, since it is not known that "
            f"{args.profile.title()} reads such weights. Leave out --weights or --profile."
        )
    if args.unity_package is not None and (
        args.profile != "unity" or not unity_package.version(args.unity_package)
    ):
        raise UsageError("--unity-package goes with --profile unity, and takes a version such as 2.0.1.")
    if not args.weights and (args.episodes is not None or args.env):
        raise UsageError("--episodes and --env measure what --weights costs. Give it too, or leave them out.")

    from ppo_jax.run.mirror.download import is_mirror, local_copy

    if is_mirror(args.run) and not args.output:
        raise UsageError("A mirror is only read. Give -o a file for the model.")
    with local_copy(args.run) as (path, _):
        return _export(Path(path).expanduser(), args)


def _export(source: Path, args: argparse.Namespace) -> int:
    from ppo_jax.inference.load import behavior_of
    from ppo_jax.run import directory

    if source.parent.name == "checkpoints" and not directory.is_run(source):
        source, args.step = source.parent.parent, source.name
    run = directory.RunDirectory.open(source)
    checkpoint, behavior = run.checkpoint(args.step), behavior_of(run, args.behavior)
    output = Path(args.output).expanduser() if args.output else None
    if output and output.suffix.lower() != ".onnx":
        raise UsageError(f"{output} is not a model's name. Give -o a file that ends in .onnx.")

    from ppo_jax.export.directory import is_kept_by_a_run, model_path
    from ppo_jax.export.exporter import OnnxExporter
    from ppo_jax.export.unity_facts import unity_facts
    from ppo_jax.run import checkpoints
    from ppo_jax.utils import devices
    from ppo_jax.utils.console import info

    devices.use_cpu()
    variant = Variant(args.lean, args.weights or FULL.weights)
    output = output or model_path(run, behavior, checkpoint.step, args.profile).with_suffix(variant.suffix)
    if variant != FULL and is_kept_by_a_run(output):
        raise UsageError(
            f"{output} is where a run keeps its full model. Give -o another file, such as "
            f"{output.with_suffix(variant.suffix)}."
        )
    if args.sample is not None:
        if is_kept_by_a_run(output):
            raise UsageError(f"{output} is where a run keeps a model as it was scored. Give -o another file.")
        record = checkpoint.record.model_copy(update={"sample": {behavior: args.sample}})
        checkpoint = dataclasses.replace(checkpoint, record=record)
    env = unity_facts(checkpoint, behavior, args.unity_package) if args.profile == "unity" else {}
    arrays = checkpoints.read(checkpoint)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        parity_error = OnnxExporter.from_checkpoint(checkpoint, behavior, variant, env).publish(
            checkpoint, arrays, output, args.profile
        )
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Give -o another file.") from None
    size = f"{output.stat().st_size:,} bytes, " if variant != FULL else ""
    info(f"Wrote {output}: step {checkpoint.step:,}, {size}within {parity_error:.1g} of the policy.")
    if variant.is_rounded:
        _report_cost(run, output, args)
    return 0


def _report_cost(run: "RunDirectory", model: Path, args: argparse.Namespace) -> None:
    """Prints what a model's rounded weights cost, in its outputs and, if the env can be played, in return."""
    from ppo_jax.inference.load import load_policy
    from ppo_jax.inference.return_cost import measure_return_cost
    from ppo_jax.utils.console import info, warn

    mean_error = float(load_policy(model).metadata["mean_error"])
    info(f"Its mean error is {mean_error:.2g}, and {args.weights} allows {MEAN_TOLERANCES[args.weights]:g}.")
    if episodes := _EPISODES if args.episodes is None else args.episodes:
        try:
            info(measure_return_cost(run, model, episodes, args.env).as_text())
        except (UsageError, TrainingError) as error:
            warn(f"The model is written, but its cost in return was not measured. {error}")


if __name__ == "__main__":
    sys.exit(main())
