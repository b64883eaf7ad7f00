"""Draws Pgx's games with Pillow, and says what each action is called and where it lies in the picture.

A picture shows only what the player to move may know, so a person can be shown it at their turn.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pgx
from PIL import Image, ImageDraw

from ppo_jax.envs.action_names import Area, column_names, point_names

_WIDTH, _HEIGHT = 1200, 1000  # twice the size of a picture, for smooth edges
_MARGIN, _LEGEND = 80, 180  # the players are listed on the right
_PAPER, _INK, _RED, _BLUE, _WHITE = "#f7f5f0", "#2d3442", "#d64e46", "#3a6ebe", "#ffffff"
_WOOD, _LIGHT_WOOD = "#d2a866", "#f0dcb4"

Pen = ImageDraw.ImageDraw
Point = tuple[float, float]


def _write(pen: Pen, at: Point, text: str, size: float = 34, colour: str = _INK) -> None:
    pen.text(at, text, colour, anchor="mm", font_size=size)


class Picture(abc.ABC):
    """Draws a two-player game, beside each player's piece and a frame round that of the one to move."""

    action_names: Sequence[str]
    action_areas: Sequence[Area | None] | None = None

    def render(self, state: pgx.State) -> np.ndarray:
        image = Image.new("RGB", (_WIDTH, _HEIGHT), _PAPER)
        self._draw(pen := ImageDraw.Draw(image), state)
        for player in (0, 1):
            x, y = _WIDTH - _LEGEND / 2 - 10, 130 + 190 * player
            is_mover = player == state.current_player
            if is_mover and not state.terminated:
                pen.rounded_rectangle((x - 80, y - 65, x + 80, y + 100), 16, outline=_INK, width=5)
            self._draw_piece(pen, (x, y), 44, _colour_to_move(state) ^ (not is_mover))
            _write(pen, (x, y + 72), f"player {player + 1}")
        return np.array(image.reduce(2))

    @abc.abstractmethod
    def _draw(self, pen: Pen, state: pgx.State) -> None: ...

    def _draw_piece(self, pen: Pen, at: Point, radius: float, colour: int) -> None:
        """Colour 0 moves first. Pgx draws by lot which player has it."""
        pen.circle(at, radius, (_INK, _WHITE)[colour], _INK, 2)


def _colour_to_move(state: pgx.State) -> int:
    return int(state._step_count) % 2  # in these games the players alternate, and a pass is a move


@dataclass(frozen=True)
class _Grid:
    """Places a board's cells, from the top left. Each row lies `shear` cells right of the one above."""

    rows: int
    columns: int
    shear: float = 0

    @property
    def _extent(self) -> np.ndarray:
        return np.array([self.columns + self.shear * (self.rows - 1), 1 + self.pitch * (self.rows - 1)])

    @property
    def pitch(self) -> float:
        """The distance between rows, in cells."""
        return float(np.sqrt(1 - self.shear**2))

    @property
    def cell(self) -> float:
        return float((np.array([_WIDTH - _LEGEND - 2 * _MARGIN, _HEIGHT - 2 * _MARGIN]) / self._extent).min())

    def centre(self, row: float, column: float) -> Point:
        corner = (np.array([_WIDTH - _LEGEND, _HEIGHT]) - self.cell * self._extent) / 2
        x, y = corner + self.cell * np.array([column + self.shear * row + 0.5, self.pitch * row + 0.5])
        return float(x), float(y)

    def box(self, row: int, column: int, rows: int = 1, columns: int = 1) -> Area:
        """Returns the pixels of a block of cells."""
        (x, y), width, height = self.centre(row, column), self.cell, self.cell * self.pitch
        return x - width / 2, y - height / 2, x + width * (columns - 0.5), y + height * (rows - 0.5)

    def area(self, row: int, column: int, rows: int = 1) -> Area:
        left, top, right, bottom = self.box(row, column, rows)
        return left / _WIDTH, top / _HEIGHT, right / _WIDTH, bottom / _HEIGHT

    def label(self, pen: Pen, columns: Sequence[str], rows: Sequence[str]) -> None:
        gap, size = 0.5 + self.shear / 2 + 36 / self.cell, min(34, 0.6 * self.cell)
        for column, text in enumerate(columns):
            _write(pen, self.centre(self.rows - 1 + gap, column), text, size)
        for row, text in enumerate(rows):
            _write(pen, self.centre(row, -gap), text, size)


