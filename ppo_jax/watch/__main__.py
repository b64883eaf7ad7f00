"""`python -m ppo_jax.watch` serves a page that plays a run's newest model while it trains."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ppo_jax.cli import common

if TYPE_CHECKING:
    from ppo_jax.config.schema import EnvConfig
    from ppo_jax.export.runtime import OnnxPolicy


def _parser() -> argparse.ArgumentParser:
    parser = common.parser("watch", "Serve a page that plays the newest ONNX model in its env.")
    common.add_model_arguments(parser)
    add = parser.add_argument
    add("--port", type=common.number_from(0, 65535), metavar="P", help="default: 8765, or a free one")
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="default: %(default)s, for this machine alone")
    add("--trainer", type=int, help=argparse.SUPPRESS)  # the process that started this one
    return parser


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)
    os.environ |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "SDL_AUDIODRIVER": "dummy"}

    from ppo_jax.watch import server
    from ppo_jax.watch.models import ModelIndex

    model_index, listener = ModelIndex(args.source, args.behavior), server.listen(args.host, args.port)
    host = f"[{args.host}]" if ":" in args.host else args.host
    address = f"Watch at http://{host}:{listener.getsockname()[1]}/"
    if args.trainer:
        print(address, flush=True)
        for stream in (sys.stdout, sys.stderr):  # the trainer reads one line, and the page shows any failure
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

    from ppo_jax.inference.env_config import env_settings, in_real_time
    from ppo_jax.watch.playback import PlaybackSession

    def settings(policy: "OnnxPolicy") -> "EnvConfig":
        has_display = sys.platform != "linux" or any(
            os.environ.get(x) for x in ("DISPLAY", "WAYLAND_DISPLAY")
        )
        return in_real_time(
            env_settings(args.source, policy, args.env, args.overrides, has_display), args.overrides
        )

    with contextlib.closing(PlaybackSession(model_index, settings, args.seed)) as session:
        if not args.trainer:
            session.refresh()  # so that a model or an env that cannot be played is refused at once
            print(address, flush=True)
        with server.serving(session, listener, args.host) as is_serving:
            session.run(is_serving, args.trainer)
    return 0


if __name__ == "__main__":
    sys.exit(main())
