"""Our envs behind other libraries' APIs: `gymnasium`, `sb3`, `pettingzoo` and `torchrl`, each importing its library.

Start with `gymnasium.py`. All but TorchRL's client work in NumPy and are built on `batch.py`, which handles seeds, the
ends of episodes and illegal actions. Under that, `host.py` converts between arrays and tensors, and `holding.py` keeps
rows out of a step. `ids.py` registers the Gymnasium ids.
"""

from simulacrum.clients.ids import register

__all__ = ["register"]
