"""Other makers' CPU engines behind the env API. `registry.ENGINES` names them, and nothing here is fused."""
