"""Forager's whole step as one hand-written Triton kernel, and the yardstick for generated ones.

Each block of rows has these planes, one word a row in each:

| hot32 | the agent (x, y, living berries and t: one word if they fit, else three), the energy, the berries |
| hot64 | the gust draw's hash up to and including the key, which is all that a step needs of the key |
| cold64 | the seed and the episode number, touched only at a reset |
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import triton
import triton.language as tl

from simulacrum import rng
from simulacrum.envs.forager import Forager
from simulacrum.envs.forager import Slot as Draw
from simulacrum.fuser.ir.nodes import INT64, Cell
from simulacrum.fuser.passes.layout import BitField, StateLayout
from simulacrum.fuser.passes.rewrites import reciprocal_parts
from simulacrum.math.primitives import signed
from simulacrum.rules.game import Game

from .gpu.definition import GpuTuning, KernelDefinition
from .gpu.triton_parts import (
    NOWHERE,
    list_finished,
    listed_lanes,
    load_column,
    mix,
    report_bad_action,
    rows_of_block,
    store_column,
    store_rows,
    store_strided,
)

MAX_BERRIES = 16
MAX_KINDS = 8
WORD_BITS = 31  # The sign bit stays clear, so shifts need no care.
KEY_PREFIX = tl.constexpr(signed(rng.key_prefix()))


@dataclass(frozen=True)
class Constants:
    """Floats are given as their bits: Triton would round a literal to float32, or drop a zero's sign."""

    block: int
    reset_lanes: int
    store_run: int
    grid: int
    berries: int
    kinds: int
    step_limit: int
    max_steps: int  # Zero for none.
    gust_below: int  # A draw's top 53 bits are compared with this.
    gains: tuple[int, ...]
    start_energy: int
    step_cost: int
    reward_scale: int
    reward_step: int
    side_bits: int
    berry_bits: int
    berries_per_word: int
    agent_words: int
    planes: int
    # The observation's divisors. Where a head is not zero, x * head + x * tail is exactly x / divisor.
    divisors: tuple[int, ...]
    heads: tuple[float, ...]
    tails: tuple[float, ...]
    prefixes: tuple[int, ...]  # Of each draw's hash, at slot * berries + index.


