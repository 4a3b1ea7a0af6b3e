"""Layer, group, batch and instance norm: closed forms for the second derivative, and plain ops beyond it."""
