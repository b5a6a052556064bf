"""Tests of what only happens on a GPU. Each runs on a real card if there is one, and otherwise on the emulated GPU."""
