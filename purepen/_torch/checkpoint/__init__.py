"""Record the ops of part of a pass, and run them again in place of keeping their activations.

Running the critic's Python again would fire its hooks twice, draw other numbers from NumPy, and read state
that has since changed. A tape is a pure function of the tensors that it read.
"""
