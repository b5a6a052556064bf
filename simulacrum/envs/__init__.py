"""The built-in games' torch rules."""
