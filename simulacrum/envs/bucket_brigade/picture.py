"""The ring of houses, with each agent beside the house that it last chose."""

import math
from collections import Counter
from typing import Any

from simulacrum.rules.canvas import BACKGROUND, BLUE, FAINT, GREEN, INK, ORANGE, RED, YELLOW, Canvas

_RESTING = "#8b93a1"


def paint(canvas: Canvas, state: dict[str, Any]) -> None:
    houses = state["houses"].tolist()
    size = min(0.15, 2.3 / len(houses))

    def around(house: float, radius: float) -> tuple[float, float]:
        angle = math.tau * house / len(houses)
        return radius * math.sin(angle), radius * math.cos(angle)

    canvas.window(-1.3, -1.3, 1.3, 1.3)
    canvas.line([around(at / 64 * len(houses), 1) for at in range(65)], 0.015, FAINT)
    for house, kind in enumerate(houses):
        x, y = around(house, 1)
        roof = (1.4, 1.4, 0.1)[kind]
        outline = [(-1, -1), (1, -1), (1, 0.4), (0, roof), (-1, 0.4)]
        canvas.polygon([(x + size * dx, y + size * dy) for dx, dy in outline], (GREEN, RED, FAINT)[kind])
        if kind == 1:
            flames = [(-1, 0.4), (-0.8, 1.5), (-0.35, 0.9), (0, 1.9), (0.35, 0.9), (0.8, 1.5), (1, 0.4)]
            canvas.polygon([(x + size * dx, y + size * dy) for dx, dy in flames], ORANGE)
        if len(houses) <= 24:
            canvas.label((x, y - 0.3 * size), str(house), INK if kind else BACKGROUND)

    # In the signalling step of two, the signals shown are tonight's.
    signals = state["round1"] if state["phase"] else state["last_actions"][:, 2]
    crowd: Counter[int] = Counter()
    for agent, ((house, works, _), signal) in enumerate(zip(state["last_actions"].tolist(), signals, strict=True)):
        place = around(house + crowd[house] // 4 * 0.5, 0.68 - 0.2 * (crowd[house] % 4))
        crowd[house] += 1
        if signal:
            canvas.disc(place, 0.105, YELLOW)
        canvas.disc(place, 0.075, BLUE if works else _RESTING)
        canvas.label(place, chr(ord("A") + agent % 26), BACKGROUND)
    canvas.caption(
        f"night {state['night']}: {houses.count(0)} safe, {houses.count(1)} burning, {houses.count(2)} ruined"
    )
    canvas.caption("blue works, grey rests; a yellow ring signals work")
