import subprocess
import sys

import pytest

from hookedmesa import InputError, patch, report, verdict
from tests.analyses.gap_kit import QUICK, chain, task, wrong_where


@pytest.fixture(scope="module")
def unlike():
    return chain(), wrong_where(lambda obs, clock: obs[:, [3]] >= 0.4)


def test_unlike_shapes_get_an_explanation_and_then_the_reason(unlike):
    result = patch(unlike, env=task(), **QUICK)
    found, text = result.to_dict(), " ".join(repr(result).split())
    assert (found["audited"]["call"], found["audited"]["locus"]) == ("not-comparable", None)
    assert found["explanation"]["findings"][0]["rule"][0]["channel"] == 3
    assert text.startswith(found["explanation"]["sentence"])
    assert "No layer can be named. The two policies have different shapes" in text

    folder = result.save("run")
    again = verdict(folder).to_dict()
    assert (again["explanation"], again["audited"]) == (found["explanation"], found["audited"])
    assert verdict(folder, readout="steps").explanation is None
    assert "finding 1" in report(folder).read_text()
    script = "import sys, hookedmesa; print(hookedmesa.verdict('run'), 'torch' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b"channel 3" in printed.stdout and printed.stdout.split()[-1] == b"False"


@pytest.mark.parametrize("options", [{"protocol": "registered"}, {"explain": False}])
def test_patching_alone_still_refuses_them(unlike, options):
    with pytest.raises(InputError, match="different shapes"):
        patch(unlike, env=task(), **options)


def test_a_pool_keeps_each_pairs_own_kind_of_answer(unlike):
    result = patch([unlike, (chain(), chain((1, 0.3, 1)))], env=task(), **QUICK)
    for each in (result, verdict(result.save("run"))):
        first, second = each.to_dict()["pairs"]
        assert (first["explanation"]["call"], first["weights"]) == ("localized", None)
        assert (second["audited"]["call"], second["explanation"]) == ("localized", None)
        assert second["weights"]["findings"][0]["layers"] == ["net.2"]
        assert "the weights of net.2" in " ".join(repr(each).split())
