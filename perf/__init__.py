"""Speed gates and the GPU check. Plain `pytest` runs none of this."""
