"""How precisely float32 is multiplied."""
