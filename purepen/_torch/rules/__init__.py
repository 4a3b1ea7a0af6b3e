"""Replacements for the torch ops that a penalty cannot use as they are, or can do better than. See `table`."""