def define(game: Game, tuning: GpuTuning) -> KernelDefinition | None:
    """None if the settings do not fit this kernel's packing."""
    rules = game.build(1)
    assert isinstance(rules, Forager)
    berries, kinds = rules.num_berries, len(rules.gains)
    side_bits, kind_bits = (rules.grid - 1).bit_length(), max(1, (kinds - 1).bit_length())
    last_t = min(rules.step_limit, game.max_steps or rules.step_limit)
    berry_bits, t_bits = 2 * side_bits + kind_bits, last_t.bit_length()
    if rules.see_berries:
        return None
    if berries > MAX_BERRIES or kinds > MAX_KINDS or max(berry_bits, rules.step_limit.bit_length()) > WORD_BITS:
        return None

    layout = StateLayout(tuning.block)

    def place(cell: Cell, slot: BitField, count: int) -> None:
        layout.slots[cell], layout.limits[cell] = slot, (0, count - 1)

    one_word = 2 * side_bits + berries + t_bits <= WORD_BITS
    agent = [layout.new_word("hot", 32) for _ in range(1 if one_word else 3)]
    alive_shift, t_shift = (2 * side_bits, 2 * side_bits + berries) if one_word else (0, 0)
    for axis in range(2):
        place(Cell("pos", axis), BitField(agent[0], axis * side_bits, side_bits), rules.grid)
    place(Cell("t", 0), BitField(agent[-1], t_shift, t_bits), last_t)
    layout.slots[Cell("energy", 0)] = BitField(layout.new_word("hot", 32), 0, 32, signed=True)
    per_word = 32 // berry_bits
    words = [layout.new_word("hot", 32) for _ in range(0, berries, per_word)]
    for k in range(berries):
        word, shift = words[k // per_word], k % per_word * berry_bits
        for axis in range(2):
            place(Cell("berries", 2 * k + axis), BitField(word, shift + axis * side_bits, side_bits), rules.grid)
        place(Cell("kinds", k), BitField(word, shift + 2 * side_bits, kind_bits), kinds)
        place(Cell("alive", k), BitField(agent[len(agent) // 2], alive_shift + k, 1), 2)
    layout.new_word("hot", 64)
    for field in ("seeds", "episodes"):
        layout.slots[Cell(field, 0)] = BitField(layout.new_word("cold", 64), 0, 64, signed=True)
        layout.limits[Cell(field, 0)] = INT64

    layout.traffic = 4 * layout.banks["hot32"].planes + 8 + 4 * (len(agent) + 1)

    divisors = (rules.grid - 1, berries, rules.step_limit)
    parts = [(*reciprocal_parts(float(np.float32(d)), (0, d), "f32"), 0.0, 0.0) for d in divisors]
    constants = Constants(
        block=tuning.block,
        reset_lanes=tuning.reset_lanes,
        store_run=tuning.store_run,
        grid=rules.grid,
        berries=berries,
        kinds=kinds,
        step_limit=rules.step_limit,
        max_steps=last_t if last_t == game.max_steps else 0,
        gust_below=math.ceil(rules.gust_chance * 2**53),
        gains=tuple(np.array(rules.gains, np.float64).view(np.int64).tolist()),
        start_energy=int(np.float32(rules.start_energy).view(np.int32)),
        step_cost=int(np.float32(rules.step_cost).view(np.int32)),
        reward_scale=int(np.float64(rules.reward_scale).view(np.int64)),
        reward_step=int(np.float64(rules.reward_step).view(np.int64)),
        side_bits=side_bits,
        berry_bits=berry_bits,
        berries_per_word=per_word,
        agent_words=len(agent),
        planes=layout.banks["hot32"].planes,
        divisors=divisors,
        heads=tuple(pair[0] for pair in parts),
        tails=tuple(pair[1] for pair in parts),
        prefixes=tuple(signed(rng.draw_prefix(slot, index)) for slot in Draw for index in range(berries)),
    )
    functions = {"step": step, "reset": reset, "refresh": refresh}
    return KernelDefinition(Path(__file__).read_text("utf-8"), lambda: functions, layout, tuning, (constants,))


AGENT_X, AGENT_Y, BERRY_X, BERRY_Y, BERRY_KIND, GUST = (tl.constexpr(int(slot)) for slot in Draw)
OF_GRID, OF_BERRIES, OF_STEP_LIMIT = map(tl.constexpr, range(3))


@triton.jit
def float32(BITS: tl.constexpr):
    return tl.full([], BITS, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def float64(BITS: tl.constexpr):
    return tl.full([], BITS, tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def fraction(count, OF: tl.constexpr, C: tl.constexpr):
    x = count.to(tl.float32)
    if C.heads[OF] == 0:
        result = tl.div_rn(x, tl.full([], C.divisors[OF], tl.int32).to(tl.float32))
    else:
        result = x * C.heads[OF] + x * C.tails[OF]
    return result


@triton.jit
def observe(x, y, alive, t, energy, C: tl.constexpr):
    living = alive & 1
    for k in tl.static_range(1, tl.constexpr(C.berries)):
        living += (alive >> k) & 1
    return (
        fraction(x, OF_GRID, C),
        fraction(y, OF_GRID, C),
        energy,
        fraction(living, OF_BERRIES, C),
        fraction(t, OF_STEP_LIMIT, C),
    )


@triton.jit
def load_agent(words, C: tl.constexpr):
    place = tl.load(words)
    if C.agent_words == 1:
        alive = (place >> (2 * C.side_bits)) & ((1 << C.berries) - 1)
        t = place >> (2 * C.side_bits + C.berries)
    else:
        alive = tl.load(words + C.block)
        t = tl.load(words + 2 * C.block)
    energy = tl.load(words + C.agent_words * C.block).to(tl.float32, bitcast=True)
    side = (1 << C.side_bits) - 1
    return place & side, (place >> C.side_bits) & side, alive, t, energy


@triton.jit
def store_agent(words, agent, live, C: tl.constexpr):
    x, y, alive, t, energy = agent
    place = x | (y << C.side_bits)
    if C.agent_words == 1:
        tl.store(words, place | (alive << (2 * C.side_bits)) | (t << (2 * C.side_bits + C.berries)), mask=live)
    else:
        tl.store(words, place, mask=live)
        tl.store(words + C.block, alive, mask=live)
        tl.store(words + 2 * C.block, t, mask=live)
    tl.store(words + C.agent_words * C.block, energy.to(tl.int32, bitcast=True), mask=live)


@triton.jit
def stream(key, SLOT: tl.constexpr, INDEX: tl.constexpr, C: tl.constexpr):
    return mix(key ^ C.prefixes[SLOT * C.berries + INDEX])


@triton.jit
def draw_at_reset(key, SLOT: tl.constexpr, INDEX: tl.constexpr, N: tl.constexpr, C: tl.constexpr):
    bits = mix(stream(key, SLOT, INDEX, C)).to(tl.uint64, bitcast=True)
    return ((bits >> 1) % N).to(tl.int32)


@triton.jit
def episode_key(seed, episode):
    return mix(mix(seed ^ KEY_PREFIX) ^ episode)


@triton.jit
def restart_listed(OBS, memory, total, C: tl.constexpr):
    """Only finished rows pay for the draws. It loops because many rows can reach the step limit together."""
    WORDS, GUSTS, EPISODES, FINISHED = memory
    at = 0
    while at < total:
        i, live = listed_lanes(FINISHED, at, total, C.reset_lanes)
        episode = tl.load(EPISODES + C.block + i, mask=live, other=0) + 1
        key = episode_key(tl.load(EPISODES + i, mask=live, other=0), episode)
        tl.debug_barrier()  # Several warps may load a word that one of them is about to overwrite.
        tl.store(EPISODES + C.block + i, episode, mask=live)
        tl.store(GUSTS + i, stream(key, GUST, 0, C), mask=live)

        zero = tl.zeros_like(i)
        word = zero
        for k in tl.static_range(tl.constexpr(C.berries)):
            berry = draw_at_reset(key, BERRY_X, k, C.grid, C)
            berry |= draw_at_reset(key, BERRY_Y, k, C.grid, C) << C.side_bits
            berry |= draw_at_reset(key, BERRY_KIND, k, C.kinds, C) << (2 * C.side_bits)
            word |= berry << (k % C.berries_per_word * C.berry_bits)
            if (k + 1) % C.berries_per_word == 0 or k + 1 == C.berries:
                tl.store(WORDS + (C.agent_words + 1 + k // C.berries_per_word) * C.block + i, word, mask=live)
                word = zero

        x, y = draw_at_reset(key, AGENT_X, 0, C.grid, C), draw_at_reset(key, AGENT_Y, 0, C.grid, C)
        alive, energy = zero + ((1 << C.berries) - 1), (zero + C.start_energy).to(tl.float32, bitcast=True)
        store_agent(WORDS + i, (x, y, alive, zero, energy), live, C)
        store_strided(OBS + 5 * i, observe(x, y, alive, zero, energy, C), live)
        at += C.reset_lanes


@triton.jit
def eat_berries(words, place, alive, C: tl.constexpr):
    gained = tl.zeros(place.shape, tl.float64)
    for k in tl.static_range(tl.constexpr(C.berries)):
        if k % C.berries_per_word == 0:
            word = tl.load(words + (C.agent_words + 1 + k // C.berries_per_word) * C.block)
        berry = word >> (k % C.berries_per_word * C.berry_bits)
        eaten = ((berry ^ place) & ((1 << (2 * C.side_bits)) - 1) == 0) & (alive & (1 << k) != 0)
        kind = berry & ((1 << C.berry_bits) - (1 << (2 * C.side_bits)))
        gain = tl.broadcast_to(float64(C.gains[0]), place.shape)
        for other in tl.static_range(1, tl.constexpr(C.kinds)):
            gain = tl.where(kind == other << (2 * C.side_bits), float64(C.gains[other]), gain)
        gained = tl.where(eaten, gained + gain, gained)
        alive = tl.where(eaten, alive ^ (1 << k), alive)
    return alive, gained


@triton.jit(do_not_specialize=["n"])
def step(
    ACTIONS, OBS, REWARD, TERMINATED, TRUNCATED, FINAL_OBS, WORDS, GUSTS, EPISODES, FINISHED, FAULTS, ALARM,
    n: tl.int64, C: tl.constexpr,
):  # fmt: skip
    first, count = rows_of_block(n, C.block)
    i = tl.arange(0, C.block)
    WORDS += first * C.planes
    action = load_column(ACTIONS + first, count, C.block, C.store_run).to(tl.int64)
    bad = (action < 0) | (action > 3)
    good = (i < count) & ~bad
    old_x, old_y, old_alive, old_t, old_energy = load_agent(WORDS + i, C)

    # The four moves are in clockwise order, so a gust is a step to the next one.
    gust = (mix(tl.load(GUSTS + first + i) ^ old_t).to(tl.uint64, bitcast=True) >> 11) < C.gust_below
    heading = action.to(tl.int32) + gust.to(tl.int32)
    stride = tl.where(good, 1 - (heading & 2), 0)
    sideways = heading & 1 != 0
    x = tl.minimum(tl.maximum(old_x + tl.where(sideways, stride, 0), 0), C.grid - 1)
    y = tl.minimum(tl.maximum(old_y + tl.where(sideways, 0, stride), 0), C.grid - 1)

    alive, gained = eat_berries(WORDS + i, x | (y << C.side_bits), old_alive, C)
    alive = tl.where(good, alive, old_alive)
    energy = tl.where(good, (old_energy - float32(C.step_cost)) + gained.to(tl.float32), old_energy)
    t = old_t + good.to(tl.int32)
    reward = tl.where(good, float64(C.reward_scale) * gained + float64(C.reward_step), float64(0))
    terminated = good & ((alive == 0) | (energy <= 0) | (t == C.step_limit))
    truncated = good & (t == C.max_steps)

    tl.debug_barrier()  # Several warps may load a word that one of them is about to overwrite.
    store_agent(WORDS + i, (x, y, alive, t, energy), None, C)
    store_column(REWARD + first, reward, count, C.block, C.store_run)
    store_column(TERMINATED + first, terminated, count, C.block, C.store_run)
    store_column(TRUNCATED + first, truncated, count, C.block, C.store_run)
    columns = observe(x, y, alive, t, energy, C)
    store_rows((OBS + 5 * first, FINAL_OBS + 5 * first), columns, count, C.block, C.store_run)

    total, troubled = list_finished(FINISHED + first, terminated | truncated, bad, C.block)
    if troubled:
        report_bad_action(FAULTS, ALARM, ACTIONS + first, first, tl.where(bad, i, NOWHERE), 1)
    restart_listed(OBS + 5 * first, (WORDS, GUSTS + first, EPISODES + 2 * first, FINISHED + first), total, C)


@triton.jit(do_not_specialize=["n"])
def reset(MASK, OBS, WORDS, GUSTS, EPISODES, FINISHED, FAULTS, ALARM, n: tl.int64, C: tl.constexpr):
    first, count = rows_of_block(n, C.block)
    WORDS += first * C.planes
    x, y, alive, t, energy = load_agent(WORDS + tl.arange(0, C.block), C)
    store_rows((OBS + 5 * first,), observe(x, y, alive, t, energy, C), count, C.block, C.store_run)
    chosen = load_column(MASK + first, count, C.block, C.store_run) != 0
    total, _ = list_finished(FINISHED + first, chosen, chosen, C.block)
    restart_listed(OBS + 5 * first, (WORDS, GUSTS + first, EPISODES + 2 * first, FINISHED + first), total, C)


@triton.jit(do_not_specialize=["n"])
def refresh(WORDS, GUSTS, EPISODES, FINISHED, FAULTS, ALARM, n: tl.int64, C: tl.constexpr):
    first, _ = rows_of_block(n, C.block)
    i = tl.arange(0, C.block)
    key = episode_key(tl.load(EPISODES + 2 * first + i), tl.load(EPISODES + 2 * first + C.block + i))
    tl.store(GUSTS + first + i, stream(key, GUST, 0, C))
