"""Other people's autograd Functions and kernels, whose second derivative may be missing or wrong."""
