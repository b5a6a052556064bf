"""Learners that keep their data on the env's device. Importing this does not import torch."""
