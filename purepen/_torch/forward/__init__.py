"""A forward pass of the critic, which is torch's own; and the few cases in which it must change."""
