"""Mesh files that are read, and files for ParaView that are written."""
