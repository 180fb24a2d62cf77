"""Refining the mesh until its error no longer matters to an inverse problem."""
