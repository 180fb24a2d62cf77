"""Sequential quadratic programming within bounds and a ball, with one quantity held fixed.

Ivanov regularisation uses the ball, and profile likelihoods use the fixed quantity.
"""
