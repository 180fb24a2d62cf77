"""Models as lists of steps, and the only forward, tangent, adjoint and second-order sweeps.

Nothing here knows finite elements. Read `steps` first: it states what is needed from them.
`schemes` turns a time grid into steps, `plan` groups the steps into windows, `segment` has the
recursions within one window, and `sweeps` and `adjoint` have the passes over all windows.
"""
