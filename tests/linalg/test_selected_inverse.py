import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from fem_inverse.linalg import selected_inverse as linalg


@settings(max_examples=20)
@given(seed=st.integers(0, 999), size=st.integers(1, 150), links=st.floats(0, 2))
def test_the_diagonal_of_an_inverse_on_any_graph(seed, size, links):
    half = sparse.random_array((size, size), density=min(1, links / size), rng=seed)
    matrix = (half @ half.T + 0.1j * (half + half.T) + sparse.eye_array(size)).tocsr()
    assert np.allclose(linalg.inverse_diagonal(matrix), np.linalg.inv(matrix.toarray()).diagonal())


def test_blocks_that_would_not_fit_are_declined(monkeypatch):
    monkeypatch.setattr(linalg, "MEMORY", 100)
    assert linalg.inverse_diagonal(sparse.csr_array(1 + np.eye(30))) is None
