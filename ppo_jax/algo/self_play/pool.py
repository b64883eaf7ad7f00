"""A behavior's snapshots, their ratings, and the draw of those that are to play.

Env i plays in lane `i % pool_size`, and each lane has one snapshot. So the pool acts in one batch, and no
weights are gathered for each env. A snapshot that still wins gets more of the lanes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.policy.policy import Weights

_K = 16.0  # Elo's K factor, for one game
_MAX_K = 400.0  # for all games of an iteration; from about 700 on, the rating would overshoot
_REMEMBERED = 0.75  # of the results at each draw, so that a snapshot which has not played is tried again


class Games(NamedTuple):
    """The game under way in each env, `[envs]`."""

    side: jax.Array  # bool: the learner plays the second side
    latest: jax.Array  # bool: the opponent is the current policy, and both sides are trained on
    rated: jax.Array  # bool: one snapshot has played all of it, so its result counts
    lead: jax.Array  # the rewards of the learner's side so far, less the other side's


class Draw(NamedTuple):
    """Which snapshots play, and the recent results by which they are drawn. Arrays are `[pool size]`."""

    lanes: jax.Array  # int32, the snapshot of each
    games: jax.Array  # by snapshot
    points: jax.Array  # that it has won in those; a draw is half of one
    games_since: jax.Array  # [], of all snapshots since the lanes were drawn


class OpponentPool(NamedTuple):
    """One behavior's state of self-play."""

    snapshots: Weights  # [pool size, ...]
    ratings: jax.Array  # [pool size], the learner's Elo rating when each snapshot was taken
    rating: jax.Array  # the learner's
    games: Games
    draw: Draw | None = None  # None if each snapshot keeps a lane of its own

    @classmethod
    def start(cls, weights: Weights, size: int, rating: float, games: Games, draws: bool) -> "OpponentPool":
        snapshots = jax.tree.map(lambda x: jnp.stack([x] * size), weights)
        draw = Draw(jnp.arange(size), jnp.zeros(size), jnp.zeros(size), jnp.zeros(())) if draws else None
        return cls(snapshots, jnp.full(size, rating, jnp.float32), jnp.float32(rating), games, draw)

    @property
    def lanes(self) -> jax.Array:
        return self.draw.lanes if self.draw else jnp.arange(len(self.ratings))

    def with_snapshot(self, weights: Weights, replaced: jax.Array) -> "OpponentPool":
        """Puts the weights and the present rating where `replaced`, bool `[pool size]`."""
        snapshots, ratings = jax.tree.map(
            lambda new, old: jax.vmap(jnp.where, (0, None, 0))(replaced, new, old),
            (weights, self.rating),
            (self.snapshots, self.ratings),
        )
        draw = self.draw and self.draw._replace(
            games=self.draw.games * ~replaced, points=self.draw.points * ~replaced
        )
        return self._replace(snapshots=snapshots, ratings=ratings, draw=draw)

    def drawn_again(self, key: jax.Array, priority: float, is_due: jax.Array) -> "OpponentPool":
        """Deals out the lanes in proportion to `shares`, to within one lane."""
        assert self.draw
        size, (start, turn) = len(self.ratings), jax.random.uniform(key, (2,))
        marks = (jnp.arange(size) + start) / size
        lanes = (marks[:, None] >= shares(self.draw, priority).cumsum()[:-1]).sum(1)
        # Some lanes may have fewer envs, or none, so no snapshot has a fixed place among them.
        lanes = jnp.roll(lanes, (turn * size).astype(jnp.int32))
        draw = Draw(lanes, _REMEMBERED * self.draw.games, _REMEMBERED * self.draw.points, jnp.zeros(()))
        return self._replace(draw=jax.tree.map(lambda new, old: jnp.where(is_due, new, old), draw, self.draw))

    def rated(self, results: jax.Array, rival_ratings: jax.Array) -> "OpponentPool":
        """Adds the learner's games and points against each of its rival's snapshots, `[2, pool size]`."""
        games, points = results
        surprise = (points - games * expected_score(self.rating, rival_ratings)).sum()
        return self._replace(rating=self.rating + jnp.minimum(_K, _MAX_K / games.sum().clip(1)) * surprise)

    def after_meeting(self, results: jax.Array) -> "OpponentPool":
        """Adds a learner's results against these snapshots, as for `rated`."""
        if not self.draw:
            return self
        (lanes, played, won, since), (games, points) = self.draw, results
        return self._replace(draw=Draw(lanes, played + games, won + games - points, since + games.sum()))


def shares(draw: Draw, priority: float) -> jax.Array:
    """Returns how often each snapshot is to play: its share of the points, to the power `priority`."""
    return jax.nn.softmax(priority * jnp.log((draw.points + 1) / (draw.games + 2)))


def expected_score(rating: Any, opponent_rating: Any) -> Any:
    """Returns the share of the points that Elo expects a player to win."""
    return 1 / (1 + 10 ** ((opponent_rating - rating) / 400))
