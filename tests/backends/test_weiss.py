import tracemalloc

import numpy as np
import pytest
import torch

import simulacrum
from simulacrum import legal, rng
from simulacrum.backends.outside.weiss_guide import option_columns
from simulacrum.errors import BadAction

weiss_sim = pytest.importorskip("weiss_sim", reason="weiss-sim is not installed")

ACTIONS, FIRST_OPTION, NEXT_PAGE, CHOOSE = 527, 508, 525, 13
DECK_TOP, STOCK, WAITING_ROOM = 6, 7, 9
HAND = slice(87, 137)
DECKS = {"deck": "aggro_deck_5hy_nino_v1", "opponent_deck": "control_deck_jj_s66_v1"}


def make(n, seed=0, **params):
    env = simulacrum.make("weiss", num_envs=n, **params)
    env.reset(seed=seed)
    return env


def pool_of(env):
    return env._backend.pool


def play(env, steps):
    """Yields before each step of uniform play."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        yield
        env.step(env.sample_actions(generator))


def engine_context(env):
    room = np.empty((env.num_envs * ACTIONS, 15), np.int32)
    return torch.from_numpy(room[: pool_of(env).legal_action_context_v1_into(room)])


def zone_of(view, seat, zone):
    return [entry["card"]["card_id"] for entry in view["players"][seat]["zones"][zone]["cards"]]


def test_games_equal_the_bare_engine_and_pay_both_seats():
    n, env = 16, make(16, seed=3, see_own_deck=True)
    pool = weiss_sim.make(num_envs=n, num_threads=1, legal_repr="mask_u8", obs_dtype="i32").pool
    out, episodes, winners = weiss_sim.BatchOutMinimal(n), [0] * n, []

    def start(rows):
        keys = [rng.episode_key(rng.instance_seed(3, row), episodes[row]) for row in rows]
        pool.reset_indices_with_episode_seeds_into(rows, keys, out)

    start(list(range(n)))
    obs, info = env.reset(seed=3)
    assert list(info) == ["legal_mask", "player"] and (env.seats, env.backend) == (2, "weiss-sim")
    for _ in range(500):
        assert np.array_equal(obs.numpy(), out.obs) and np.array_equal(info["legal_mask"].numpy(), out.masks)
        assert info["player"].tolist() == out.actor.tolist() == obs[:, 3].tolist()
        actions = env.sample_actions()
        obs, reward, terminated, truncated, info = env.step(actions)
        pool.step_into(actions.numpy().astype(np.uint32), out)
        assert np.array_equal(info["final_obs"].numpy(), out.obs) and terminated.tolist() == out.terminated.tolist()
        assert not truncated.any() and not reward[~terminated].any()
        assert torch.equal(info["final_player"][~terminated], info["player"][~terminated])
        ended = terminated.nonzero()[:, 0].tolist()
        for row in ended:
            seat = int(info["final_player"][row])
            view = weiss_sim.human_decision_view(pool, row, seat)
            winners.append(view["summary"]["terminal"])
            assert reward[row].tolist() == {"win_p0": [1, -1], "win_p1": [-1, 1]}[winners[-1]]
            final = info["final_obs"][row]
            assert [card for card in final[HAND].tolist() if card] == zone_of(view, seat, "hand")
            assert final[16] == view["players"][seat]["counts"]["level_count"]
            episodes[row] += 1
        start(ended)
    assert len(winners) > n and len(set(winners)) == 2


def test_no_observation_shows_a_face_down_card():
    env, open_env, ends = make(8), make(8, see_own_deck=True), 0
    own = [*range(82, 87), *range(137, 187)]
    assert (open_env.observe()[:, 137] > 0).all() and (env.observe()[:, own] == -1).all()
    for _ in range(300):
        actions = env.scripted_actions("base")
        step, shown = env.step(actions), open_env.step(actions)
        for obs, full in ((step.obs, shown.obs), (step.info["final_obs"], shown.info["final_obs"])):
            full[:, own] = -1
            assert torch.equal(obs, full) and (obs[:, 253:358] == -1).all()
        ends += int(step.terminated.sum())
    assert ends


def test_a_truncated_game_shows_the_player_to_move():
    env, longer = make(16, max_steps=30), make(16)
    for t in range(30):
        actions = env.sample_actions()
        step, going = env.step(actions), longer.step(actions)
        assert step.truncated.tolist() == [t == 29] * 16
    assert torch.equal(step.info["final_obs"], going.obs) and not step.reward.any()
    assert torch.equal(step.info["final_player"], going.info["player"])
    assert (step.obs[:, 2] == 0).all() and longer.max_steps == 2000


def test_a_row_depends_only_on_its_seed():
    whole, shard = make(6, num_threads=2), make(2, first_row=3, num_threads=1)
    assert len(torch.cat([whole.observe(), make(6, seed=1).observe()]).unique(dim=0)) == 12
    ends = 0
    for _ in range(300):
        actions = whole.scripted_actions("aggressive")
        step = shard.step(actions[3:5])
        assert torch.equal(whole.step(actions).obs[3:5], step.obs)
        ends += int(step.terminated.sum())
    assert ends

    before, mask = whole.observe(), torch.arange(6) == 4
    obs, info = whole.reset(seed=0, mask=mask)
    assert torch.equal(obs[~mask], before[~mask]) and torch.equal(obs[4], shard.reset(seed=0)[0][1])
    assert info["legal_mask"][4].nonzero()[:, 0].tolist() == [0, 1, 2, 3, 4, 5]
    assert torch.equal((whole.reset(mask=mask)[0] != obs).any(1), mask)


def test_a_batch_may_pass_the_2048_rows_of_the_engines_own_make():
    assert torch.equal(make(2049).observe()[-1:], make(1, first_row=2048).observe())


def test_our_kernels_give_the_live_engines_answers():
    n, env, generator = 64, make(64, **DECKS), np.random.default_rng(0)
    pool, out = pool_of(env), weiss_sim.BatchOutMinimal(n)
    ids, offsets, first = np.empty(n * ACTIONS, np.uint16), np.empty(n + 1, np.uint32), np.empty(n, np.uint32)
    for _ in play(env, 150):
        mask, seeds = env.situation()["legal_mask"], generator.integers(2**64, size=n, dtype=np.uint64)
        total, packed = pool.legal_action_ids_into(ids, offsets), legal.pack(mask)
        assert packed.ids.tolist() == ids[:total].tolist() and packed.offsets.tolist() == offsets.tolist()
        assert legal.sample(mask, torch.from_numpy(seeds)).tolist() == pool.sample_legal_actions_uniform(seeds).tolist()
        assert np.array_equal(legal.to_words(mask).numpy().view(np.uint64).ravel(), pool.action_mask_bits_batch())
    mask = env.situation()["legal_mask"]
    for _ in range(50):  # The engine names its first legal action only by playing it.
        ours = legal.first(mask)
        pool.step_first_legal_into(first, out)
        assert ours.tolist() == first.tolist()
        pool.reset_done_into(out.terminated | out.truncated, out)
        mask = torch.tensor(out.masks).bool()


def test_later_pages_describe_their_own_options():
    env, mended, taken, stale = make(48, **DECKS), 0, 0, set()
    pool, generator = pool_of(env), torch.Generator().manual_seed(0)
    for _ in range(260):
        obs, actions, found = env.observe(), env.sample_actions(generator), env.legal_actions()
        actions[env.situation()["legal_mask"][:, NEXT_PAGE]] = NEXT_PAGE
        expected, raw = [], engine_context(env)
        for row in (obs[:, 14] > 0).nonzero()[:, 0].tolist():
            span, seat = slice(*found.offsets[row : row + 2]), int(obs[row, 3])
            view, cards = weiss_sim.human_decision_view(pool, row), found.context[span]
            listed = cards[cards[:, 6] == WAITING_ROOM, 7:9].tolist()
            waiting = zone_of(view, seat, "waiting_room")
            if any(at >= len(waiting) for at, _ in listed):  # A refresh emptied it after the engine had listed them.
                stale.add(row)
                continue
            mended += not torch.equal(found.context[span], raw[span])
            for action, context in zip(found.ids[span].tolist(), found.context[span].tolist(), strict=True):
                if context[6] == WAITING_ROOM:
                    assert waiting[context[7]] == context[8]
                    if action == actions[row]:
                        assert f"({context[8]})" in env.describe_action(action, row)
                        expected.append((row, seat, waiting, context[7]))
        env.step(actions)
        for row, seat, waiting, index in expected:  # The card that was described is the one that left.
            after = zone_of(weiss_sim.human_decision_view(pool, row), seat, "waiting_room")
            if after != waiting and len(after) >= len(waiting) - 1:
                assert after[: len(waiting) - 1] == waiting[:index] + waiting[index + 1 :]
                taken += 1
    assert len(stale) <= 2
    assert mended > 10 and taken > 5


def test_mended_rows_use_the_engines_codes():
    env, zones = make(8, **DECKS), set()
    for _ in play(env, 300):
        obs, found = env.observe(), env.legal_actions()
        for row in (obs[:, 14] == 0).nonzero()[:, 0].tolist():
            menu = weiss_sim.human_decision_view(pool_of(env), row)["legal_actions"]
            for action, context in zip(menu, found.context[found.offsets[row] :].tolist(), strict=False):
                if context[0] == CHOOSE:
                    assert option_columns(action, 0) == context[6:]
                    zones.add(context[6])
    assert zones >= {0, 1, DECK_TOP, WAITING_ROOM}


def test_options_in_the_choosers_own_deck_are_hidden():
    env, open_env, hidden = make(16), make(16, see_own_deck=True), 0
    for _ in range(200):
        found, raw = env.legal_actions(), engine_context(env)
        rows = torch.repeat_interleave(found.offsets.diff())
        first_page = env.observe()[rows, 14] <= 0
        face_down = (found.context[:, 6] == DECK_TOP) | (found.context[:, 6] == STOCK)
        assert (found.context[face_down, 7:] == -1).all()
        assert torch.equal(found.context[first_page & ~face_down], raw[first_page & ~face_down])
        assert torch.equal(open_env.legal_actions().context[first_page], raw[first_page])
        for at in (face_down & (raw[:, 8] > 0)).nonzero()[:1, 0].tolist():
            assert env.describe_action(found.ids[at], int(rows[at])).endswith(": a card in the deck top")
            hidden += 1
        actions = env.sample_actions()
        env.step(actions), open_env.step(actions)
    assert hidden > 10


def test_a_finished_game_never_spoils_a_pick():
    env, ends = make(8), 0
    for _ in range(300):
        picks = [env.sample_actions(), *map(env.scripted_actions, env.scripted_players)]
        assert env.situation()["legal_mask"].gather(1, torch.stack(picks, 1)).all()
        ends += int(env.step(picks[2]).terminated.sum())
    assert ends


def test_the_uniform_player_mixes_its_seeds():
    env = make(240)  # Every row has six legal actions, so these seeds would all pick the first.
    picks = env.scripted_actions("uniform", seeds=6 * torch.arange(240))
    assert torch.bincount(picks, minlength=6).min() > 20


def test_columns_have_exact_sizes_and_one_set_of_dtypes():
    env = make(256)
    for _ in play(env, 30):
        earlier = env.legal_actions()
    kept = earlier.context.clone()
    env.reset(seed=1)
    tracemalloc.start()
    found = env.legal_actions()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 256 * ACTIONS * 15 * 4 / 20 and torch.equal(earlier.context, kept)
    assert (found.metadata.shape, found.context.shape) == ((256 * 6, 4), (256 * 6, 15))
    assert [x.dtype for x in found] == [torch.int64, torch.int64, torch.int32, torch.int32]
    assert env.sample_actions().dtype == env.scripted_actions("base").dtype == torch.int64
    for action, metadata in zip(earlier.ids.tolist(), earlier.metadata.tolist(), strict=True):
        meaning = weiss_sim.decode_factorized_action_id(action)
        assert metadata[1:] == [-1 if meaning[key] is None else meaning[key] for key in ("arg0", "arg1", "arg2")]


@pytest.mark.parametrize("profile", ["base", "aggressive", "control"])
def test_profiles_beat_uniform_play(profile):
    env, generator, results = make(32), torch.Generator().manual_seed(0), []
    seats = torch.arange(32) % 2
    while len(results) < 40:
        actions, turn = env.sample_actions(generator), env.situation()["player"] == seats
        actions[turn] = env.scripted_actions(profile, turn)
        assert torch.equal(actions[turn], env.scripted_actions(profile)[turn])
        step = env.step(actions)
        results += step.reward[torch.arange(32), seats][step.terminated].tolist()
    assert results.count(1) > 0.85 * len(results)


def test_profiles_differ_and_check_their_arguments():
    env, differ = make(8), 0
    for _ in play(env, 100):
        differ += not torch.equal(env.scripted_actions("aggressive"), env.scripted_actions("control"))
        assert torch.equal(env.scripted_actions("base", [5, 1, 5]), env.scripted_actions("base")[[5, 1, 5]])
    assert differ
    with pytest.raises(ValueError, match="no player 'timid'; it has: uniform, base, aggressive, control"):
        env.scripted_actions("timid")
    with pytest.raises(ValueError, match="row 8 is out of range"):
        env.scripted_actions("base", [8])


@pytest.mark.parametrize("bad", [FIRST_OPTION, ACTIONS, -1, 2**32])
def test_an_illegal_action_changes_nothing(bad):
    env = make(3)
    before = pool_of(env).state_fingerprint_batch()
    with pytest.raises(BadAction, match="row 2"):
        env.step(torch.tensor([0, 1, bad]))
    assert np.array_equal(pool_of(env).state_fingerprint_batch(), before)
    env.step(torch.tensor([0, 1, 2]))


def test_an_engine_error_is_raised_and_a_seeded_reset_recovers():
    env = make(3)
    start = env.observe()
    env._backend.latest[1][1, FIRST_OPTION] = True  # Lets an illegal action through to the engine.
    with pytest.raises(RuntimeError, match="failed in row 1"):
        env.step(torch.tensor([0, FIRST_OPTION, 0]))
    with pytest.raises(RuntimeError, match="failed part-way"):
        env.step(torch.tensor([0, 0, 0]))
    assert torch.equal(env.reset(seed=0)[0], start)
    env.step(torch.tensor([0, 0, 0]))


@pytest.mark.skipif(weiss_sim.__version__ != "1.2.0", reason="the stall is known only in weiss-sim 1.2.0")
def test_a_game_that_stalls_is_an_error():
    env = make(64, deck=DECKS["opponent_deck"], curriculum={"enable_priority_windows": True})
    with pytest.raises(RuntimeError, match="with no move"):
        list(play(env, 300))


def test_words_and_pictures_leave_the_game_alone():
    env = make(2)
    card, before = int(env.observe()[1, HAND][0]), pool_of(env).state_fingerprint_batch()
    assert weiss_sim.cards.get(card).name in env.describe_action(1, row=1)
    assert env.describe_action(473) == "Attack, slot 0, attack type side (not legal now)"
    assert len({env.describe_action(action) for action in range(0, ACTIONS, 7)}) == len(range(0, ACTIONS, 7))
    captions = env.picture(1).captions
    assert "Mulligan" in captions[0] and str(card) in captions[-1]
    env.legal_actions(), env.scripted_actions("base")
    assert np.array_equal(pool_of(env).state_fingerprint_batch(), before)
    with pytest.raises(RuntimeError, match="keeps it to itself"):
        env.state_dict()


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"decks": 1}, TypeError, "no parameter 'decks'; it has: .*opponent_deck"),
        ({"deck": "mine"}, ValueError, "unknown preset 'mine'; it has: .*starter_deck"),
        ({"num_threads": 0}, ValueError, "num_threads must be at least 1"),
        ({"curriculum": {"easy": True}}, ValueError, "easy"),
    ],
)
def test_bad_settings(params, error, message):
    with pytest.raises(error, match=message):
        simulacrum.make("weiss", **params)
