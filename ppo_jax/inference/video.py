"""An env's pictures, and an episode as a GIF or MP4 file."""

import importlib.util
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import gymnasium
import numpy as np
from PIL import Image

from ppo_jax.errors import UsageError
from ppo_jax.inference.episodes import Actor, Episode
from ppo_jax.utils import files, imports

MAX_FRAMES = 3000
_MAX_FPS = 50  # a GIF counts hundredths of a second, and browsers slow down a frame that has just one
_LEAST_SIDE = 300


def picture(env: gymnasium.Env) -> Image.Image:
    """A small one is enlarged without blur."""
    try:
        image = Image.fromarray(np.asarray(env.render(), np.uint8)).convert("RGB")
    except Exception as error:
        raise UsageError(imports.explain("Rendering the env", error)) from error
    zoom = -(-_LEAST_SIDE // max(image.size))
    return image.resize((zoom * image.width, zoom * image.height), Image.Resampling.NEAREST)


def check_name(path: Path) -> None:
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise UsageError(f"Cannot record to {path}. Give --video a name that ends in .gif or .mp4.")
    if path.suffix.lower() == ".mp4" and not importlib.util.find_spec("imageio_ffmpeg"):
        raise UsageError("MP4 needs an encoder. Run `pip install imageio-ffmpeg`, or record a .gif.")


def record(env: gymnasium.Env, actor: Actor, dt: float, path: Path, seed: int, sample: bool) -> None:
    """One episode at real-time speed, for at most `MAX_FRAMES`."""
    if env.render_mode != "rgb_array":
        raise UsageError("This env has no renderer, so there is nothing to record. Give it a render method.")
    stride = math.ceil(round(1 / (dt * _MAX_FPS), 6))

    def frames() -> Iterator[Image.Image]:
        episode = Episode(env, seed)
        actor.reset()
        yield picture(env)
        while not episode.ended:
            episode.step(actor, sample)
            if episode.length % stride == 0 or episode.ended:
                yield picture(env)

    write = _write_gif if path.suffix.lower() == ".gif" else _write_mp4
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.publishing(path.absolute()) as draft:
            write(draft, itertools.islice(frames(), MAX_FRAMES), stride * dt)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror or error}. Give --video another file."
        ) from None


def _write_gif(path: Path, frames: Iterator[Image.Image], seconds: float) -> None:
    first, *rest = (frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=round(1000 * seconds), loop=0)


def _write_mp4(path: Path, frames: Iterator[Image.Image], seconds: float) -> None:
    import imageio_ffmpeg

    first = next(frames)
    options = {"fps": 1 / seconds, "macro_block_size": 2, "output_params": ["-f", "mp4"]}
    writer = imageio_ffmpeg.write_frames(str(path), first.size, ffmpeg_log_level="error", **options)
    writer.send(None)
    for frame in itertools.chain([first], frames):
        writer.send(frame.tobytes())
    writer.close()
