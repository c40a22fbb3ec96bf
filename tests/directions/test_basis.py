import pytest

from hookedmesa import Basis, InputError
from tests.helpers import normal


def test_columns_that_are_dependent_but_for_rounding_are_refused():
    means = normal(64, 3)
    assert Basis.spanning(means).rank == 3
    with pytest.raises(InputError, match="linearly dependent"):
        Basis.spanning(means - means.mean(dim=1, keepdim=True))
