"""Small helpers that know nothing about games.

`arguments`, `devices` and `extras` check what users pass. `tensors` compares bit for bit. `files`, `archive` and
`cache` write to disk safely. `dynamo`, `cuda_graphs` and `torch_internals` hold our dealings with torch's machinery.
"""
