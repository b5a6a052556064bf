"""The env that users hold.

Start at `factory`, whose `make` picks a backend, and then `env`, whose `Env` checks arguments and calls it. `episodes`
and `scoring` measure returns. `mixed/` runs several envs as one batch.
"""
