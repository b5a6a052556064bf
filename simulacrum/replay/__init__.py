"""Experience replay on any device. Start with `buffer.py`, which has the `ReplayBuffer` that users hold.

`fields.py` checks a batch, `table.py` stores it, and `samples.py` reads transitions back. `priorities.py` is the sum
tree of prioritized replay, and `frames.py` stores each image of a frame stack once. Their kernels are in
`kernels/library/replay.py`.
"""

from simulacrum.replay.buffer import ReplayBuffer
from simulacrum.replay.samples import Transitions

__all__ = ["ReplayBuffer", "Transitions"]
