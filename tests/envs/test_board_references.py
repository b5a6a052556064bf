from collections import Counter
from dataclasses import replace
from fractions import Fraction
from itertools import permutations

import numpy as np
import pytest

from simulacrum import rng
from simulacrum.reference.connect_four import ConnectFourReference
from simulacrum.reference.leduc import CALL, FOLD, RAISE, LeducReference

DRAWN_GAME = "361313645534311043046626105524515600224220"


def same_bits(reward, expected):
    return reward.tobytes() == np.array(expected, np.float32).tobytes()


def children(game, state):
    for action in np.flatnonzero(game.legal_mask(state)).tolist():
        game.state = state
        yield action, *game.step(action)[:3]


def play(game, actions):
    """The last step's results. Every step before it must be uneventful."""
    state, reward, terminated = game.state, np.zeros(2, np.float32), False
    for action in map(int, actions):
        assert game.legal_mask(state)[action] and same_bits(reward, [0, 0]) and not terminated
        state, reward, terminated, _ = game.step(action)
    assert game.from_json(game.to_json(state)) == state
    return state, reward, terminated


@pytest.fixture
def four():
    game = ConnectFourReference()
    game.reset(0)
    return game


def dealt(*cards):
    game = LeducReference()
    game.state = replace(game.reset(0), cards=cards)
    return game


def test_connect_four_positions(four):
    states = {four.state}
    for count in (7, 49, 238, 1120, 4263):
        states = {child for state in states for _, child, _, terminated in children(four, state) if not terminated}
        assert len(states) == count


@pytest.mark.parametrize(
    ("columns", "winner"),
    [
        pytest.param("3344556", 0, id="across"),
        pytest.param("0011332", 0, id="across, filling a gap"),
        pytest.param("06061616", 1, id="up"),
        pytest.param("01122323363", 0, id="rising"),
        pytest.param("65544343303", 0, id="falling"),
    ],
)
def test_connect_four_wins(four, columns, winner):
    state, reward, terminated = play(four, columns)
    assert terminated and same_bits(reward, [-1, 1] if winner else [1, -1])
    assert four.player_to_move(state) == 1 - winner


def test_connect_four_lines_do_not_wrap(four):
    assert not play(four, "5566001")[2]


def test_connect_four_draw(four):
    state, reward, terminated = play(four, DRAWN_GAME)
    assert terminated and same_bits(reward, [0, 0]) and not four.legal_mask(state).any()


def test_connect_four_shows_the_movers_view(four):
    state = play(four, "0000003")[0]
    obs = four.observe(state)
    assert (obs.dtype, obs.shape, four.player_to_move(state)) == (np.int8, (6, 7, 2), 1)
    assert np.argwhere(obs[..., 0]).tolist() == [[1, 0], [3, 0], [5, 0]]
    assert np.argwhere(obs[..., 1]).tolist() == [[0, 0], [0, 3], [2, 0], [4, 0]]
    assert four.legal_mask(state).tolist() == [False] + [True] * 6


@pytest.mark.parametrize(
    ("columns", "action", "context"),
    [
        ("001122", 3, [0, 3, 0, 0, 1, 0, 1]),
        ("00112", 3, [0, 3, 1, 0, 0, 1, 0]),
        ("001122", 2, [0, 2, 0, 2, 0, 0, 0]),
        ("00000", 0, [0, 0, 1, 5, 0, 0, 0]),
    ],
)
def test_connect_four_context(four, columns, action, context):
    assert four.action_context(play(four, columns)[0], action) == context


def test_leduc_whole_tree():
    game = LeducReference()
    first = game.reset(0)
    returns, steps, choices = Counter(), 0, {}
    decisions = endings = 0

    pending = [(replace(first, cards=cards), Fraction(1, 120)) for cards in permutations(range(6), 3)]
    while pending:
        state, chance = pending.pop()
        seat, options = game.player_to_move(state), list(children(game, state))
        contexts = [game.action_context(state, action) for action, *_ in options]
        assert choices.setdefault((seat, game.observe(state).tobytes()), contexts) == contexts
        steps += chance
        # Round 0 is walked once for each of the four public cards that it does not show.
        weight = 1 if state.round else Fraction(1, 4)
        decisions += weight

        for (_, child, reward, terminated), context in zip(options, contexts, strict=True):
            assert context[3:5] == [child.chips[seat] - state.chips[seat], sum(child.chips)]
            won = int(reward[0])
            assert same_bits(reward, [won, -won])
            if terminated:
                endings += weight
                returns[won] += chance / len(options)
                assert game.player_to_move(child) == seat and (game.observe(child)[:8] == game.observe(state)[:8]).all()
            else:
                assert won == 0
                pending.append((child, chance / len(options)))

    assert Counter(seat for seat, _ in choices) == {0: 144, 1: 144}
    assert len({obs for _, obs in choices}) == 288
    assert (decisions, endings, steps) == (3780, 5520, Fraction(65, 16))
    assert sum(won * chance for won, chance in returns.items()) == Fraction(-5, 64)
    assert sum(won**2 * chance for won, chance in returns.items()) == Fraction(6519, 320)


def test_leduc_deals_among_the_cards_left():
    game = LeducReference()
    for seed in range(50):
        cards = game.reset(seed).cards
        for k, card in enumerate(cards):
            assert card not in cards[:k]
            assert card - sum(earlier < card for earlier in cards[:k]) == rng.draw_randint(game.key, 0, k, 6 - k)


@pytest.mark.parametrize(
    ("cards", "actions", "won"),
    [
        ((0, 4, 1), [CALL, RAISE, RAISE, CALL] * 2, 13),
        ((0, 4, 2), [CALL] * 4, -1),
        ((4, 5, 0), [RAISE, CALL] * 2, 0),
        ((4, 0, 5), [RAISE, RAISE, FOLD], -3),
    ],
)
def test_leduc_payoffs(cards, actions, won):
    _, reward, terminated = play(dealt(*cards), actions)
    assert terminated and same_bits(reward, [won, -won])


def test_leduc_observation_and_context():
    game = dealt(0, 4, 3)
    assert game.action_context(game.state, RAISE) == [RAISE, 0, 0, 2, 4, 0, -1]
    state = play(game, [CALL, RAISE, CALL, RAISE])[0]
    assert game.observe(state).dtype == np.float32
    assert np.flatnonzero(game.observe(state)).tolist() == [1, 4, 6, 8, 11, 12, 17]
    assert game.action_context(state, RAISE) == [RAISE, 1, 1, 8, 18, 2, 1]


def test_leduc_fold_reveals_nothing():
    game = dealt(0, 4, 3)
    state = play(game, [RAISE, FOLD])[0]
    assert np.flatnonzero(game.observe(state)).tolist() == [1, 4, 9]
