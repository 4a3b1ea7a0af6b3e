"""The backward passes, which start from the graph that the forward pass left."""
