"""`backend="torch"` for a JAX critic: JAX traces the whole call, and torch runs and differentiates that."""