class _Stones(Picture):
    """A game whose actions are its cells, and whose observation begins with the mover's and the other's."""

    def __init__(self, grid: _Grid, *other_actions: str) -> None:
        self._grid, self._cells = grid, list(np.ndindex(grid.rows, grid.columns))
        self._points = point_names(grid.rows, grid.columns)
        self.action_names = [*self._points.ravel().tolist(), *other_actions]
        self.action_areas = [*(grid.area(*cell) for cell in self._cells), *[None] * len(other_actions)]

    def _draw(self, pen: Pen, state: pgx.State) -> None:
        self._draw_board(pen)
        self._label(pen)
        for row, column, is_others in np.argwhere(state.observation[:, :, :2]).tolist():
            colour = _colour_to_move(state) ^ is_others
            self._draw_piece(pen, self._grid.centre(row, column), 0.42 * self._grid.cell, colour)

    @abc.abstractmethod
    def _draw_board(self, pen: Pen) -> None: ...

    def _label(self, pen: Pen) -> None:
        self._grid.label(pen, [x[0] for x in self._points[0]], [x[1:] for x in self._points[:, 0]])


class _TicTacToe(_Stones):
    def _draw_board(self, pen: Pen) -> None:
        at = self._grid.centre
        for line in (0.5, 1.5):
            pen.line([at(-0.5, line), at(2.5, line)], _INK, 8)
            pen.line([at(line, -0.5), at(line, 2.5)], _INK, 8)

    def _draw_piece(self, pen: Pen, at: Point, radius: float, colour: int) -> None:
        (x, y), reach, width = at, 0.65 * radius, round(radius / 5)
        if colour:
            pen.circle(at, 0.8 * radius, None, _BLUE, width)
            return
        for slope in (-reach, reach):
            pen.line([(x - reach, y - slope), (x + reach, y + slope)], _RED, width)


class _ConnectFour(_Stones):
    def __init__(self) -> None:
        super().__init__(grid := _Grid(6, 7))
        self.action_names = column_names(grid.columns)
        self.action_areas = [grid.area(0, column, grid.rows) for column in range(grid.columns)]

    def _draw_board(self, pen: Pen) -> None:
        grid = self._grid
        pen.rounded_rectangle(grid.box(0, 0, grid.rows, grid.columns), 24, _BLUE)
        for cell in self._cells:
            pen.circle(grid.centre(*cell), 0.41 * grid.cell, _PAPER)

    def _label(self, pen: Pen) -> None:
        self._grid.label(pen, [str(column + 1) for column in range(self._grid.columns)], [])

    def _draw_piece(self, pen: Pen, at: Point, radius: float, colour: int) -> None:
        pen.circle(at, radius, (_RED, "#eeb03a")[colour])


class _Othello(_Stones):
    def _draw_board(self, pen: Pen) -> None:
        for cell in self._cells:
            pen.rectangle(self._grid.box(*cell), "#3f9468", _INK, 2)


class _Go(_Stones):
    def _draw_board(self, pen: Pen) -> None:
        at, size = self._grid.centre, self._grid.rows
        pen.rectangle(self._grid.box(0, 0, size, size), _WOOD)
        for line in range(size):
            pen.line([at(0, line), at(size - 1, line)], _INK, 2)
            pen.line([at(line, 0), at(line, size - 1)], _INK, 2)


class _Hex(_Stones):
    """Red joins the top to the bottom, and blue the left to the right."""

    def _draw_board(self, pen: Pen) -> None:
        at, low, high = self._grid.centre, -0.75, self._grid.rows - 0.25
        for edge in (low, high):
            pen.line([at(edge, low), at(edge, high)], _RED, 8)
            pen.line([at(low, edge), at(high, edge)], _BLUE, 8)
        for cell in self._cells:
            pen.regular_polygon((*at(*cell), self._grid.cell / np.sqrt(3)), 6, 30, _LIGHT_WOOD, _INK, 2)

    def _draw_piece(self, pen: Pen, at: Point, radius: float, colour: int) -> None:
        pen.circle(at, radius, (_RED, _BLUE)[colour])


