"""What any env takes and gives, whatever runs it.

Start at `interface`, which has the shapes of an env's actions, outputs and state. `actions` and `outputs` check the
tensors of a step. `state_dict` is the saved format, and `snapshot` holds copies of chosen rows.
"""
