"""Replacements for the torch ops that are wrong or slow to differentiate twice. See `table`."""
