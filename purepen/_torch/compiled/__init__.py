"""`compile=True`: the passes of `eager.py`, traced into one graph and compiled by Inductor."""
