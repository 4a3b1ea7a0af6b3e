"""The mathematics and the checks, for both frameworks. Nothing here imports either."""
