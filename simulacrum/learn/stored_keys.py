"""The keys under which files store a module's buffers and children, where those differ from the attributes' names."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn


def store_as(module: nn.Module, **stored_keys: str) -> None:
    """Makes `state_dict` and `load_state_dict` use these keys for the attributes named.

    The keys belong to the file formats, so they cannot follow the names in the code.
    """
    attributes = {key: attribute for attribute, key in stored_keys.items()}
    module.register_state_dict_post_hook(partial(_rename_keys, stored_keys))
    module.register_load_state_dict_pre_hook(partial(_rename_keys, attributes))


def _rename_keys(
    names: Mapping[str, str], module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    # All of the module's entries are inserted again, which keeps their order.
    for key in [key for key in state if key.startswith(prefix)]:
        name, dot, rest = key.removeprefix(prefix).partition(".")
        state[prefix + names.get(name, name) + dot + rest] = state.pop(key)
