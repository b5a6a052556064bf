"""What the commands are built from. Each module stands alone.

`timing.py` measures speed for `simulacrum bench` and the speed gates. `autotune.py` searches for a kernel's fastest
tuning. `watching.py` turns episodes into pictures, for `simulacrum watch` and the clients' render modes.
"""
