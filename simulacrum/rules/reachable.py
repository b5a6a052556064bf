"""Finds the Python objects that rules can reach, through their attributes and through the names in their code."""

import dis
import functools
import gc
import inspect
import io
import logging
import site
import sys
import weakref
from collections import UserDict, UserList, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, ModuleType, SimpleNamespace

import numpy as np
from torch import Tensor, nn

from simulacrum.rules.batched import BatchedEnv

PLAIN_TYPES = frozenset((type(None), bool, int, float, complex, str, bytes))

_LIBRARIES = frozenset((*sys.stdlib_module_names, "torch", "numpy", "gymnasium", "simulacrum"))
_SITE_PACKAGES = (*site.getsitepackages(), site.getusersitepackages())
_CONTAINERS = (dict, list, tuple, set, frozenset, deque, functools.partial, np.ndarray)
# Library classes whose attributes hold whatever the user puts there.
_NAMESPACES = (SimpleNamespace, UserDict, UserList, nn.Module)
# These change as they are used, and hold nothing that a game could depend on.
_OPAQUE = (logging.Filterer, io.IOBase, FrameType, CodeType)
_MAX_OBJECTS = 200_000
_MADE_AT_RUN_TIME = 1 << 9  # CPython's Py_TPFLAGS_HEAPTYPE.
_STEP_HOOKS = ("_reset_instances", "_step_impl", "observe", "legal_mask", "player_to_move", "time_elapsed")
_NEVER_CALLED_BY_A_STEP = ("__init__", "__new__", "__post_init__", "__init_subclass__", "__repr__", "__str__")


def is_library(module_name: object) -> bool:
    """Whether the module is one whose own variables are no part of any game."""
    name = str(module_name)
    return name.partition(".")[0] in _LIBRARIES and not name.startswith("simulacrum.envs.")


def is_library_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    # A class that `type` or `exec` makes for the user names the module that did the work, but is not in it.
    is_users = cls.__module__ in ("abc", "types", "builtins") and cls.__flags__ & _MADE_AT_RUN_TIME
    return is_library(cls.__module__) and not (is_users and getattr(module, cls.__name__, None) is not cls)


def parts(value: object) -> list[object]:
    """The objects that `value` holds directly. A function holds its closure and defaults, but not its globals."""
    if isinstance(value, (Tensor, type, ModuleType, *_OPAQUE)):
        return []
    if isinstance(value, np.ndarray):
        return [value.base, *(value.flat if value.dtype == object else ())]
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, FunctionType):
        return [*closure_of(value).values(), value.__defaults__, value.__kwdefaults__, vars(value)]
    if isinstance(value, weakref.ref):
        return [value()]
    if hasattr(type(value), "cache_info"):  # What functools has cached follows from the function.
        return [value.__wrapped__]  # type: ignore[attr-defined]
    module_name = str(type(value).__module__)
    if module_name.startswith("gymnasium.spaces"):  # They cache as they are used.
        return [vars(value).get("_np_random")]
    if module_name.startswith("simulacrum.") and not isinstance(value, BatchedEnv):
        return []
    with suppress(TypeError):
        vars(value)  # Python makes this dict on demand, and until then reports its values instead.
    return gc.get_referents(value)


def closure_of(function: FunctionType) -> dict[str, object]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            variables[name] = cell.cell_contents
    return variables


def attributes_of(rules: object) -> dict[str, object]:
    """With those in slots."""
    slots = [name for base in type(rules).__mro__ for name, x in vars(base).items() if inspect.ismemberdescriptor(x)]
    return {**getattr(rules, "__dict__", {}), **{name: getattr(rules, name) for name in slots if hasattr(rules, name)}}


def held_by(rules: object, into_libraries: bool = True) -> Iterator[tuple[str, object]]:
    """Each object that the rules' attributes lead to, once, with the attribute's name. Plain values are left out.

    Args:
        into_libraries: Whether to look inside a library's objects, other than plain containers and functions.
    """
    seen: dict[int, object] = {id(rules): rules}
    for name, root in attributes_of(rules).items():
        for value in _walk(root, seen, into_libraries):
            yield name, value


def tensors_held_by(rules: object) -> list[tuple[str, Tensor]]:
    return [(name, value) for name, value in held_by(rules) if isinstance(value, Tensor)]


def is_game_object(value: object) -> bool:
    """Whether its attributes are the game's to set: it is of the user's own class, or is a module or a namespace."""
    return not isinstance(value, type) and (isinstance(value, _NAMESPACES) or not is_library_class(type(value)))


def is_game_data(value: object) -> bool:
    """Whether it is a container, a function or a game object, and not a library's own object."""
    return isinstance(value, _CONTAINERS) or inspect.isroutine(value) or is_game_object(value)


