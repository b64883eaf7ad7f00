"""Renders an env, and records an episode in real time as a GIF or MP4 file."""

import contextlib
import importlib.util
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ppo_jax.envs.host.base import HostEnv
from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.episodes import EpisodeRunner
from ppo_jax.inference.players import Match
from ppo_jax.run import index
from ppo_jax.run.directory import RunDirectory
from ppo_jax.spaces import Arrays
from ppo_jax.utils import files, imports
from ppo_jax.utils.console import warn

MAX_FRAMES = 3000
_MAX_FPS = 50  # a GIF counts hundredths of a second, and browsers slow down a frame that has just one
_DEFAULT_FPS = 30
_MOVE_SECONDS = 0.5  # in a turn-based env that gives no time step
_MIN_SIDE, _GAP, _CAPTION_HEIGHT = 300, 4, 46  # pixels


def seconds_per_step(env: HostEnv, policy: OnnxPolicy | None = None) -> float:
    """Returns how long a step lasts in real time: as in the model's training, or else as the env says."""
    with contextlib.suppress(KeyError, ValueError):
        if policy and 0 < (dt := float(policy.metadata["dt"])) < np.inf:
            return dt
    takes_turns = any(roster.takes_turns for roster in env.info.behaviors.values())
    return env.info.dt or (_MOVE_SECONDS if takes_turns else 1 / _DEFAULT_FPS)


class Camera:
    """Follows the one episode that a runner is playing. Call `look` after each step.

    Attributes:
        renders: Whether its pictures are the env's own, and not what the agent sees.
        env: The place in the batch of the episode, or of the last one while none is running.
    """

    def __init__(self, runner: EpisodeRunner) -> None:
        self.runner, self.renders = runner, runner.env.info.can_render
        self.env = 0
        self._pixels: np.ndarray | None = None
        self.look()

    @property
    def episode_return(self) -> float:
        return float(self.runner.tally.returns[self.env])

    def look(self) -> None:
        """Keeps what the agent sees, which the buffers hold only while it decides."""
        if (slot := self.follow()) is not None:
            self.see(self.runner.buffers.obs, slot)

    def follow(self) -> int | None:
        """Moves `env` to the episode, and returns the slot that decides in it, if one does."""
        if (slot := self.runner.deciding_slot()) is not None:
            self.env = slot // self.runner.tally.agents
        return slot

    def see(self, obs: Arrays, row: int) -> None:
        """Takes one agent's image for the picture, unless the env renders."""
        if self.renders:
            return
        self._pixels = None
        if (images := _images(obs)) is not None:
            pixels = np.moveaxis(images[row], 0, 2) if images.shape[1] < images.shape[3] else images[row]
            self._pixels = (pixels if pixels.shape[2] == 3 else pixels[..., -1]).copy()

    def picture(self) -> Image.Image | None:
        """Returns the present picture, if there is one. A small one is enlarged without blur."""
        runner = self.runner
        has_moved_on = runner.is_finished and runner.buffers.decides[: runner.tally.agents].any()
        try:
            if self.renders and (self._pixels is None or not has_moved_on):  # to the env's next episode
                self._pixels = np.array(runner.env.render(), np.uint8)
            if self._pixels is None:
                return None
            image = Image.fromarray(self._pixels).convert("RGB")
        except Exception as error:
            self.renders, self._pixels = False, None
            raise UsageError(imports.explain("Rendering the env", error)) from error
        zoom = math.ceil(_MIN_SIDE / max(image.size))
        return image.resize((zoom * image.width, zoom * image.height), Image.Resampling.NEAREST)


def _images(obs: Arrays) -> np.ndarray | None:
    """Returns the first leaf of a batch of observations that is an image."""
    return next((x for x in obs.values() if x.dtype == np.uint8 and x.ndim == 4), None)


def check_name(path: Path) -> None:
    """Refuses a file whose format cannot be written, before any episode is played."""
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise UsageError(f"Cannot record to {path}. Give --video a name that ends in .gif or .mp4.")
    if path.suffix.lower() == ".mp4" and not importlib.util.find_spec("imageio_ffmpeg"):
        raise UsageError("MP4 needs an encoder. Run `pip install imageio-ffmpeg`, or record a .gif.")


def early_middle_best(run: RunDirectory, behavior: str) -> dict[str, int]:
    """Returns, by caption, the steps of the history's first model, its middle one, and the best."""
    best = index.best(run.checkpoints())
    last = (best or run.checkpoint("latest")).step
    if len(earlier := [step for step in run.history(behavior) if step < last]) < 2:
        raise UsageError(
            f"{run.path} has no two models in its history before step {last:,}. Leave out --side-by-side, or "
            "train with export.history."
        )
    steps = {"Early": earlier[0], "Middle": earlier[len(earlier) // 2], "Best" if best else "Latest": last}
    return {f"{stage}: step {step:,}": step for stage, step in steps.items()}


def _captioned(cameras: Mapping[str, Camera], images: Sequence[Image.Image]) -> Image.Image:
    """Returns the images side by side, each above its caption and its return so far."""
    width, height = images[0].size
    frame = Image.new("RGB", (len(images) * (width + _GAP) - _GAP, height + _CAPTION_HEIGHT), "#1f2530")
    pen, font = ImageDraw.Draw(frame), ImageFont.load_default(15)
    for place, (caption, camera) in enumerate(cameras.items()):
        frame.paste(images[place], (left := place * (width + _GAP), 0))
        outcome = f"Return {camera.episode_return:.4g}{', ended' * camera.runner.is_finished}"
        pen.text((left + 8, height + 4), f"{caption}\n{outcome}", "white", font)
    return frame


def _frames(
    cameras: Mapping[str, Camera], steps_per_frame: int, sample: bool | None
) -> Iterator[Image.Image]:
    images: dict[Camera, Image.Image | None] = {}
    playing = list(cameras.values())
    while playing:
        images |= {camera: camera.picture() for camera in playing}  # an ended one's picture stays
        if len(shown := [x for x in images.values() if x]) == len(cameras):  # a game's agent may come late
            yield _captioned(cameras, shown) if len(shown) > 1 else shown[0]
        playing = [camera for camera in playing if not camera.runner.is_finished]
        for camera, _ in itertools.product(playing, range(steps_per_frame)):
            if not camera.runner.is_finished:
                camera.runner.step(sample)
                camera.look()


def record(takes: Mapping[str, Match], dt: float, path: Path, sample: bool | None) -> None:
    """Records the first episode of each match, at `dt` seconds a step, for at most `MAX_FRAMES`.

    Args:
        takes: By the caption that each gets, if there are several.
    """
    runners = [EpisodeRunner(env, players, 1, seed) for env, players, seed in takes.values()]
    if not runners[0].env.info.can_render and _images(runners[0].buffers.obs) is None:
        raise UsageError(
            "This env has no renderer, and its agents see no image, so there is nothing to record. Give it a "
            "render method (a function that makes a vector env must take render_mode), or an agent a camera."
        )
    steps_per_frame = math.ceil(round(1 / (dt * _MAX_FPS), 6))
    frames = _frames(dict(zip(takes, map(Camera, runners), strict=True)), steps_per_frame, sample)
    write = _write_gif if path.suffix.lower() == ".gif" else _write_mp4
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.publishing(path.absolute()) as draft:
            write(draft, itertools.islice(frames, MAX_FRAMES), steps_per_frame * dt)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror or error}. Give --video another file."
        ) from None
    if unfinished := [runner for runner in runners if not runner.is_finished]:
        warn(
            f"{path} ends at step {unfinished[0].tracker.now:,}, since a video has at most {MAX_FRAMES:,} "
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
