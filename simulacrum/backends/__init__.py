"""The ways to run a game: eager torch, CPU vector code, or Triton."""
