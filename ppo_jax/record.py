"""`ppo-jax record` saves demonstrations from a model, a Python function or the keyboard."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from ppo_jax.cli import common
from ppo_jax.errors import UsageError

KEYBOARD = "keyboard"


def _parser() -> argparse.ArgumentParser:
    parser = common.parser("record", "Save demonstrations for the imitation settings.")
    add = parser.add_argument
    add("source", metavar="PLAYER", help=f"a run, an .onnx file, file.py:function, or {KEYBOARD}")
    add("overrides", nargs="*", default=[], metavar="env.key=value", help="such as env.params.gravity=5")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="a new .npz file")
    add("--env", metavar="ID", help="or a config file; for a model, by default that of its training")
    add("--behavior", metavar="NAME", help="whom to record, in an env with several")
    add(
        "--episodes",
        type=common.number_from(1, common.MAX_EPISODES),
        metavar="N",
        help="default: 100, or until Ctrl-C",
    )
    add("--seed", type=common.number_from(0, 2**32 - 1), default=1, metavar="S", help="default: %(default)s")
    add("--step", metavar="N|latest|best", help="for a run; default: latest")
    common.add_sample_argument(parser)
    add("--keys", metavar="YAML", help="actions by key, as in '{ArrowLeft: 0, ArrowRight: 2, none: 1}'")
    add("--port", type=common.number_from(0, 65535), metavar="P", help="of the keyboard's page")
    return parser


def _parse_keys(text: str | None) -> dict[str, object] | None:
    from ppo_jax.config.yaml import YamlError, read_yaml

    try:
        keys = text and read_yaml(text)[0]
    except YamlError as error:
        raise UsageError(f"--keys: {error}") from None
    if text is not None and not (isinstance(keys, dict) and keys):
        raise UsageError("--keys takes actions by key, as in '{ArrowLeft: 0, ArrowRight: 2, none: 1}'.")
    return {str(key): action for key, action in keys.items()} if isinstance(keys, dict) else None


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)
    output, keys = args.output.expanduser(), _parse_keys(args.keys)
    if output.suffix.lower() != ".npz" or os.path.lexists(output):
        raise UsageError(
            f"Give -o a new file that ends in .npz, not {output}. imitation.demos can list several."
        )
    is_model = os.path.exists(os.path.expanduser(args.source)) or not (
        args.source == KEYBOARD or re.search(r":[\w.]+$", args.source)
    )
    if not is_model and not args.env:
        raise UsageError(f"Say with --env where {args.source} plays: an env's id, or a config file.")

    import onnxruntime

    from ppo_jax.demos import files, functions
    from ppo_jax.demos.recorder import DemoRecorder
    from ppo_jax.envs.opener import ForPlaying, open_env
    from ppo_jax.inference.env_config import env_settings, in_real_time
    from ppo_jax.inference.episodes import run_episodes
    from ppo_jax.inference.load import load_policy
    from ppo_jax.inference.players import model_players
    from ppo_jax.utils import devices
    from ppo_jax.utils.console import info

    devices.use_cpu()
    onnxruntime.set_seed(args.seed)
    policy = load_policy(args.source, args.step, args.behavior) if is_model else None
    settings = env_settings(args.source, policy, args.env, args.overrides)
    by_hand = not is_model and args.source == KEYBOARD
    settings = in_real_time(settings, args.overrides) if by_hand else settings
    behavior = policy.metadata["behavior"] if policy else args.behavior
    with contextlib.closing(
        open_env(settings, ForPlaying(args.seed, renders=by_hand, behavior=behavior))
    ) as env:
        if by_hand:
            from ppo_jax.watch import server
            from ppo_jax.watch.recording import RecordingSession

            session = RecordingSession(env, args.behavior, keys, output, args.seed)
            listener = server.listen(server.LOOPBACK, args.port)
            info(f"Play at http://{server.LOOPBACK}:{listener.getsockname()[1]}/")
            with server.serving(session, listener, server.LOOPBACK) as is_serving:
                session.run(is_serving, args.episodes)
            return 0
        if policy:
            players = model_players(env.info, args.source, policy, args.seed)
        else:
            behavior = functions.recorded_behavior(env.info, args.behavior)
            function = functions.load_function(args.source, env.info.specs[behavior].action_space)
            players = functions.function_players(env.info, behavior, function, args.seed)
        recorder = DemoRecorder()
        run_episodes(env, players, args.episodes or 100, args.seed, args.sample, on_step=recorder.add)
    files.write(output, recorder.arrays())
    info(f"Wrote {output}: {recorder.summary()}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
