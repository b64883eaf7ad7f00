"""Writes an observation as text, for a person who plays a game without a picture."""

import itertools
from collections.abc import Iterator

import numpy as np

from ppo_jax.envs.host import masks
from ppo_jax.spaces import Arrays

_MOST_BLOCKS, _MOST_VALUES, _LONGEST_SIDE = 48, 256, 32


def observation_blocks(obs: Arrays, row: int) -> list[dict[str, str]]:
    """Returns the `name` and `text` of each part of one agent's observation, without its action mask."""
    leaves = {name: np.asarray(x[row], float) for name, x in obs.items() if not name.endswith(masks.KEY)}
    blocks = (block for name, values in leaves.items() for block in _blocks(name, values))
    listed = [{"name": name, "text": text} for name, text in itertools.islice(blocks, _MOST_BLOCKS)]
    if more := sum(1 for _ in blocks):
        listed.append({"name": f"and {more:,} more", "text": ""})
    return listed


def _blocks(name: str, values: np.ndarray) -> Iterator[tuple[str, str]]:
    """A board gives a grid for each plane that is not empty, and any other array its values other than 0."""
    if values.ndim == 3:
        planes_first = values.shape[1] == values.shape[2] != values.shape[0]
        for place, plane in enumerate(values if planes_first else np.moveaxis(values, 2, 0)):
            if plane.any():
                yield from _blocks(f"{name}[{place}]" if planes_first else f"{name}[:, :, {place}]", plane)
    elif values.size == 1:
        yield name, f"{values.item():.4g}"
    elif values.min() == values.max():
        yield name, f"all {values.max():.4g}"
    elif values.ndim == 2 and max(values.shape) <= _LONGEST_SIDE:
        cells = [[f"{x:.3g}" if x else "." for x in line] for line in values]
        width = max(len(cell) for line in cells for cell in line)
        yield name, "\n".join(" ".join(cell.rjust(width) for cell in line) for line in cells)
    else:
        places = np.argwhere(values).tolist()
        listed = [f"{place}={values[tuple(place)]:.4g}" for place in places[:_MOST_VALUES]]
        yield f"{name}, where it is not 0", " ".join(listed + ["..."] * (len(places) > _MOST_VALUES))
