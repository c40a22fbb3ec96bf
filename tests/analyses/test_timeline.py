from pathlib import Path

import pytest
import torch

from hookedmesa import InputError, Trial, evaluate, save_policy, timeline
from tests.analyses.gap_kit import QUICK, chain, task
from tests.helpers import cli_json

RUN = {900: (0.6, 1, 1), 2000: (1, 1, 1), 10000: (1, 1, 0.9), 11000: (1, 0.2, 0.9)}


def saved(pattern):
    for step, scales in RUN.items():
        Path(pattern.format(step)).parent.mkdir(parents=True, exist_ok=True)
        save_policy(chain(scales), pattern.format(step))
    return sorted(pattern.format(step) for step in RUN)


def test_the_largest_drop_is_found_in_order_of_the_numbers_and_explained():
    result = timeline(saved("run/model_{}.safetensors"), env=task(), **QUICK)
    found = result.to_dict()
    assert [cell["step"] for cell in found["cells"]] == list(RUN)
    assert found["change"] == {"before": 2, "after": 3}
    assert found["explanation"]["findings"][0]["layers"] == ["net.2"]
    assert found["explanation"]["settings"]["seed_start"] == 10000 + QUICK["seeds"]
    assert "from checkpoint 10,000 to checkpoint 11,000" in found["sentence"]
    assert (result.save("out") / "reports" / "timeline.png").exists()


@pytest.mark.slow
def test_a_named_step_is_explained_even_if_it_is_a_gain():
    found = timeline(saved("{}/policy.safetensors"), at=1500, env=task(), **QUICK).to_dict()
    assert (found["change"], found["explanation"]["better"]) == ({"before": 0, "after": 1}, 1)


def test_a_run_that_only_improves_has_no_change():
    found = timeline([chain((0.5, 1, 1)), chain()], env=task(), seeds=8).to_dict()
    assert (found["change"], found["explanation"]) == (None, None)
    assert "The order taken is" in found["notes"][-1]


def test_the_command_takes_a_folder(small):
    Path("run").mkdir()
    for name in ("model_20", "model_100"):
        save_policy(small, f"run/{name}.safetensors")
    found = cli_json("timeline", "run", "--seeds", 4)
    assert [cell["step"] for cell in found["cells"]] == [20, 100]


def test_an_order_that_cannot_be_known_is_refused():
    files = saved("model_{}.safetensors")
    save_policy(chain(), "best_model.safetensors")
    for sources, at, message in (
        ([*files, "best_model.safetensors"], None, "when best_model.safetensors was saved"),
        (files[:1], None, "between 2 and"),
        (files * 2, None, "twice"),
        (files, 12000, "at most 11,000"),
    ):
        with pytest.raises(InputError, match=message):
            timeline(sources, at=at, env=task())


@pytest.mark.slow
def test_a_resumed_run_is_taken_in_the_order_given():
    files = saved("first/model_{}.safetensors")[:1] + saved("again/model_{}.safetensors")[-1:]
    with pytest.raises(InputError, match='order="given"'):
        timeline(files, env=task())
    assert timeline(files, order="given", env=task(), **QUICK).change == (0, 1)


def test_a_checkpoint_that_diverged_is_named_and_the_others_are_compared():
    Path("run").mkdir()
    for name in ("net_1", "net_2", "net_3", "best"):
        weights = torch.nn.Sequential(torch.nn.Linear(3, 1)).state_dict()
        weights["0.bias"] += torch.nan if name == "net_3" else 0
        torch.save(weights, f"run/{name}.pt")
    options = "--env Pendulum-v1 --max-steps 3 --activation relu --head identity --seeds 4"
    found = cli_json("timeline", "run", *options.split())
    assert found["sentence"].startswith("The run diverged at checkpoint 3, after checkpoint 2")
    assert "Among the other 2" in found["sentence"]
    assert [cell["diverged"] for cell in found["cells"]] == [False, False, True]
    assert any("best.pt" in note for note in found["notes"])


@pytest.mark.slow
def test_which_way_is_better():
    rising, env = [chain((0.5, 1, 1)), chain()], task()
    found = timeline(rising, env=env, better="lower", **QUICK)
    assert found.sentence.startswith("The largest real rise in return")
    lower = evaluate(rising, env=env, better="lower", seeds=8).describe()[0].text
    assert "(1) beats" in lower

    unknown = Trial.of(env=env).env
    unknown.directions = {}
    found = timeline(rising, env=unknown, **QUICK)
    assert found.sentence.startswith("The largest real change in return")
    assert "(2) is higher than" in evaluate(rising, env=unknown, seeds=8).describe()[0].text
