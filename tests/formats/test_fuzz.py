import sys
from collections import Counter

import pytest

from benchmarks import fuzz

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")


@pytest.mark.slow
def test_a_damaged_file_is_loaded_rightly_or_refused():
    outcomes = list(fuzz.fuzz(range(300)))
    assert [f"{case}: {each}" for case, each in outcomes if each not in fuzz.SOUND] == []
    assert len(Counter(each for _, each in outcomes)) == 2
