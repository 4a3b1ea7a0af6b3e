"""Derivative rules."""
