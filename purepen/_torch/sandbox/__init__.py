"""What keeps a call pure. `sandbox.Sandbox` is the way in."""
