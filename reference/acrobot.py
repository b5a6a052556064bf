"""The scalar reference of acrobot, written from `docs/games/acrobot.md`."""

from dataclasses import dataclass
from math import pi
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulacrum import ReferenceEnv, math, rng

SLOT_START = 0

TORQUES = (np.float32(-1), np.float32(0), np.float32(1))
W1_LIMIT = np.float32(4 * pi)
W2_LIMIT = np.float32(9 * pi)
HALF = np.float32(0.5)
TWO = np.float32(2)


@dataclass(frozen=True)
class AcrobotState:
    angles: tuple[np.float32, np.float32]
    speeds: tuple[np.float32, np.float32]
    t: int


def wrap(a: np.float32) -> np.float32:
    return a - (np.rint(a * np.float32(1 / (2 * pi))) * np.float32(2 * pi))


class AcrobotReference(ReferenceEnv):
    """Swing the tip of a two-link chain above a line, by turning only the joint between the links."""

    state: AcrobotState
    max_steps = 500

    def __init__(self, *, gravity: float = 9.8) -> None:
        # It appears only in the spec's square brackets, which are worked out in float64.
        self.gravity = float(gravity)

    def reset(self, seed: int, episode: int = 0) -> AcrobotState:
        self.seed_episode(seed, episode)
        values = []
        for k in range(4):
            u = rng.draw_uniform32(self.key, 0, SLOT_START, index=k)
            values.append((u - HALF) * np.float32(0.2))

        a1, a2, w1, w2 = values
        self.state = AcrobotState(angles=(a1, a2), speeds=(w1, w2), t=0)
        return self.state

    def slope(self, y: list[np.float32], torque: np.float32) -> list[np.float32]:
        a1, a2, w1, w2 = y
        d1 = math.cos(a2) + np.float32(3.5)
        d2 = (HALF * math.cos(a2)) + np.float32(1.25)
        phi2 = np.float32(0.5 * self.gravity) * math.sin(a1 + a2)
        phi1 = ((np.float32(1.5 * self.gravity) * math.sin(a1)) - (((HALF * w2) + w1) * (w2 * math.sin(a2)))) + phi2
        ratio = d2 / d1
        acc2 = (((torque + (ratio * phi1)) - ((HALF * (w1 * w1)) * math.sin(a2))) - phi2) / (
            np.float32(1.25) - (ratio * d2)
        )
        acc1 = -(((d2 * acc2) + phi1) / d1)
        return [w1, w2, acc1, acc2]

    def step(self, action: int) -> tuple[AcrobotState, np.float32, bool, dict[str, Any]]:
        state = self.state
        torque = TORQUES[action]

        y = [*state.angles, *state.speeds]
        k1 = self.slope(y, torque)
        k2 = self.slope([y[i] + (np.float32(0.1) * k1[i]) for i in range(4)], torque)
        k3 = self.slope([y[i] + (np.float32(0.1) * k2[i]) for i in range(4)], torque)
        k4 = self.slope([y[i] + (np.float32(0.2) * k3[i]) for i in range(4)], torque)
        for i in range(4):
            y[i] = y[i] + (np.float32(0.2 / 6) * (((k1[i] + (TWO * k2[i])) + (TWO * k3[i])) + k4[i]))
        a1, a2, w1, w2 = y

        a1 = wrap(a1)
        a2 = wrap(a2)

        w1 = math.clamp(w1, -W1_LIMIT, W1_LIMIT)
        w2 = math.clamp(w2, -W2_LIMIT, W2_LIMIT)

        terminated = bool((-math.cos(a1)) - math.cos(a1 + a2) > 1)
        reward = np.float32(0) if terminated else np.float32(-1)

        self.state = AcrobotState(angles=(a1, a2), speeds=(w1, w2), t=state.t + 1)
        return self.state, reward, terminated, {}

    def observe(self, state: AcrobotState) -> NDArray[np.float32]:
        a1, a2 = state.angles
        w1, w2 = state.speeds
        return np.array([math.cos(a1), math.sin(a1), math.cos(a2), math.sin(a2), w1, w2], dtype=np.float32)

    def to_json(self, state: AcrobotState) -> dict[str, Any]:
        return {
            "angles": [float(angle) for angle in state.angles],
            "speeds": [float(speed) for speed in state.speeds],
            "t": state.t,
        }

    def from_json(self, obj: dict[str, Any]) -> AcrobotState:
        a1, a2 = obj["angles"]
        w1, w2 = obj["speeds"]
        return AcrobotState(
            angles=(np.float32(a1), np.float32(a2)),
            speeds=(np.float32(w1), np.float32(w2)),
            t=obj["t"],
        )
