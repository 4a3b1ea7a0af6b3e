"""Replacements for the ops whose forward pass itself must change. See `table`."""
