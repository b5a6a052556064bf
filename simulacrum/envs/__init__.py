"""The built-in games, each as plain torch rules.

Start at `cartpole`, the shortest. `registry` finds a game by its name, or a user's by its file, which
`files` runs.
"""
