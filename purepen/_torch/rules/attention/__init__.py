"""Attention, none of whose fused kernels has a second derivative: whole if it is short, else by blocks."""
