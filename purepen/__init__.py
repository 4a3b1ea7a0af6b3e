"""Gradient penalties as one pure call."""
