"""The same values as torch's ops, with cheaper second derivatives."""
