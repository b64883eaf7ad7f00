"""This module renders an env, and records an episode in real time as a GIF or MP4 file."""

import contextlib
import importlib.util
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.actors import Players
from ppo_jax.inference.envs import EpisodeEnv
from ppo_jax.inference.episodes import EpisodeRunner
from ppo_jax.run import index
from ppo_jax.run.directory import RunDirectory
from ppo_jax.utils import files, imports
from ppo_jax.utils.console import warn

MAX_FRAMES = 3000
_MAX_FPS = 50  # a GIF counts hundredths of a second, and browsers slow down a frame that has just one
_DEFAULT_FPS = 30
_MIN_SIDE, _GAP, _CAPTION_HEIGHT = 300, 4, 46  # pixels


def seconds_per_step(env: EpisodeEnv, policy: OnnxPolicy | None = None) -> float:
    """Returns how long a step lasts in real time: as in the model's training, or else as the env says."""
    with contextlib.suppress(KeyError, ValueError):
        if policy and 0 < (dt := float(policy.metadata["dt"])) < np.inf:
            return dt
    return env.dt or 1 / _DEFAULT_FPS


def render_image(env: EpisodeEnv) -> Image.Image:
    """Returns the env's picture. A small one is enlarged without blur."""
    try:
        image = Image.fromarray(np.asarray(env.render(), np.uint8)).convert("RGB")
    except Exception as error:
        raise UsageError(imports.explain("Rendering the env", error)) from error
    return enlarged(image)


def enlarged(image: Image.Image) -> Image.Image:
    """Returns a small image at a whole multiple of its size, and any other as it is."""
    zoom = math.ceil(_MIN_SIDE / max(image.size))
    return image.resize((zoom * image.width, zoom * image.height), Image.Resampling.NEAREST)


def check_name(path: Path) -> None:
    """Refuses a file whose format cannot be written, before any episode is played."""
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise UsageError(f"Cannot record to {path}. Give --video a name that ends in .gif or .mp4.")
    if path.suffix.lower() == ".mp4" and not importlib.util.find_spec("imageio_ffmpeg"):
        raise UsageError("MP4 needs an encoder. Run `pip install imageio-ffmpeg`, or record a .gif.")


class Take(NamedTuple):
    """A Take is one episode of a video: who plays it in a batch of one env, and any caption under it."""

    env: EpisodeEnv
    players: Players
    caption: str = ""


def early_middle_best(run: RunDirectory, behavior: str) -> dict[str, int]:
    """Returns the steps of the history's first model, of its middle one before the best, and of the best."""
    best = index.best(run.checkpoints())
    last = (best or run.checkpoint("latest")).step
    if len(earlier := [step for step in run.history(behavior) if step < last]) < 2:
        raise UsageError(
            f"{run.path} has no two models in its history before step {last:,}. Leave out --side-by-side, or "
            "train with export.history."
        )
    return {"Early": earlier[0], "Middle": earlier[len(earlier) // 2], "Best" if best else "Latest": last}


def _captioned(
    takes: Sequence[Take], runners: Sequence[EpisodeRunner], images: Sequence[Image.Image]
) -> Image.Image:
    """Returns the images side by side, each above its caption and its return so far."""
    width, height = images[0].size
    frame = Image.new("RGB", (len(images) * (width + _GAP) - _GAP, height + _CAPTION_HEIGHT), "#1f2530")
    pen, font = ImageDraw.Draw(frame), ImageFont.load_default(15)
    for place, (take, runner, image) in enumerate(zip(takes, runners, images, strict=True)):
        frame.paste(image, (left := place * (width + _GAP), 0))
        so_far = runner.totals[take.players.focus].returns[0]
        outcome = f"Return {so_far:.4g}{'' if runner.playing[0] else ', ended'}"
        pen.text((left + 8, height + 4), f"{take.caption}\n{outcome}", "white", font)
    return frame


def record(takes: Sequence[Take], dt: float, path: Path, seed: int, sample: bool) -> None:
    """Records episode 0 of `seed` in each take, at `dt` seconds a step, for at most `MAX_FRAMES`."""
    if not takes[0].env.can_render:
        raise UsageError("This env has no renderer, so there is nothing to record. Give it a render method.")
    steps_per_frame = math.ceil(round(1 / (dt * _MAX_FPS), 6))
    runners = [EpisodeRunner(take.env, take.players) for take in takes]

    def frames() -> Iterator[Image.Image]:
        images, playing = dict[EpisodeRunner, Image.Image](), runners
        for runner in runners:
            runner.start(seed)
        while playing:
            images |= {runner: render_image(runner.env) for runner in playing}  # an ended one's picture stays
            yield _captioned(takes, runners, list(images.values())) if len(takes) > 1 else images[runners[0]]
            playing = [runner for runner in runners if runner.playing[0]]
            for runner, _ in itertools.product(playing, range(steps_per_frame)):
                if runner.playing[0]:
                    runner.step(sample)

    write = _write_gif if path.suffix.lower() == ".gif" else _write_mp4
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.publishing(path.absolute()) as draft:
            write(draft, itertools.islice(frames(), MAX_FRAMES), steps_per_frame * dt)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror or error}. Give --video another file."
        ) from None
    if unfinished := [runner for runner in runners if runner.playing[0]]:
        warn(
            f"{path} ends at step {unfinished[0].lengths[0]:,}, since a video has at most {MAX_FRAMES:,} "
            "frames."
        )


def _write_gif(path: Path, frames: Iterator[Image.Image], frame_seconds: float) -> None:
    first, *rest = (frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=round(1000 * frame_seconds), loop=0)


def _write_mp4(path: Path, frames: Iterator[Image.Image], frame_seconds: float) -> None:
    import imageio_ffmpeg

    first = next(frames)
    options = {"fps": 1 / frame_seconds, "macro_block_size": 2, "output_params": ["-f", "mp4"]}
    writer = imageio_ffmpeg.write_frames(str(path), first.size, ffmpeg_log_level="error", **options)
    writer.send(None)
    for frame in itertools.chain([first], frames):
        writer.send(frame.tobytes())
    writer.close()
