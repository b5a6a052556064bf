"""One meaning on every device for the stock torch calls that have several.

`mode` intercepts each torch call that the rules make, in eager runs and while tracing alike, and looks up its name in
`MEANINGS`. `elementwise`, `reductions` and `composites` fill that table.

To add a torch operation that can be written with others that already fuse, add a formula to `composites`:

    _formula("softsign")(lambda x: x / (1 + x.abs()))

The name is the function's `__name__`, which also covers the method, its in-place form and `out=`. The first parameter
is `x`, and the others have torch's names, apart from those that `mode._KEYWORDS` renames. Every backend then has the
operation. One that cannot be composed goes in the tracer's tables: see `simulacrum/fuser/tracing/__init__.py`.
Either way, test it in `tests/rules/test_exact.py` or `tests/fuser/test_fuser.py`, and list it in
`docs/writing-an-env.md`.
"""

from simulacrum.rules.exact import composites, elementwise, reductions
from simulacrum.rules.exact.mode import ExactMode

__all__ = ["ExactMode", "composites", "elementwise", "reductions"]
