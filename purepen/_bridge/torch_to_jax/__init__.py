"""A torch critic, differentiated by JAX."""
