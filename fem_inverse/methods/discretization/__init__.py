"""The error of the mesh and of given time steps, and its place in intervals."""
