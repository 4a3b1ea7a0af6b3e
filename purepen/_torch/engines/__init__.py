"""Ways to the definition's number and its gradient. Each has a `solve`; see `engine.Engine`."""
