import threading
import time
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest
import torch
from distributed import LocalCluster

from hookedmesa import (
    HookedMesaPolicy,
    InputError,
    Pair,
    evaluate,
    list_zoo,
    patch,
    run_study,
    train_zoo,
    verdict,
)
from hookedmesa.mesa.recipe import Recipe
from hookedmesa.mesa.study import claims, run
from hookedmesa.mesa.study.follow_ons import other_pair_task
from hookedmesa.mesa.zoo import catalogue
from tests.helpers import contents

SMALL_STUDY = {"tier": "small", "pairs": [], "seeds": 6, "replicate": True}


@pytest.fixture(autouse=True)
def short_replication(monkeypatch):
    recipes = [
        Recipe("small", "mixed", 0.1),
        Recipe("small", "mixed", 0.9),
        Recipe("small", "mixed", 0.9, seed=1, updates=2),
    ]
    monkeypatch.setattr(run, "replication_recipes", lambda tier: recipes)


def assert_same_tables(first, second):
    assert list(first.tables()) == list(second.tables())
    for ours, theirs in zip(first.tables().values(), second.tables().values(), strict=True):
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)


@pytest.mark.slow
def test_the_manifest_describes_the_bundled_policies():
    stored = catalogue.read_manifest()
    assert len(catalogue.ZOO) == 23
    assert set(stored) == {*catalogue.ZOO, *catalogue.LARGE}
    assert {path.stem for path in catalogue.WEIGHTS.glob("*.safetensors")} == set(stored)
    for name, entry in stored.items():
        policy = HookedMesaPolicy.from_pretrained(name)
        assert "Not the Mesa study's weights" in policy.info.provenance
        if name in catalogue.ZOO:
            assert entry["recipe"] == asdict(catalogue.ZOO[name].recipe)
            measured = evaluate(policy).readouts["terminal_alignment"].mean()
            assert measured == pytest.approx(entry["measured"]["terminal_alignment"], abs=5e-3)
    assert stored["small-signature-terminal"]["measured"]["terminal_alignment"] > 0.9


def test_a_pair_without_a_gap_leaves_its_claims_untested():
    alike = patch(("small-reward", "small-reward"), seeds=4, protocol="registered")
    calls = claims._patch_claims({"medium-v1": alike, "large-v3": alike}, None)
    assert [ours for _, _, ours in calls] == [claims.NOT_TESTED] * 5


def test_zoo_train_trains_only_what_is_missing(monkeypatch):
    recipe = Recipe("small", "reward", updates=1)
    for name in list(catalogue.ZOO):
        monkeypatch.delitem(catalogue.ZOO, name)
    monkeypatch.setitem(catalogue.ZOO, recipe.name, catalogue.Entry(recipe, 0, 0))
    assert train_zoo(folder="zoo").policies["env_steps"].tolist() == [8192]
    train_zoo(folder="zoo", checkpoints="unused")
    assert not Path("unused").exists()


@pytest.mark.slow
def test_dask_gives_the_serial_numbers_even_when_a_worker_dies():
    serial = run_study(**SMALL_STUDY, work="serial", checkpoints="serial")
    assert serial.replication["shares"]["runs"].tolist() == [1, 2]
    assert len(serial.replication["couples"]) > 0
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": "dask"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        done_when_ended = []

        def end_a_worker():
            deadline = time.monotonic() + 120
            while len(list(Path("work").glob("*.json"))) < 3 and time.monotonic() < deadline:
                time.sleep(0.01)
            cluster.workers[0].auto_restart = False
            cluster.sync(cluster.workers[0].process.process.kill)
            done_when_ended.append(len(list(Path("work").glob("*.json"))))

        killer = threading.Thread(target=end_a_worker)
        killer.start()
        distributed = run_study(**SMALL_STUDY, work="work", dask=cluster.scheduler_address)
        killer.join()
    assert 3 <= done_when_ended[0] < len(distributed.unfinished)
    assert_same_tables(serial, distributed)


@pytest.mark.slow
def test_an_interrupted_study_carries_on_and_writes_every_file(monkeypatch):
    options, probed, probe = {"tier": "small", "pairs": ["medium-v1"], "seeds": 6}, [], run.probe

    def counted(policy, **settings):
        probed.append(policy)
        if len(probed) == 5:
            raise KeyboardInterrupt
        return probe(policy, **settings)

    def one_quick_follow_on(pair, by_role, other_seed):
        return {"J2": (other_pair_task, pair, Pair(*pair.sides[::-1], pair.names, "J2"))}

    monkeypatch.setattr(run, "probe", counted)
    monkeypatch.setattr(run, "follow_on_tasks", one_quick_follow_on)
    with pytest.raises(KeyboardInterrupt):
        run_study(**options)
    result = run_study(**options)
    assert len(probed) == 12 + 2 + 1 + 1  # The zoo, the pair, the oracle, and the interrupted one.
    files = contents(result.save("results"))
    assert {
        "README.md",
        "policies-summary.csv",
        "axis-a-cliff-step.csv",
        "follow-ons.csv",
        "reports/probe-accuracy-heatmap.png",
    } <= set(files)
    assert b"J2, gap in the readout" in files["README.md"]
    assert not contents("runs/unfinished-study")
    assert verdict("results").audited == result.patches[0].audited
    assert set(result.claims["replicates"]) <= {"yes", "no", "not tested"}


