"""Games as users write them. Those in USER_GAMES were written from the docs alone, and are fused unchanged."""

from simulacrum.envs.forager import Forager

from .keys_and_doors import KeysAndDoors
from .lander import Lander
from .merge import Merge
from .snake import Snake
from .tag import Tag

USER_GAMES = (KeysAndDoors, Lander, Merge, Snake, Tag)


class GeneratedForager(Forager):
    """A subclass has no hand-written kernel."""
