"""The sizes by which a behavior's batch is dealt into minibatches: see `algo.minibatches`."""

import math
from dataclasses import dataclass

from ppo_jax.config.schema import PPOConfig
from ppo_jax.errors import UsageError


def group_width(spans: int, minibatches: int) -> int:
    """The fewest blocks of agents whose `spans` tiles each can be shared equally among the minibatches."""
    return minibatches // math.gcd(spans, minibatches)


@dataclass(frozen=True)
class BatchShape:
    envs: int
    agents: int  # in each env
    steps: int
    length: int  # of a sequence
    collectives: int

    def split(self, ppo: PPOConfig) -> dict[str, int]:
        """`minibatches` and `shuffle_block`, as given or else chosen."""
        minibatches, block, rows = ppo.minibatches, ppo.shuffle_block, self.envs * self.agents
        if self.steps % self.length:
            raise UsageError(
                f"ppo.rollout_steps={self.steps} is not a multiple of network.memory.sequence_length="
                f"{self.length}. Try {-(-self.steps // self.length) * self.length}."
            )
        if block and rows % block:
            raise UsageError(
                f"ppo.shuffle_block={block} does not divide env.num_envs={self.envs}. "
                f"Try {_divisors_near(self.envs, block)}, or leave it unset."
            )
        sequences = rows * self.steps // self.length
        if minibatches is None:
            most = min(max(rows * self.steps // 64, 1), 8)
            minibatches = next((n for n in range(most, 0, -1) if self._fits(n, block or 1)), 1)
        if (tiles := sequences // (block or 1)) % minibatches:
            agents = f" x {self.agents} agents" * (self.agents > 1)
            whole = f"batch of {rows * self.steps:,} steps ({self.envs:,} envs{agents} x {self.steps})"
            if sequences % minibatches == 0:
                whole = f"{tiles:,} blocks that ppo.shuffle_block={block} makes of the {whole}"
            elif self.length > 1:
                whole = f"{sequences:,} sequences of {self.length} steps in the {whole}"
            raise UsageError(
                f"ppo.minibatches={minibatches} does not divide the {whole}. "
                f"Try {_divisors_near(tiles, minibatches)}."
            )
        if block is None:
            # With 64 tiles or more in a minibatch, learning is as good as with single rows.
            sizes = (size for size in (64, 32, 16, 8, 4, 2) if sequences // (size * minibatches) >= 64)
            block = next((size for size in sizes if self._fits(minibatches, size)), 1)
        if not self._fits(minibatches, block):
            raise UsageError(self._uneven(minibatches, block))
        return {"minibatches": minibatches, "shuffle_block": block}

    def _group_envs(self, minibatches: int, block: int) -> int:
        """The fewest envs that hold whole groups."""
        rows = block * group_width(self.steps // self.length, minibatches)
        return rows // math.gcd(rows, self.agents)

    def _fits(self, minibatches: int, block: int) -> bool:
        return self.envs % (self.collectives * self._group_envs(minibatches, block)) == 0

    def _uneven(self, minibatches: int, block: int) -> str:
        group = self._group_envs(minibatches, block)
        unit = self.collectives * group
        nearest = [n for n in (self.envs // unit * unit, (self.envs // unit + 1) * unit) if n]
        fewer = next(n for n in range(self.collectives, 0, -1) if self.envs % (n * group) == 0)
        return (
            f"env.num_envs={self.envs:,} does not divide among {self.collectives} devices"
            + f", in the groups of {group} that are shuffled together" * (group > 1)
            + f". Try {' or '.join(map(str, nearest))}, or devices={fewer}."
        )


def _divisors_near(whole: int, wanted: int) -> str:
    small = [n for n in range(1, math.isqrt(whole) + 1) if whole % n == 0]
    divisors = sorted({*small, *(whole // n for n in small)})
    near = [n for n in divisors if n < wanted][-1:] + [n for n in divisors if n > wanted][:1]
    return " or ".join(map(str, near))