class _Chess(Picture):
    """White is at the bottom. An action counts the ranks from the mover's side, and so do the labels."""

    _grid = _Grid(8, 8)

    def __init__(self) -> None:
        from pgx._src.games.chess import FROM_PLANE

        squares = point_names(8, 8)[::-1].T.ravel()  # in Pgx's order: a1, a2, ...
        promotions = {plane: f"={'RBN'[plane // 3]}" for plane in range(9)}
        self.action_names = [
            f"{squares[start]}-{squares[end]}{promotions.get(plane, '')}" if end >= 0 else "off the board"
            for (start, plane), end in np.ndenumerate(np.asarray(FROM_PLANE))
        ]

    def _draw(self, pen: Pen, state: pgx.State) -> None:
        grid, mover = self._grid, _colour_to_move(state)
        from_mover = slice(None, None, -1 if mover else 1)
        for row, column in np.ndindex(8, 8):
            pen.rectangle(grid.box(row, column), (_LIGHT_WOOD, _WOOD)[(row + column) % 2])
        grid.label(pen, "abcdefgh", "87654321"[from_mover])
        for row, column, plane in np.argwhere(state.observation[from_mover, :, :12]).tolist():
            at, colour = grid.centre(row, column), mover ^ (plane // 6)
            self._draw_piece(pen, at, (0.42 if plane % 6 else 0.3) * grid.cell, colour)
            _write(pen, at, " NBRQK"[plane % 6], 0.5 * grid.cell, (_INK, _WHITE)[colour])

    def _draw_piece(self, pen: Pen, at: Point, radius: float, colour: int) -> None:
        super()._draw_piece(pen, at, radius, 1 - colour)


class _Poker(Picture):
    """Shows the mover's card, any public one, and the bets. At the end it shows both hands.

    Args:
        bets: Where the observation's one-hot chips begin: the mover's, and then as many for the other.
    """

    def __init__(self, bets: int, *action_names: str) -> None:
        self._bets, self.action_names = bets, action_names

    def _draw(self, pen: Pen, state: pgx.State) -> None:
        hand, public, bets = np.split(np.asarray(state.observation), [3, self._bets])
        for player, chips in enumerate(np.roll(bets.reshape(2, -1).argmax(1), int(state.current_player))):
            card = hand & (player == state.current_player)
            if state.terminated:
                card = np.arange(len(hand)) == state._cards[player]
            caption = f"player {player + 1} has bet {chips}"
            self._draw_card(pen, (280 + 460 * player, 700), card, caption)
        if len(public):
            self._draw_card(pen, (510, 230), public, "public card")

    def _draw_card(self, pen: Pen, at: Point, one_hot: np.ndarray, caption: str) -> None:
        x, y = at
        pen.rounded_rectangle(
            (x - 110, y - 150, x + 110, y + 150), 20, _WHITE if one_hot.any() else _BLUE, _INK
        )
        if one_hot.any():
            _write(pen, at, "JQK"[one_hot.argmax()], 150, _RED)
        _write(pen, (x, y + 195), caption, 42)

    def _draw_piece(self, pen: Pen, at: Point, radius: float, colour: int) -> None:
        pen.circle(at, radius, _BLUE)


PICTURES: dict[str, Callable[[], Picture]] = {
    "chess": _Chess,
    "connect_four": _ConnectFour,
    "go_9x9": lambda: _Go(_Grid(9, 9), "pass"),
    "go_19x19": lambda: _Go(_Grid(19, 19), "pass"),
    "hex": lambda: _Hex(_Grid(11, 11, shear=0.5), "swap"),
    "kuhn_poker": lambda: _Poker(3, "bet", "pass"),
    "leduc_holdem": lambda: _Poker(6, "call", "raise", "fold"),
    "othello": lambda: _Othello(_Grid(8, 8), "pass"),
    "tic_tac_toe": lambda: _TicTacToe(_Grid(3, 3)),
}
