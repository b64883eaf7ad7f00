"""Ranks the models of a round robin, and writes its table as text or JSON."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppo_jax.algo.self_play.sides import Sides


class Record(NamedTuple):
    """One player's results in some games."""

    wins: int = 0
    draws: int = 0
    losses: int = 0

    @classmethod
    def of(cls, leads: np.ndarray) -> "Record":
        """Counts games by the sign of the player's lead in each."""
        return cls(int((leads > 0).sum()), int((leads == 0).sum()), int((leads < 0).sum()))

    @classmethod
    def total(cls, records: Iterable["Record"]) -> "Record":
        return cls(*map(sum, zip(*records, strict=True)))

    @property
    def games(self) -> int:
        return self.wins + self.draws + self.losses

    @property
    def share(self) -> float | None:
        """The share of the points, with 1 for a win and a half for a draw."""
        return (self.wins + self.draws / 2) / self.games if self.games else None

    def of_opponent(self) -> "Record":
        return Record(self.losses, self.draws, self.wins)

    def as_json(self) -> dict[str, float | None]:
        return {"share": self.share, **self._asdict()}


class _Row(NamedTuple):
    rank: int
    step: int
    overall: Record
    against: dict[int, Record]  # by the opponent's step


@dataclass(frozen=True)
class Standings:
    """The results of a round robin.

    Attributes:
        steps: Those of the models that played.
        marks: The steps of `latest` and `best`.
        kept: How many models the run has.
        records: By two steps, the results of the first. With one behavior each pair appears once, and
            otherwise the first step is that of the first side.
        episodes: The games that each pair played, with any that ended in a fault.
    """

    sides: Sides
    steps: Sequence[int]
    marks: Mapping[str, int]
    kept: int
    records: Mapping[tuple[int, int], Record]
    episodes: int
    sample: bool
    seed: int

    @property
    def _faulted(self) -> int:
        return sum(self.episodes - record.games for record in self.records.values())

    def _tables(self) -> dict[tuple[str, ...], list[_Row]]:
        """Returns the ranking of each side, by its behaviors."""
        mirrored = {(second, first): x.of_opponent() for (first, second), x in self.records.items()}
        if self.sides.two_sided:
            return {self.sides.first: self._ranked({**self.records, **mirrored})}
        return {self.sides.first: self._ranked(self.records), self.sides.second: self._ranked(mirrored)}

    def _ranked(self, records: Mapping[tuple[int, int], Record]) -> list[_Row]:
        """Models with equal shares have the same rank, and the newer comes first."""
        against = {x: {y: records[x, y] for y in self.steps if (x, y) in records} for x in self.steps}
        overall = {step: Record.total(results.values()) for step, results in against.items()}
        shares = {step: record.share or 0 for step, record in overall.items()}
        rows = [
            _Row(1 + sum(x > shares[step] for x in shares.values()), step, overall[step], against[step])
            for step in self.steps
        ]
        return sorted(rows, key=lambda row: (row.rank, -row.step))

    def as_json(self) -> dict[str, object]:
        def model(row: _Row) -> dict[str, object]:
            marks = {mark: self.marks.get(mark) == row.step for mark in ("latest", "best")}
            against = [{"step": step, **record.as_json()} for step, record in row.against.items()]
            return {"rank": row.rank, "step": row.step, **marks, **row.overall.as_json(), "against": against}

        return {
            "sides": [
                {"behaviors": list(behaviors), "ranking": list(map(model, rows))}
                for behaviors, rows in self._tables().items()
            ],
            "episodes": self.episodes,
            "episodes_faulted": self._faulted,
            "sample": self.sample,
            "seed": self.seed,
        }

    def as_text(self) -> str:
        tables, lines = list(self._tables().items()), []
        for (behaviors, rows), (rivals, columns) in zip(tables, reversed(tables), strict=True):
            if not self.sides.two_sided:
                lines.append(f"{' and '.join(behaviors)} against {' and '.join(rivals)}")
            lines += [*self._table_lines(rows, columns), ""]
        whom = "the model with the column's number" + " in the other table" * (len(tables) > 1)
        lines.append(f"A cell is the row's share of the points against {whom}. A draw is half a win.")
        pairs = f"Each pair played {self.episodes:,} game{'s' * (self.episodes > 1)}"
        pairs += ", changing sides" * bool(self.sides.two_sided)
        if self.sample:
            lines.append(f"{pairs}, with sampled actions so that the games differ.")
        else:
            lines.append(
                f"{pairs}, with the most likely actions. Only the env's own chance makes them differ."
            )
        if self._faulted:
            lines.append(f"{self._faulted:,} games ended in a fault of the env, and are left out.")
        if len(self.steps) < self.kept:
            lines.append(f"These are {len(self.steps)} of {self.kept} models. See --max-models and --models.")
        return "\n".join(lines)

    def _table_lines(self, rows: Sequence[_Row], columns: Sequence[_Row]) -> list[str]:
        def percent(record: Record | None, decimals: int = 0) -> str:
            return "-" if record is None or record.share is None else f"{record.share:.{decimals}%}"

        cells = [["#", "step", "points", "won", "drawn", "lost", *(f"#{i + 1}" for i in range(len(columns)))]]
        for place, row in enumerate(rows, 1):
            counts = [f"{count:,}" for count in row.overall]
            against = [percent(row.against.get(column.step)) for column in columns]
            cells.append([str(place), f"{row.step:,}", percent(row.overall, 1), *counts, *against])
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        marks = ["", *(", ".join(x for x, step in self.marks.items() if step == row.step) for row in rows)]
        return [
            "  ".join([*map(str.rjust, line, widths), mark]).rstrip()
            for line, mark in zip(cells, marks, strict=True)
        ]
