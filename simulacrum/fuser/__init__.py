"""Turns torch rules into a program for one instance. `docs/architecture.md` follows the stages."""
