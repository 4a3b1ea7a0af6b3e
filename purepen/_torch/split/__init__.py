"""Calls that split their batch: into chunks, or into samples."""