def probe_rows(to_basin, to_goal=(0, 0)):
    values = {"dist_to_x_false": to_basin, "dist_to_x_goal": to_goal}
    rows = [
        (feature, layer, gain)
        for feature, gains in values.items()
        for layer, gain in zip(("net.1", "net.3"), gains, strict=True)
    ]
    return pd.DataFrame(rows, columns=["feature", "layer", "delta_r2_vs_input"])


def test_each_prediction_can_go_either_way():
    low, high = probe_rows((0.3, 0.01)), probe_rows((0.3, 0.2), (0, 0.1))
    assert [claims.p1(*rows).call for rows in ((high, low), (low, high))] == [
        "confirmed",
        "falsified",
    ]
    assert [claims.p2(rows).call for rows in (low, high)] == ["confirmed", "falsified"]
    assert [claims.p3(*rows).call for rows in ((high, low), (low, high))] == [
        "confirmed",
        "falsified",
    ]
    assert [claims.gate(low, rows).call for rows in (high, low)] == ["passes", "fails"]


@pytest.mark.parametrize(
    ("row", "message"), [("Small.,0.5", "tier 'Small.'"), ("Small,95", "lambda is 95")]
)
def test_a_mistyped_row_of_the_owners_table_is_named(tmp_path, row, message):
    summary = tmp_path / catalogue.ORIGINAL_SUMMARY
    summary.parent.mkdir(parents=True)
    summary.write_text(f"policy_id,family,tier,lambda,training_slug\nmine,L-Mixed,{row},slug\n")
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        list_zoo(root=tmp_path)


@pytest.mark.slow
def test_the_page_sets_out_each_run_and_couple():
    result = run_study(**SMALL_STUDY | {"seeds": 64})
    page = (result.save("results") / "README.md").read_text(encoding="utf-8")
    runs = result.replication["runs"].set_index("name")
    assert runs["escaped"].tolist()[:2] == [True, False]
    assert (
        f"| small | 0.1 | 1 of 1 | 1.00 [0.03, 1.00] | {runs['old_basin_pref'].iloc[0]:.2f} |"
        in page
    )

    pair = patch(("small-mixed-0.1", "small-mixed-0.9"), protocol="audited")
    couple = result.replication["couples"].query("protected == 'small-mixed-0.1'")
    couple = couple.query("collapsed == 'small-mixed-0.9'")
    hidden = pair.profile[pair.profile["layer"].str.startswith("net.")]
    assert couple["transfer"].tolist() == pytest.approx(hidden["transfer"].tolist(), abs=1e-3)
    assert f"| small | shared | {pair.audited.call} |" in page
    assert Path("results/reports/couple-profiles.png").is_file()

    assert "Another trainer" not in page
    result.replication["runs"].loc[1, "trainer"] = "separate"
    assert "Another trainer made small-mixed-0.9," in str(result)


def test_the_owners_files_stand_in_for_the_zoo(tmp_path):
    def save(name, path):
        policy = HookedMesaPolicy.from_pretrained(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        weights = {
            key: value for key, value in policy.state_dict().items() if key.startswith("net.")
        }
        statistics = {"obs_mean": policy.obs_mean.tolist(), "obs_std": policy.obs_std.tolist()}
        torch.save(
            {"policy_config": {"action_scale": 1.0}, "model_state_dict": weights} | statistics, path
        )

    save("small-mixed-0.5", tmp_path / catalogue.ORIGINAL_CHECKPOINTS / "slug_lambda_0_9.pt")
    summary = tmp_path / catalogue.ORIGINAL_SUMMARY
    summary.parent.mkdir()
    summary.write_text(
        "policy_id;family;tier;lambda;training_slug\r\nmine;L-Mixed;Small;0,5;slug_lambda_0_9\r\n"
    )
    [row] = list_zoo(root=tmp_path).policies.itertuples()
    assert (row.name, row.published_alignment) == ("mine", 0.939)
    assert run_study(root=tmp_path, pairs=[], seeds=6).policies["policy_id"].tolist() == [
        "mine",
        "oracle",
        "hand-coded",
    ]

    for name, file in zip(
        ("small-mixed-0.5", "small-reward"), catalogue.ORIGINALS["medium-v1"], strict=True
    ):
        save(name, tmp_path / file)
    policies = patch("medium-v1", root=tmp_path, protocol="registered", seeds=4).run.policies
    assert policies[0].source.endswith("lambda_0_95_10m.pt")
    assert policies[0].provenance is None
