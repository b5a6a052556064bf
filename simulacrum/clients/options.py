"""Other libraries' `reset` takes options. One that a client cannot honour is an error."""

from collections.abc import Mapping


def refuse_reset_options(options: object, known: tuple[str, ...] = ()) -> None:
    if options is None:
        return
    if not isinstance(options, Mapping):
        raise TypeError(f"reset's options must be a dict, got {options!r}")
    unknown = [name for name in options if name not in known]
    if unknown:
        raise ValueError(
            f"reset has no option {unknown[0]!r}; it has: {', '.join(known) or 'none'}. Give a game's parameters when "
            "you build the env, and to start episodes differently, override _reset_instances in a subclass of its rules"
        )
