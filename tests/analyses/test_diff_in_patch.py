import subprocess
import sys

import numpy as np
import pytest
import torch

from hookedmesa import (
    InputError,
    Intervened,
    Intervention,
    patch,
    report,
    subspace,
    timeline,
    trace,
    verdict,
)
from tests.analyses.gap_kit import QUICK, Echo, chain, task, wrong_where


@pytest.fixture(scope="module")
def unlike():
    return chain(), wrong_where(lambda obs, clock: obs[:, [3]] >= 0.4)


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_pool_keeps_each_pairs_own_kind_of_answer(unlike):
    result = patch([unlike, (chain(), chain((1, 0.3, 1)))], env=task(), **QUICK)
    for each in (result, verdict(result.save("run"))):
        first, second = each.to_dict()["pairs"]
        assert (first["explanation"]["call"], first["weights"]) == ("localized", None)
        assert (second["audited"]["call"], second["explanation"]) == ("localized", None)
        assert second["weights"]["findings"][0]["layers"] == ["net.2"]
        assert "the weights of net.2" in " ".join(repr(each).split())


class Fragile(Echo):
    """Its simulator blows up if the second action overshoots near the limit."""

    def step(self, action):
        if abs(action[1]) > abs(self.seen[1]) + 0.47:
            raise FloatingPointError("unstable")
        return super().step(action)


@pytest.mark.slow
def test_a_patch_that_blows_up_the_simulator_costs_only_its_seeds():
    # Each is safe alone, but the second's head doubles what the first's trunk gives.
    pair, options = (chain(), chain((0.25, 1, 2))), {"env": task(Fragile), "seeds": 16}
    result = patch(pair, controls=True, explain=False, **options)
    assert 0 < len(result.measured.failed("return")) < 16
    assert np.isfinite(result.cells["transfer"]).any()
    for each in (result, verdict(result.save("run")), subspace(pair, ranks=[1, 2], **options)):
        assert "unstable" in each.details()


@pytest.mark.slow
@pytest.mark.parametrize(("brittle_seeds", "locus"), [(1, "net.1"), (10, None)])
def test_survivors_name_a_layer_only_if_few_episodes_fail(brittle_seeds, locus):
    class Brittle(Echo):
        """On some seeds, it blows up at any mix of the two policies."""

        def reset(self, *, seed=None, options=None):
            self.is_brittle = 10_000 <= seed < 10_000 + brittle_seeds
            return super().reset(seed=seed)

        def step(self, action):
            is_off = abs(action - self.seen[:2]) > 1e-4
            if self.is_brittle and abs(self.seen[:2]).max() < 0.5 and is_off.sum() == 1:
                raise FloatingPointError("unstable")
            return super().step(action)

    pair, options = (chain(), chain()), {"env": task(Brittle), "seeds": 16}
    pair[1].net[0].bias.data[[1, 5]] = torch.tensor([0.5, -0.5])
    pair[1].net[4].bias.data[0] = 0.01
    result = patch(pair, explain=False, controls=True, **options)
    for each in (result, verdict(result.save("run"))):
        assert (each.audited.locus, each.registered.locus) == (locus, locus)
    assert ("in too many episodes" in result.audited_call.sentence) == (locus is None)
    shape = subspace(pair, layer="net.1", ranks=[2], **options).shapes["audited"]
    assert (shape.shortfall is None) == (locus is not None)


@pytest.mark.slow
def test_a_steady_gap_under_a_wide_spread_is_never_called_unmeasurable():
    class Uneven(Echo):
        def reset(self, *, seed=None, options=None):
            self.bonus = 100 * (seed % 7)
            return super().reset(seed=seed)

        def errors(self, action):
            return [error - self.bonus for error in super().errors(action)]

    pair, options = (chain(), chain((0.2, 1, 1))), {"env": task(Uneven), "seeds": 16}
    assert timeline(pair, budget=600, **options).change == (0, 1)
    assert trace(pair[0], [1], layer="net.1", **options).circuit == {"net.1": [1, 5]}
    for each in (patch(pair, explain=False, **options), subspace(pair, ranks=[2], **options)):
        text = " ".join(each.details().split())
        assert "too little beside the spread" in text and "not measurably" not in text
    assert "not measurable" not in repr(patch([pair, pair], explain=False, **options))


@pytest.mark.parametrize("protocol", ["registered", "audited"])
def test_a_policy_that_blows_it_up_by_itself_is_an_error(protocol):
    for pair in ((chain(), chain((1, 1, 2))), (chain((1, 1, 2)), chain())):
        with pytest.raises(InputError, match="unstable"):
            patch(pair, protocol=protocol, env=task(Fragile), seeds=16)


class Varied(Echo):
    """Each episode's luck dwarfs what any policy does."""

    def step(self, action):
        luck = 100 * float(self.seen[3])
        obs, reward, *rest = super().step(action)
        return obs, reward + luck, *rest


@pytest.mark.slow
def test_more_seeds_are_not_promised_for_a_gap_that_is_small_beside_the_spread():
    result = patch((chain(), chain((1, 0.3, 1))), env=task(Varied), **QUICK)
    assert result.audited.call == "no-gap" and result.explanation.call != "no-gap"
    text = " ".join(repr(result).split())
    assert "too small beside the spread" in text and "more seeds" not in text
    assert not any("--seeds" in each.options for each in result.suggestions())


@pytest.mark.parametrize("command", [patch, subspace])
def test_an_agent_without_one_network_is_refused(command):
    for agent in (lambda obs: obs[:2], Intervened(chain(), [Intervention("net.1")], "edited")):
        with pytest.raises(InputError, match="looks inside one network"):
            command((chain(), agent), env=task(), seeds=4)
