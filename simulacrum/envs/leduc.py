"""Leduc poker, as `docs/games/leduc.md` describes it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from simulacrum import rng
from simulacrum.envs.subclassing import respect_class_attributes
from simulacrum.rules.batched import BatchedEnv, invariant
from simulacrum.rules.canvas import BACKGROUND, BLUE, FAINT, INK, YELLOW, Canvas

FOLD, CALL, RAISE = range(3)
MAX_RAISES = 2
FIELDS = ("cards", "round", "raises", "moves", "chips", "history", "to_move")


def _bet(round: Tensor) -> Tensor:
    return 2 + 2 * round


def _read(obs: Tensor) -> tuple[Tensor, ...]:
    """The seat, its rank, the public rank or -1, the round, the opponent's stake, and this round's raises."""
    bits = obs.long()
    public = bits[:, 5] + 2 * bits[:, 6] + 3 * bits[:, 7] - 1
    first_raises = bits[:, 9:16:2].sum(1)
    second_raises = bits[:, 17::2].sum(1)
    stake = 1 + 2 * first_raises + 4 * second_raises
    raises = torch.where(public < 0, first_raises, second_raises)
    return bits[:, 1], bits[:, 3] + 2 * bits[:, 4], public, (public >= 0).long(), stake, raises


class Leduc(BatchedEnv):
    action_space = spaces.Discrete(3)
    observation_space = spaces.Box(0, 1, (24,), np.float32)
    worst_return = -13.0
    pure_players = True

    def __init__(self, n: int, **base: Any) -> None:
        super().__init__(n, **base)
        self.numbers = torch.arange(8, device=self.device)
        self.cards = self.t.new_zeros((n, 3))
        self.chips = self.t.new_zeros((n, 2))
        self.history = self.t.new_zeros((n, 2, 4))
        self.round = self.t.new_zeros(n)
        self.raises = self.t.new_zeros(n)
        self.moves = self.t.new_zeros(n)
        self.to_move = self.t.new_zeros(n)
        respect_class_attributes(self, Leduc)

    def _reset_instances(self, mask: Tensor) -> None:
        first, second, public = (rng.draw_randint_torch(self.keys, 0, k, 6 - k) for k in range(3))
        second = second + (second >= first)
        for dealt in (torch.minimum(first, second), torch.maximum(first, second)):
            public = public + (public >= dealt)
        fresh: dict[str, Tensor | int] = {"cards": torch.stack([first, second, public], 1), "chips": 1}
        for name in FIELDS:
            old = getattr(self, name)
            setattr(self, name, torch.where(mask.view(-1, *[1] * (old.dim() - 1)), fresh.get(name, 0), old))

    def _step_impl(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        folds = actions == FOLD
        raising = actions == RAISE
        mover = self.to_move[:, None] == self.numbers[:2]
        slot = ((4 * self.round + self.moves)[:, None] == self.numbers) & ~folds[:, None]
        self.history = torch.where(slot.view(-1, 2, 4), actions[:, None, None], self.history)
        matched = self.chips.flip(1) + torch.where(raising, _bet(self.round), 0)[:, None]
        self.chips = torch.where(mover & ~folds[:, None], matched, self.chips)

        closes = (actions == CALL) & (self.moves > 0)
        showdown = closes & (self.round == 1)
        self.raises = torch.where(closes, 0, self.raises + raising)
        self.moves = torch.where(closes, 0, self.moves + ~folds)
        self.to_move = torch.where(folds | showdown, self.to_move, (~closes & (self.to_move == 0)).long())
        self.round = torch.where(closes, 1, self.round)

        ranks = self.cards // 2
        strength = ranks[:, :2] + 3 * (ranks[:, :2] == ranks[:, 2:])
        loses = torch.where(folds[:, None], mover, showdown[:, None] & (strength < strength.flip(1)))
        lost = torch.where(loses, self.chips, 0)
        return (lost.flip(1) - lost).float(), folds | showdown

    def observe(self) -> Tensor:
        own = torch.where(self.to_move == 0, self.cards[:, 0], self.cards[:, 1]) // 2
        public = torch.where(self.round == 1, self.cards[:, 2] // 2, -1)
        marks = [x[:, None] == self.numbers[:size] for x, size in ((self.to_move, 2), (own, 3), (public, 3))]
        return torch.cat([*marks, (self.history[..., None] == self.numbers[1:3]).flatten(1)], 1).float()

    def legal_mask(self) -> Tensor:
        return torch.stack(
            [self.raises > 0, torch.ones_like(self.raises, dtype=torch.bool), self.raises < MAX_RAISES], 1
        )

    def player_to_move(self) -> Tensor:
        return self.to_move

    def state_tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in FIELDS}

    def action_metadata(self) -> Tensor:
        return self.numbers[:3, None]

    def action_context(self, obs: Tensor) -> Tensor:
        seat, own, public, round, stake, raises = (x[:, None] for x in _read(obs))
        owed = torch.where(raises > 0, _bet(round), 0)
        cost = torch.cat([torch.zeros_like(owed), owed, owed + _bet(round)], 1)
        return torch.stack(torch.broadcast_tensors(seat, round, cost, 2 * stake - owed + cost, own, public), -1)

    def describe_action(self, action: int) -> str:
        return ("fold", "call", "raise")[action]

    def scripted_policies(self) -> dict[str, Callable[[Tensor], Tensor]]:
        def or_call(prefer: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
            """A player who calls whenever the action that it prefers is illegal."""

            def play(obs: Tensor) -> Tensor:
                _, own, public, _, _, raises = _read(obs)
                action = prefer(own, public)
                return torch.where(torch.where(action == FOLD, raises == 0, raises >= MAX_RAISES), CALL, action)

            return play

        def value(own: Tensor, public: Tensor) -> Tensor:
            return torch.where(public < 0, own, torch.where(own == public, RAISE, torch.where(own == 2, CALL, FOLD)))

        def always(action: int) -> Callable[[Tensor], Tensor]:
            return or_call(lambda own, public: torch.full_like(own, action))

        return {"caller": always(CALL), "raiser": always(RAISE), "value": or_call(value)}

    def paint(self, canvas: Canvas, state: dict[str, Any]) -> None:
        canvas.window(-2.2, -1.3, 2.2, 1.3)
        for at, (x, name) in enumerate(((-1.4, "seat 0"), (1.4, "seat 1"), (0, "public"))):
            shown = at < 2 or state["round"] == 1
            if at == state["to_move"]:
                canvas.box((x - 0.48, -0.58), (x + 0.48, 0.68), YELLOW)
            canvas.box((x - 0.4, -0.5), (x + 0.4, 0.6), INK if shown else BLUE)
            canvas.label((x, 0.05), "JQK"[state["cards"][at] // 2] if shown else "?", BACKGROUND)
            canvas.label((x, 0.95), name)
            canvas.box((x - 0.6, -1.15), (x + 0.6, -0.75), FAINT)
            canvas.label((x, -0.95), f"{state['chips'][at]} in" if at < 2 else f"pot {state['chips'].sum()}")
        rounds = (", ".join(self.describe_action(move) for move in moves if move) for moves in state["history"])
        canvas.caption(" | ".join(filter(None, rounds)))

    @invariant("cards_valid")
    def _cards_valid(self) -> Tensor:
        return ((self.cards >= 0) & (self.cards <= 5) & (self.cards != self.cards.roll(1, 1))).all(1)

    @invariant("turn_valid")
    def _turn_valid(self) -> Tensor:
        return (self.round >= 0) & (self.round <= 1) & (self.to_move >= 0) & (self.to_move <= 1)

    @invariant("counters_valid")
    def _counters_valid(self) -> Tensor:
        return (
            (self.raises >= 0)
            & (self.raises <= MAX_RAISES)
            & (self.raises <= self.moves)
            & (self.moves <= self.raises + 1)
        )

    @invariant("chips_in_bounds")
    def _chips_in_bounds(self) -> Tensor:
        return ((self.chips >= 1) & (self.chips <= 13)).all(1)

    @invariant("stakes_match")
    def _stakes_match(self) -> Tensor:
        lead = (self.chips[:, 1] - self.chips[:, 0]) * (1 - 2 * self.to_move)
        return lead == torch.where(self.raises > 0, _bet(self.round), 0)

    @invariant("history_valid")
    def _history_valid(self) -> Tensor:
        in_range = ((self.history >= 0) & (self.history <= 2)).flatten(1).all(1)
        return in_range & ((self.round != 0) | (self.history[:, 1] == 0).all(1))

    @invariant("step_counter")
    def _step_counter(self) -> Tensor:
        return (self.t >= 0) & (self.t <= 8)
