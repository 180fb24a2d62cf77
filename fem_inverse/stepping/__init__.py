"""Models as lists of steps, and the only forward, tangent, adjoint and second-order sweeps.

Nothing here knows finite elements. `steps` states what it needs from them.
"""
