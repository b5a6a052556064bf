import copy
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import simulacrum
from simulacrum import ReplayBuffer

from ..helpers import ROOT, assert_same


def numbered(first, n, device="cpu"):
    """Every field names its transition."""
    t = torch.arange(first, first + n, device=device)
    obs = (t[:, None, None] + torch.arange(6, device=device).view(2, 3)).transpose(1, 2)
    fields = dict(
        obs=obs.to(torch.bfloat16), action=t.to(torch.uint8), reward=t / 2, next_obs=(-obs).to(torch.bfloat16)
    )
    return fields | dict(terminated=t % 2 == 0, truncated=(t % 3 == 0).to(torch.int8))


def fields_of(batch, names=("obs", "action", "reward", "next_obs", "terminated", "truncated")):
    return {name: getattr(batch, name) for name in names}


def filled(capacity, sizes, device="cpu", **settings):
    buffer, total = ReplayBuffer(capacity, device, **settings), 0
    for n in sizes:
        buffer.add(**numbered(total, n, device))
        total += n
        assert len(buffer) == min(total, capacity)
    return buffer, total


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(("capacity", "sizes"), [(50, [7, 0, 7]), (50, [30, 30, 30, 1]), (5, [2, 13]), (1, [1, 1])])
def test_every_field_names_the_same_transition(capacity, sizes, prioritized, lanes_on):
    buffer, total = filled(capacity, sizes, lanes_on, prioritized=prioritized)
    everything, slots = numbered(0, total), [len(buffer) - 1, 0, 0, len(buffer) // 2]
    for batch in (buffer.sample(40), buffer[slots]):
        t = batch.action.long().cpu()
        assert (
            (t >= total - capacity).all() and (t % capacity == batch.indices.cpu()).all() and (batch.weights == 1).all()
        )
        assert_same(fields_of(batch), {name: x[t] for name, x in everything.items()})
    assert batch.indices.tolist() == slots


def test_uniform_draws_are_even_seeded_and_kept():
    (one, _), (twin, _), (other, _) = (filled(10, [7], seed=seed) for seed in (1, 1, 2))
    first, state = one.sample(70_000), torch.get_rng_state()
    kept = first.indices.clone()
    assert (torch.bincount(kept) - 10_000).abs().max() < 400
    assert_same(twin.sample(70_000).indices, kept)
    assert all((x.sample(70_000).indices != kept).any() for x in (one, one, other))
    assert_same([first.indices, torch.get_rng_state()], [kept, state])


def test_dicts_and_more_fields():
    buffer, t = ReplayBuffer(9), torch.arange(4)
    obs = {"b": t.double(), "a": t[:, None].expand(4, 3).numpy()}
    buffer.add(obs, t, t, dict(reversed(obs.items())), t > 9, t > 9, env_id=-t, empty=t.new_zeros(4, 0))
    batch = buffer[[2]]
    assert (batch.obs["a"].tolist(), batch.next_obs["b"].tolist(), batch.env_id.tolist()) == ([[2, 2, 2]], [2], [-2])


class TestPriorities:
    def test_check_values(self, lanes_on):
        buffer, _ = filled(4, [4], lanes_on, prioritized=True, alpha=1, beta=1)
        buffer.update_priorities(torch.arange(4), torch.tensor([1.0, -2.0, 4.0, 1.0]))
        batch = buffer.sample(2000)
        torch.testing.assert_close(batch.weights.cpu(), torch.tensor([1, 0.5, 0.25, 1])[batch.indices.cpu()])
        torch.testing.assert_close(
            torch.bincount(batch.indices.cpu()) / 2000, torch.tensor([1, 2, 4, 1]) / 8, rtol=0, atol=0.04
        )

    def test_against_plain_lists(self):
        buffer, masses, total = ReplayBuffer(700, prioritized=True, alpha=0.5, beta=0.4, beta_updates=40), {}, 0
        generator = torch.Generator().manual_seed(0)
        for n in [1, 90, 333, 7, 600, 64, 65] * 3:
            buffer.add(**numbered(total, n))
            masses |= dict.fromkeys(((total + at) % 700 for at in range(n)), max(masses.values(), default=1.0))
            total += n
            slots = torch.randint(len(buffer), (n,), generator=generator)
            errors = 10 ** (6 * torch.rand(n, generator=generator).double() - 3)
            buffer.update_priorities(slots, errors)
            masses |= {slot: (error + 1e-8) ** 0.5 for slot, error in zip(slots.tolist(), errors.tolist(), strict=True)}
            listed, batch = torch.tensor([masses[at] for at in range(len(buffer))]), buffer.sample(20_000)
            torch.testing.assert_close(batch.weights, (listed[batch.indices] / listed.min()) ** -buffer.beta)
            drawn = torch.bincount(batch.indices, minlength=len(listed)).cumsum(0) / 20_000
            assert (drawn - listed.cumsum(0) / listed.sum()).abs().max() < 0.02
        assert buffer.beta == pytest.approx(0.4 + 0.6 * 21 / 40)

    def test_sums_do_not_drift(self):
        buffer, _ = filled(100, [100], prioritized=True, alpha=1, normalize="batch")
        for size in (1e30, 1e-3):
            buffer.update_priorities(torch.arange(100), torch.full((100,), size))
        batch = buffer.sample(5000)
        assert len(Counter(batch.indices.tolist())) == 100 and (batch.weights == 1).all()


def test_n_step_returns_stop_at_episode_ends(lanes_on):
    """One stream terminates, one is truncated, and one is reset with no flag. The oldest step is overwritten."""
    buffer = ReplayBuffer(15, lanes_on, n_step=3, gamma=0.5)
    for t in range(6):
        obs = torch.tensor([t, 100 + t, 200 + t + 50 * (t > 3)])
        flags = (torch.tensor(x) for x in ([t == 2, False, False], [False, t == 1, False]))
        buffer.add(obs, obs, torch.full((3,), 2**t), obs + 1, *flags, next_mask=obs + 1)
    batch = buffer[[(3 * t + stream) % 15 for stream in range(3) for t in range(1, 6)]]
    lengths = [2, 1, 3, 2, 1, *[1, 3, 3, 2, 1], *[3, 2, 1, 2, 1]]
    assert batch.reward.tolist() == [2**t * n for t, n in zip([1, 2, 3, 4, 5] * 3, lengths, strict=True)]
    assert batch.discount.tolist() == [0.5**n for n in lengths]
    assert (batch.next_obs - batch.obs).tolist() == (batch.next_mask - batch.action).tolist() == lengths
    assert batch.terminated.nonzero()[:, 0].tolist() == [0, 1] and batch.truncated.nonzero()[:, 0].tolist() == [5]


def stacks(steps, n, length, newest_last=True, pad_with_zeros=True, still=False):
    """Episodes of `length` steps, staggered over the rows."""
    generator = torch.Generator().manual_seed(0)

    def frame():
        return torch.randint(1, 2 if still else 256, (n, 1, 3, 5), dtype=torch.uint8, generator=generator)

    def opening():
        first = frame()
        return torch.cat([*[first * (not pad_with_zeros)] * 3, first], 1)

    obs = opening()
    for t in range(steps):
        after, over = torch.cat([obs[:, 1:], frame()], 1), (t + torch.arange(n)) % length == length - 1
        pair = [x if newest_last else x.flip(1) for x in (obs, after)]
        yield dict(
            obs=pair[0],
            action=torch.full((n,), t),
            reward=torch.ones(n),
            next_obs=pair[1],
            terminated=over,
            truncated=over & False,
        )
        obs = torch.where(over[:, None, None, None], opening(), after)


def check_stacks(buffer, batches, every=1):
    added = []
    for at, batch in enumerate(batches):
        buffer.add(**batch)
        added.append(batch)
        if at % every == every - 1:
            everything = {name: torch.cat([x[name] for x in added]) for name in batch}
            serials = torch.arange(len(everything["obs"]))[-len(buffer) :]
            assert_same(
                fields_of(buffer[serials % buffer.capacity]), {name: x[serials] for name, x in everything.items()}
            )


class TestFrames:
    def test_on_every_target(self, lanes_on):
        check_stacks(ReplayBuffer(7, lanes_on, frame_stack=True), stacks(6, 2, 3), every=3)

    @pytest.mark.parametrize("length", [1, 2, 5, 10_000])
    @pytest.mark.parametrize("kind", [{}, dict(newest_last=False, pad_with_zeros=False), dict(still=True)])
    def test_stacks_come_back_exactly(self, length, kind):
        buffer = ReplayBuffer(1001, frame_stack=True)
        check_stacks(buffer, stacks(900, 3, length, **kind), every=100)
        assert length < 1000 or len(buffer._frames.pool) <= 1.05 * 1001

    def test_images_that_are_no_stacks_come_back_too(self):
        batches = [
            x | dict(obs=torch.randn(5, 4, 2), next_obs=torch.zeros(5, 4, 2) * torch.randn(5, 4, 2))
            for x in stacks(30, 5, 9)
        ]
        check_stacks(ReplayBuffer(23, frame_stack=True), batches)

    def test_adds_in_and_out_of_inference_mode(self):
        buffer, batches = ReplayBuffer(40, frame_stack=True), list(stacks(60, 2, 1))
        with torch.inference_mode():
            check_stacks(buffer, batches[:30], every=30)
        check_stacks(buffer, batches[:20] * 2, every=99)
        assert_same(buffer[torch.arange(100, 140) % 40].obs, torch.cat([x["obs"] for x in batches[:20]]))

    def test_a_batch_that_grows(self):
        check_stacks(ReplayBuffer(40, frame_stack=True), [*stacks(50, 1, 99), *stacks(20, 9, 99), *stacks(50, 2, 99)])

    @pytest.mark.parametrize("idle", range(30, 70, 4))
    def test_a_new_stream_revives_no_old_frame(self, idle):
        streams = {at: stacks(999, at + 1, 999) for at in (0, 1, 30)}
        buffer, added = ReplayBuffer(40, frame_stack=True), []
        for at in [0, *[1] * idle, 30, 0, *[1] * 39]:
            added.append({name: x[-1:] for name, x in next(streams[at]).items()})
            buffer.add(**added[-1], streams=[at])
        assert_same(buffer[torch.arange(len(added))[-40:] % 40].obs, torch.cat([x["obs"] for x in added[-40:]]))

    def test_a_new_stream_cuts_no_return(self):
        streams = [stacks(9, 1, 99) for _ in range(2)]
        buffer = ReplayBuffer(9, frame_stack=True, n_step=3, gamma=1)
        for at in (0, 1, 0, 0):
            buffer.add(**next(streams[at]), streams=[at])
        assert buffer[0].reward == 3

    def test_n_steps_span_stacks(self):
        buffer, batches = ReplayBuffer(500, frame_stack=True, n_step=3), list(stacks(300, 2, 1000, still=True))
        for batch in batches:
            buffer.add(**batch)
        sampled = buffer.sample(1000)
        assert_same(sampled.discount, (0.99 ** (300 - sampled.action).clamp(max=3).double()).float())

    def test_real_pong(self):
        pytest.importorskip("ale_py")
        env = simulacrum.make("atari", 2, game="pong", max_steps=170)
        agent, buffer, batches = torch.Generator().manual_seed(0), ReplayBuffer(900, frame_stack=True), []
        obs, _ = env.reset(seed=0)
        for _ in range(600):
            step = env.step(actions := env.sample_actions(agent))
            batches.append(
                dict(
                    zip(("reward", "terminated", "truncated"), step[1:4], strict=True),
                    obs=obs,
                    action=actions,
                    next_obs=step.info["final_obs"],
                )
            )
            obs = step.obs
        check_stacks(buffer, batches, every=300)
        assert sum(int(x["truncated"].sum()) for x in batches) == 6 and buffer.nbytes / 900 <= 7500


SETTINGS = [{}, dict(prioritized=True, n_step=2, frame_stack=True, seed=5)]


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_loaded_buffer_goes_on_as_the_saved_one(settings, tmp_path):
    buffer, batches = ReplayBuffer(31, **settings), list(stacks(30, 3, 7))
    for at, batch in enumerate(batches):
        if at in (0, 4, 17):
            buffer.save(tmp_path / "replay")
            twins = [ReplayBuffer.load(tmp_path / "replay"), copy.deepcopy(buffer)]
        samples = []
        for each in (buffer, *twins):
            each.add(**batch)
            samples.append(vars(each.sample(9)))
            if settings:
                each.update_priorities(samples[-1]["indices"], torch.arange(9.0))
        assert_same(samples[1:], samples[:1] * 2)
    (tmp_path / "replay").write_bytes((tmp_path / "replay").read_bytes()[:-3])
    with pytest.raises(ValueError, match="cut off"):
        ReplayBuffer.load(tmp_path / "replay")


def test_a_released_file_still_opens():
    """The file is of format version 1, and must never be made again."""
    buffer, batches = ReplayBuffer.load(ROOT / "tests/data/replay-1.safetensors"), list(stacks(30, 3, 7))
    assert len(buffer) == 31
    serials = torch.arange(59, 90)
    assert_same(buffer[serials % 31].obs, torch.cat([x["obs"] for x in batches])[serials])


@pytest.mark.parametrize("settings", SETTINGS)
def test_adding_and_sampling_never_read_the_device(settings):
    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    buffer, (first, *batches), seen = ReplayBuffer(5000, **settings), stacks(20, 3, 7), set()
    buffer.add(**first)
    with Operations():
        for batch in batches:
            buffer.add(**batch | {"obs": batch["obs"].mT.contiguous().mT}), buffer.sample(4)
    assert "clone" in seen and not seen & {"_local_scalar_dense", "nonzero", "equal"}


def test_refusals_change_nothing():
    with pytest.raises(ValueError, match="empty"):
        ReplayBuffer(3).sample(1)
    with pytest.raises(MemoryError, match="capacity of 1,000,000,000,000,000 needs at least"):
        ReplayBuffer(10**15)
    large = ReplayBuffer(10**7)
    with pytest.raises(MemoryError, match="needs at least"):
        large.add(**numbered(0, 1) | dict.fromkeys(("obs", "next_obs"), torch.zeros(1, 10**6)))
    large.add(**numbered(0, 1))

    buffer, _ = filled(8, [5], prioritized=True, n_step=2)
    before, good = copy.deepcopy(buffer.state()), numbered(5, 5)
    for message, call in {
        r"obs must be bfloat16\[N, 3, 2\]": lambda: buffer.add(**good | {"obs": good["obs"].mT}),
        "action must be uint8": lambda: buffer.add(**good | {"action": good["action"].long()}),
        "same number of rows": lambda: buffer.add(**good | {"terminated": good["terminated"][:1]}),
        "has the fields": lambda: buffer.add(**good, extra=good["reward"]),
        "must be a tensor or an array": lambda: buffer.add(**good | {"reward": None}),
        "must fit the capacity": lambda: buffer.add(**numbered(0, 9)),
        "named twice": lambda: buffer.add(**good, streams=[0, 1, 2, 3, 3]),
        "errors must be finite": lambda: buffer.update_priorities([0, 1], [1.0, float("nan")]),
        "row 5 is out of range": lambda: buffer.update_priorities([5], [1.0]),
        "at least 1": lambda: buffer.sample(0),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert buffer.state()[0] == before[0]
    assert_same(buffer.state()[1], before[1])
