"""What a game's author writes against.

Start at `batched`, the base class of torch rules; `reference` is that of scalar references, and `canvas` is for
pictures. `runner` calls the rules' hooks in the order of the spec, and `game` pairs rules with their settings.
`exact/` gives stock torch calls one meaning on every device.
"""
