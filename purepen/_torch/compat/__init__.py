"""Every private torch name, patch and matched message, each with its reason."""
