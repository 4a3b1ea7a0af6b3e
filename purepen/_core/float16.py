"""How both backward passes of a float16 critic are kept in float16's range.

Each pass is linear in what it starts from, so it is started from a power-of-two multiple and the result
divided. The factors are computed on the device. Nothing is clipped: a true overflow gives inf or NaN.
All numbers here are exponents of two.
"""

WINDOW = (-7, 0)
"""The range into which a trial pass brings the input gradient's largest element..."""

FACTOR = (-12, 10)
"""...by a factor within these bounds, since the scores' own cotangent must fit too."""

COTANGENT_NORM = 3
"""The norm given to the input gradient's cotangent. It bounds the weight gradients' long sums."""

REACH = (-100, 100)
"""Keeps the factor for a cotangent of zero finite in float32."""
