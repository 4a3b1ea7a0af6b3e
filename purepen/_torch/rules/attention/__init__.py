"""Attention, none of whose fused kernels has a second derivative: by a Triton kernel, or by blocks."""
