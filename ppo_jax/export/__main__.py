"""The `export` command, which writes a checkpoint's verified model: ONNX, a C header or GDScript."""

import argparse
import dataclasses
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ppo_jax.cli import common
from ppo_jax.envs import unity_package
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.export.variant import FULL, MEAN_TOLERANCES, Variant

if TYPE_CHECKING:
    from ppo_jax.run.directory import RunDirectory
    from ppo_jax.run.index import Checkpoint

_EPISODES = 20
# The formats, and what each takes as --weights.
_WEIGHTS = {".onnx": tuple(MEAN_TOLERANCES), ".h": ("int8",), ".gd": ()}


class _Job(NamedTuple):
    """What is to be exported, and where to."""

    run: "RunDirectory"
    checkpoint: "Checkpoint"
    behavior: str
    variant: Variant
    output: Path


def _parser() -> argparse.ArgumentParser:
    parser = common.parser("export", "Make a checkpoint's ONNX model, C header or GDScript, and verify it.")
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
    add("--deterministic", action="store_true", help="leave out the sampled outputs, and so all randomness")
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
        help="an .onnx, .h or .gd file; default: an .onnx file in RUN/exports/<behavior>/",
    )
    return parser


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    _check_flags(args)

    from ppo_jax.run.mirror.download import is_mirror, local_copy

    if is_mirror(args.run) and not args.output:
        raise UsageError("A mirror is only read. Give -o a file for the model.")
    with local_copy(args.run) as (path, _):
        _export(Path(path).expanduser(), args)
    return 0


def _suffix(args: argparse.Namespace) -> str:
    return Path(args.output).suffix.lower() if args.output else ".onnx"


def _check_flags(args: argparse.Namespace) -> None:
    if (suffix := _suffix(args)) not in _WEIGHTS:
        raise UsageError(
            f"{args.output} is not a model's name. Give -o a file that ends in .onnx, .h or .gd."
        )
    if args.profile != "default" and suffix != ".onnx":
        raise UsageError(
            f"--profile {args.profile} makes an ONNX model for that engine's plugin, and a {suffix} file "
            "needs no plugin. Leave out --profile, or give -o a file that ends in .onnx."
        )
    if args.weights and args.weights not in _WEIGHTS[suffix]:
        instead = "".join(f"Use --weights {name}, or leave" for name in _WEIGHTS[suffix]) or "Leave"
        raise UsageError(f"A {suffix} file cannot hold {args.weights} weights. {instead} the flag out.")
    if args.weights and args.profile != "default":
        raise UsageError(
            f"--weights {args.weights} is for the default profile, since it is not known that "
            f"{args.profile.title()} reads such weights. Leave out --weights or --profile."
        )
    if args.deterministic and args.profile != "default":
        raise UsageError(
            f"--deterministic is for the default profile. To have {args.profile.title()} take the most "
            "likely actions, use --no-sample."
        )
    if args.deterministic and args.sample:
        raise UsageError("A --deterministic model cannot sample. Leave out --sample or --deterministic.")
    if args.unity_package is not None and (
        args.profile != "unity" or not unity_package.version(args.unity_package)
    ):
        raise UsageError("--unity-package goes with --profile unity, and takes a version such as 2.0.1.")
    if not args.weights and (args.episodes is not None or args.env):
        raise UsageError("--episodes and --env measure what --weights costs. Give it too, or leave them out.")


def _export(source: Path, args: argparse.Namespace) -> None:
    from ppo_jax.inference.load import behavior_of
    from ppo_jax.run import directory

    if source.parent.name == "checkpoints" and not directory.is_run(source):
        source, args.step = source.parent.parent, source.name
    run = directory.RunDirectory.open(source)
    checkpoint, behavior = run.checkpoint(args.step), behavior_of(run, args.behavior)

    from ppo_jax.export.directory import is_kept_by_a_run, model_path
    from ppo_jax.utils import devices
    from ppo_jax.utils.console import warn

    devices.use_cpu()
    variant = Variant(args.lean, args.weights or FULL.weights, args.deterministic)
    usual = model_path(run, behavior, checkpoint.step, args.profile).with_suffix(variant.suffix)
    output = Path(args.output).expanduser() if args.output else usual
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
    if args.deterministic and checkpoint.record.sample.get(behavior):
        warn(
            "This policy was scored with sampled actions, and a deterministic model takes the most likely "
            "ones. It may play worse, so it carries no score. `evaluate RUN --no-sample` measures it."
        )
    write = _write_onnx if _suffix(args) == ".onnx" else _write_source
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write(_Job(run, checkpoint, behavior, variant, output), args)
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Give -o another file.") from None


def _write_onnx(job: _Job, args: argparse.Namespace) -> None:
    from ppo_jax.export.exporter import OnnxExporter
    from ppo_jax.export.unity_facts import unity_facts
    from ppo_jax.run import checkpoints
    from ppo_jax.utils.console import info

    run, checkpoint, behavior, variant, output = job
    env = unity_facts(checkpoint, behavior, args.unity_package) if args.profile == "unity" else {}
    arrays = checkpoints.read(checkpoint)
    exporter = OnnxExporter.from_checkpoint(checkpoint, behavior, variant, env)
    parity_error = exporter.publish(checkpoint, arrays, output, args.profile)
    size = f"{output.stat().st_size:,} bytes, " if variant != FULL else ""
    info(f"Wrote {output}: step {checkpoint.step:,}, {size}within {parity_error:.1g} of the policy.")
    if variant.is_rounded:
        _report_cost(run, output, args)


def _write_source(job: _Job, args: argparse.Namespace) -> None:
    from ppo_jax.export.exporter import OnnxExporter
    from ppo_jax.export.source.publish import FORMATS, publish
    from ppo_jax.run import checkpoints
    from ppo_jax.utils.console import info, warn

    run, checkpoint, behavior, variant, output = job
    form, arrays = FORMATS[_suffix(args)](output), checkpoints.read(checkpoint)
    # Only a policy that is to sample asks its caller for random numbers.
    samples = checkpoint.record.sample.get(behavior) and not variant.deterministic
    exporter = OnnxExporter.from_checkpoint(checkpoint, behavior, variant._replace(deterministic=not samples))
    size, parity_error, why_unverified = publish(exporter, checkpoint, arrays, form)
    verdict = "not verified" if parity_error is None else f"within {parity_error:.1g} of the policy"
    info(f"Wrote {output}: step {checkpoint.step:,}, {size}, {verdict}.")
    if why_unverified:
        warn(f"{output} was not verified, since {why_unverified}.")
    if samples:
        info("This policy is to sample: give it random numbers, and take its sampled_action.")
    if variant.is_rounded:
        with tempfile.TemporaryDirectory() as folder:  # the ONNX model of the same weights plays for it
            exporter.publish(checkpoint, arrays, model := Path(folder, "model.onnx"), with_statistics=False)
            _report_cost(run, model, args)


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
