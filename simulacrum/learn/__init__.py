"""Learners that keep their data on the env's device."""