def _walk(root: object, seen: dict[int, object], into_libraries: bool = True) -> Iterator[object]:
    stack = [root]
    while stack and len(seen) < _MAX_OBJECTS:
        value = stack.pop()
        if type(value) in PLAIN_TYPES or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if into_libraries or is_game_data(value):
            stack += [part for part in parts(value) if type(part) not in PLAIN_TYPES]


class Variables:
    """Every variable that a step, a reset or an observation may use, whether or not a call has come to it yet.

    Those are the rules' attributes; the globals and closures of each function that can be reached from the hooks; and
    the members of reachable classes and modules whose names appear in such a function. The code of an installed package
    is not followed, unless the rules come from it: that leads to all the state of a test runner or a logger.
    """

    def __init__(self, rules: object) -> None:
        # Each variable's name, its value, and the objects that were first reached through it.
        self.found: list[tuple[str, object, list[object]]] = []
        self.names = set(_STEP_HOOKS)
        self._seen: dict[int, object] = {id(rules): rules}
        self._namespaces: dict[int, Mapping[str, object]] = {}  # By the id of the class or module.
        self._taken: set[tuple[int, str]] = set()
        self._own_packages = {base.__module__.partition(".")[0] for base in type(rules).__mro__}
        self._opened: set[int] = set()
        self._attributes = attributes_of(rules)
        self._waiting = deque(self._attributes.items())

        self._add_class(type(rules))
        self._take_named_members()
        while self._waiting:
            while self._waiting:
                self._follow(*self._waiting.popleft())
            self._take_named_members()

    def _follow(self, name: str, root: object) -> None:
        if isinstance(root, FunctionType) and name not in self._attributes and id(root) not in self._opened:
            self._opened.add(id(root))
            for variable, value in closure_of(root).items():  # First, so that a change has the variable's own name.
                self._follow(variable, value)
        reached = []
        for value in _walk(root, self._seen):
            reached.append(value)
            if isinstance(value, FunctionType):
                self._add_function(value)
            elif isinstance(value, ModuleType):
                self._add_module(value)
            elif isinstance(value, type):
                self._add_class(value)
        self.found.append((name, root, reached))

    def _is_followed(self, module_variables: Mapping[str, object]) -> bool:
        return not is_library(module_variables.get("__name__")) and not self._is_installed(module_variables)

    def _is_installed(self, module_variables: Mapping[str, object]) -> bool:
        package = str(module_variables.get("__name__")).partition(".")[0]
        return package not in self._own_packages and str(module_variables.get("__file__")).startswith(_SITE_PACKAGES)

    def _add_function(self, function: FunctionType) -> None:
        if not self._is_followed(function.__globals__):
            return
        names, global_names, imports = _names_in(function.__code__)
        self.names |= names
        self._take(function.__globals__, global_names)
        for name in imports:  # Those inside the function. The last part of a relative one is among the names.
            package = str(function.__globals__.get("__package__"))
            # A game that is loaded by its path has its modules under a root of its own.
            for prefix in ("", package, package.partition(".")[0]):
                module = sys.modules.get(f"{prefix}.{name}".strip("."))
                if module is not None:
                    self._add_module(module)

    def _add_module(self, module: ModuleType) -> None:
        if self._is_followed(vars(module)):
            self._namespaces[id(module)] = vars(module)

    def _add_class(self, cls: type) -> None:
        for base in cls.__mro__:
            is_installed = self._is_installed(getattr(sys.modules.get(base.__module__), "__dict__", {}))
            if not is_library_class(base) and not is_installed and id(base) not in self._namespaces:
                members = self._namespaces[id(base)] = vars(base)
                # Operators call these with no name in the code.
                special = [name for name, x in members.items() if name.startswith("__") and inspect.isfunction(x)]
                self._take(members, [name for name in special if name not in _NEVER_CALLED_BY_A_STEP])

    def _take_named_members(self) -> None:
        for namespace in self._namespaces.values():
            self._take(namespace, [name for name in list(namespace) if name in self.names and name != "__dict__"])

    def _take(self, namespace: Mapping[str, object], names: Iterable[str]) -> None:
        for name in names:
            if name in namespace and (id(namespace), name) not in self._taken:
                self._taken.add((id(namespace), name))
                self._waiting.append((name, namespace[name]))


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], tuple[str, ...], tuple[str, ...]]:
    """Every name in a function and in those nested in it, then its globals, then the modules that it imports."""
    names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    instructions = list(dis.get_instructions(code))
    global_names = [x.argval for x in instructions if x.opname.endswith("_GLOBAL")]
    imports = [x.argval for x in instructions if x.opname == "IMPORT_NAME"]
    for nested in filter(inspect.iscode, code.co_consts):
        more_names, more_globals, more_imports = _names_in(nested)
        names |= more_names
        global_names += more_globals
        imports += more_imports
    if "globals" in global_names:
        global_names += sorted(names)
    return frozenset(names), tuple(global_names), tuple(imports)
