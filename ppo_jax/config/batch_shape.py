"""Chooses and checks the sizes with which `algo.minibatches` shuffles a behavior's batch.

A row is one agent in one env. A block is `ppo.shuffle_block` neighboring rows, which stay together. A tile is
one block over one sequence of steps, and is the unit that is shuffled. A group is a few blocks, whose tiles
are shared equally among the minibatches. Each device must hold whole groups.
"""

import math
from dataclasses import dataclass

from ppo_jax.config.schema import Config, PPOConfig
from ppo_jax.errors import UsageError


def group_width(tiles_per_block: int, minibatches: int) -> int:
    """Returns the number of blocks in a group.

    It is the fewest blocks whose tiles can be shared equally among the minibatches.
    """
    return minibatches // math.gcd(tiles_per_block, minibatches)


def counted_ppo(config: Config, behavior: str, agents: int) -> PPOConfig:
    """Returns a behavior's resolved `ppo` section with `minibatches` set, even if the run has their size."""
    ppo = config.for_behavior(behavior)[1]
    if not ppo.minibatch_size:
        return ppo
    assert config.env.num_envs and ppo.rollout_steps
    count = config.env.num_envs * agents * ppo.rollout_steps // ppo.minibatch_size
    return ppo.model_copy(update={"minibatches": count, "minibatch_size": None})


@dataclass(frozen=True)
class BatchShape:
    """The sizes of one behavior's rollout."""

    envs: int
    agents: int  # in each env
    steps: int  # in a rollout
    sequence_length: int  # 1 without memory
    num_devices: int

    def split(self, ppo: PPOConfig, wanted: int = 0) -> dict[str, int]:
        """Returns `shuffle_block`, and `minibatches` unless `ppo` has their size. It chooses any left unset.

        Raises UsageError, with sizes that would work, if the batch cannot be divided evenly.

        Args:
            wanted: The number of minibatches to aim for, if that is more than 8.
        """
        minibatches, block, rows = ppo.minibatches, ppo.shuffle_block, self.envs * self.agents
        if self.steps % self.sequence_length:
            rounded_up = -(-self.steps // self.sequence_length) * self.sequence_length
            raise UsageError(
                f"ppo.rollout_steps={self.steps} is not a multiple of network.memory.sequence_length="
                f"{self.sequence_length}. Try {rounded_up}."
            )
        if block and rows % block:
            raise UsageError(
                f"ppo.shuffle_block={block} does not divide env.num_envs={self.envs}. "
                f"Try {_nearest(divisors(self.envs), block)}, or leave it unset."
            )
        sequences = rows * self.steps // self.sequence_length
        if ppo.minibatch_size:
            minibatches = self._count_of(ppo.minibatch_size, block or 1)
        if minibatches is None:
            max_minibatches = max(min(rows * self.steps // 64, 8), wanted, 1)
            minibatches = next((n for n in range(max_minibatches, 0, -1) if self._fits(n, block or 1)), 1)
        if (tiles := sequences // (block or 1)) % minibatches:
            divided = self._described()
            if sequences % minibatches == 0:
                divided = f"{tiles:,} blocks that ppo.shuffle_block={block} makes of the {divided}"
            elif self.sequence_length > 1:
                divided = f"{sequences:,} sequences of {self.sequence_length} steps in the {divided}"
            raise UsageError(
                f"ppo.minibatches={minibatches} does not divide the {divided}. "
                f"Try {_nearest(divisors(tiles), minibatches)}."
            )
        if block is None:
            # With 64 tiles or more in a minibatch, learning is about as good as with single rows.
            sizes = (size for size in (64, 32, 16, 8, 4, 2) if sequences // (size * minibatches) >= 64)
            block = next((size for size in sizes if self._fits(minibatches, size)), 1)
        if not self._fits(minibatches, block):
            raise UsageError(self._uneven_devices_message(minibatches, block))
        return ({} if ppo.minibatch_size else {"minibatches": minibatches}) | {"shuffle_block": block}

    def _count_of(self, size: int, block: int) -> int:
        """Returns how many minibatches of `size` steps the batch has."""
        batch, tile = self.envs * self.agents * self.steps, self.sequence_length * block
        if batch % size or size % tile:
            cause = f"does not divide the {self._described()}"
            if not batch % size:
                factors = {"network.memory.sequence_length": self.sequence_length, "ppo.shuffle_block": block}
                cause = f"is not a multiple of {' x '.join(f'{k}={n}' for k, n in factors.items() if n > 1)}"
            sizes = [tile * n for n in divisors(batch // tile)]
            raise UsageError(f"ppo.minibatch_size={size} {cause}. Try {_nearest(sizes, size)}.")
        return batch // size

    def _described(self) -> str:
        agents = f" x {self.agents} agents" * (self.agents > 1)
        batch = self.envs * self.agents * self.steps
        return f"batch of {batch:,} steps ({self.envs:,} envs{agents} x {self.steps})"

    def _envs_per_group(self, minibatches: int, block: int) -> int:
        """Returns the fewest envs that hold whole groups."""
        rows = block * group_width(self.steps // self.sequence_length, minibatches)
        return rows // math.gcd(rows, self.agents)

    def _fits(self, minibatches: int, block: int) -> bool:
        return self.envs % (self.num_devices * self._envs_per_group(minibatches, block)) == 0

    def _uneven_devices_message(self, minibatches: int, block: int) -> str:
        group = self._envs_per_group(minibatches, block)
        multiple = self.num_devices * group
        nearest = [n for n in (self.envs // multiple * multiple, (self.envs // multiple + 1) * multiple) if n]
        usable_devices = next(n for n in range(self.num_devices, 0, -1) if self.envs % (n * group) == 0)
        return (
            f"env.num_envs={self.envs:,} does not divide among {self.num_devices} devices"
            + f", in the groups of {group} that are shuffled together" * (group > 1)
            + f". Try {' or '.join(map(str, nearest))}, or devices={usable_devices}."
        )


def divisors(number: int) -> list[int]:
    """Returns all divisors of `number`, in rising order."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _nearest(sizes: list[int], wanted: int) -> str:
    """Returns those of the rising `sizes` just below and above `wanted`, as in "4 or 8"."""
    below = [n for n in sizes if n < wanted]
    above = [n for n in sizes if n > wanted]
    return " or ".join(map(str, below[-1:] + above[:1]))
