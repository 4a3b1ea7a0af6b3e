"""What a critic keeps besides its parameters, and what a call leaves of it."""
