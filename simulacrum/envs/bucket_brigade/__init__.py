"""Bucket Brigade."""
