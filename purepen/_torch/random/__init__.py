"""The random numbers that a critic draws."""
