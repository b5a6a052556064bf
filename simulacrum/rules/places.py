"""Where the rules keep each tensor that `state_tensors` and `tunable_tensors` list."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from simulacrum.rules.batched import BatchedEnv
from simulacrum.rules.reachable import PLAIN_TYPES, attributes_of, is_game_object
from simulacrum.support.torch_internals import tree_leaves

EPISODE_FIELDS = ("seeds", "episodes", "t")

Key = str | int


class Place(NamedTuple):
    """An attribute of the rules, and then any keys or attributes that lead from it to the tensor."""

    attribute: str
    within: tuple[Key, ...] = ()

    def get(self, rules: BatchedEnv) -> Any:
        """None if the rules have not built it yet."""
        value = getattr(rules, self.attribute, None)
        for key in self.within:
            value = _member(value, key)
        return value

    def set(self, rules: BatchedEnv, tensor: Tensor) -> None:
        held = getattr(rules, self.attribute) if self.within else None
        setattr(rules, self.attribute, _with_member(held, self.within, tensor))

    def __str__(self) -> str:
        return ".".join(map(str, (self.attribute, *self.within)))


_EPISODE_PLACES = {name: Place(name) for name in EPISODE_FIELDS}


class Places(NamedTuple):
    """Each dict is by field name."""

    state: Mapping[str, Place] = _EPISODE_PLACES
    tunables: Mapping[str, Place] = {}
    listed: tuple[str, ...] = ()  # The keys that `state_tensors` gives.
    # Fields that stay in the rules' own tensors and are loaded by copying, so that views of them keep working.
    in_place: frozenset[str] = frozenset()

    def by_name(self) -> dict[str, Place]:
        return {**self.state, **self.tunables, "keys": Place("keys")}


def listed_by(rules: BatchedEnv, hook: str) -> dict[str, Tensor]:
    listed = getattr(rules, hook)()
    if not isinstance(listed, Mapping):
        raise TypeError(f"{hook}() must return a dict of tensors, got {type(listed).__name__}")
    for name, tensor in listed.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise TypeError(f"{hook}() must map names to tensors, but has {name!r}: {type(tensor).__name__}")
    return dict(listed)


def tunable_places(rules: BatchedEnv) -> dict[str, Place]:
    places = {}
    for name, tensor in listed_by(rules, "tunable_tensors").items():
        place = _place_of(rules, name, tensor)
        if place is None:
            raise TypeError(f"tunable_tensors() must give tensors that the rules hold, and {name!r} is a new one")
        places[name] = place
    return places


def state_places(rules: BatchedEnv) -> dict[str, Place]:
    """An entry that is computed, such as a cast or a slice, stands for the tensors that it is computed from."""
    with _Sources() as sources:
        listed = listed_by(rules, "state_tensors")
    places = dict(_EPISODE_PLACES)
    for name, tensor in listed.items():
        place = _place_of(rules, name, tensor, taken=places.values())
        found = {name: place} if place else _source_places(rules, sources.of(tensor))
        if not found:
            raise TypeError(
                f"state_tensors() must give tensors that the rules hold, and {name!r} comes from none with a row for "
                "each instance. If it is a view of a tensor of another shape, keep the view as an attribute"
            )
        for field, place in found.items():
            if place not in places.values() and place != Place("keys"):  # Keys follow from the seed and the episode.
                places[f"self.{place}" if field in places or field == "keys" else field] = place
    return places


def _source_places(rules: BatchedEnv, sources: list[Tensor]) -> dict[str, Place]:
    places = [_place_of(rules, "", source) for source in sources if source.shape[:1] == (rules.n,)]
    return {str(place): place for place in places if place is not None}


def _place_of(rules: BatchedEnv, name: str, tensor: Tensor, taken: Collection[Place] = ()) -> Place | None:
    """The attribute with that name if it is the tensor, and otherwise the nearest place that holds it."""
    if attributes_of(rules).get(name) is tensor:
        return Place(name)
    level = [(Place(attribute), value) for attribute, value in attributes_of(rules).items()]
    seen = {id(rules)}
    while level:
        holding = [place for place, value in level if value is tensor]
        if holding:
            named = [place for place in holding if place.within[-1:] == (name,)]
            # In `[zeros] * 3`, one tensor is the first value of three fields.
            free = [place for place in holding if place.attribute == holding[0].attribute and place not in taken]
            return (named or free or holding)[0]
        deeper = []
        for place, value in level:
            if id(value) not in seen:
                seen.add(id(value))
                members = [(key, member) for key, member in _members(value) if type(member) not in PLAIN_TYPES]
                deeper += [(Place(place.attribute, (*place.within, key)), member) for key, member in members]
        level = deeper
    return None


def _members(value: object) -> Iterator[tuple[Any, object]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple | deque):
        yield from enumerate(value)
    elif is_game_object(value):
        yield from attributes_of(value).items()


def _member(holder: Any, key: Key) -> object:
    if isinstance(holder, dict):
        return holder.get(key)
    if isinstance(holder, list | tuple | deque) and isinstance(key, int):
        return holder[key] if key < len(holder) else None
    return getattr(holder, str(key), None)


def _with_member(holder: Any, keys: tuple[Key, ...], tensor: Tensor) -> object:
    """`holder`, changed to have the tensor at these keys. Only a tuple has to be made anew."""
    if not keys:
        return tensor
    key = keys[0]
    member = _with_member(_member(holder, key), keys[1:], tensor)
    if isinstance(holder, tuple):
        items = [member if at == key else item for at, item in enumerate(holder)]
        return tuple.__new__(type(holder), items)
    if isinstance(holder, dict | list | deque):
        holder[key] = member  # type: ignore[index]
    else:
        object.__setattr__(holder, str(key), member)  # A frozen dataclass has no other way.
    return holder


class _Sources(TorchFunctionMode):
    """Notes, for each tensor that is computed while it is active, the earlier tensors that went into it."""

    def __init__(self) -> None:
        super().__init__()
        self._computed: dict[int, tuple[Tensor, list[Tensor]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        sources = [source for x in inputs for source in self.of(x)]
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and all(tensor is not x for x in inputs):
                self._computed[id(tensor)] = tensor, sources
        return result

    def of(self, tensor: Tensor) -> list[Tensor]:
        return self._computed[id(tensor)][1] if id(tensor) in self._computed else [tensor]
