"""The part of the study's page that sets the follow-on methods beside their published figures."""

import pandas as pd

from hookedmesa.mesa.study.follow_ons.bench import DRAWS, RANKING_SEEDS
from hookedmesa.mesa.study.follow_ons.dictionaries import STEPS
from hookedmesa.mesa.study.follow_ons.other_pairs import GAP
from hookedmesa.mesa.study.follow_ons.plan import HELD_OUT, OTHER_SEED
from hookedmesa.reports.document import Block, number, table, with_interval

METHODS = (
    "The whole layer",
    "Sparse autoencoder",
    "Top feature",
    "Top 10 features",
    "Mean difference",
    "Principal components of the difference",
    "Parts of the five components",
    "The five components on other pairs",
    "Concentration of a component",
    "Asymmetry",
    "The five components' edit on the top units",
    "Zeroing one unit after the patch",
    "Zeroing a critical set (the rescue set / the break set)",
    "Overlap of critical sets",
    "Overlap of each component's critical sets",
    "Signed effects",
)


def _line(rows: pd.DataFrame) -> tuple[str, str, str]:
    records = rows.to_dict("records")
    first = records[0]
    digits = 1 if first["method"] == 15 else 4 if first["method"] == 1 else 3
    pair = "" if first["pair"] == "main" else f"{first['pair']}, "
    published = " / ".join(number(row["published"], digits) for row in records)
    return (
        f"{'control: ' * first['control']}{pair}{first['statistic']}",
        published if rows["published"].notna().any() else "",
        " / ".join(with_interval(row, "value", digits) for row in records),
    )


def _other_pairs(figures: pd.DataFrame) -> Block:
    about = {name: " against ".join(sides) for name, sides in HELD_OUT.items()}
    about[OTHER_SEED] = "a run from another training seed against the main pair's collapsed side"
    sentences = []
    for name, sides in about.items():
        statistics = set(figures[figures["pair"] == name]["statistic"])
        if not statistics:
            needs = "the replication's Medium runs" if name == OTHER_SEED else "those policies"
            ending = f", and is not tested without {needs}"
        elif statistics == {GAP}:
            ending = ", and is not patched, since they are not a protected and a collapsed policy"
        else:
            ending = ""
        sentences.append(f"{name} is {sides}{ending}.")
    return Block("text", " ".join(sentences))


def describe_follow_ons(figures: pd.DataFrame) -> list[Block]:
    opening = (
        "Each method patches the last hidden layer of medium-v1 as the study did, with a replayed "
        "donor and unmatched units, and is scored by patch success on old_basin_pref. Two figures "
        "are rescue / break. Directions are fitted, and units ranked, on seeds that do not score "
        f"them; ranking takes up to {RANKING_SEEDS}. A random patch or set is the mean of {DRAWS} "
        "draws. The published figures are from other weights, with no seed held out. Our "
        f"autoencoder keeps only positive activations and takes {STEPS:,} steps, not 10,000, so "
        "its dead share is not comparable."
    )
    blocks = [Block("heading", "Follow-on methods"), Block("text", opening), _other_pairs(figures)]
    for method, title in enumerate(METHODS):
        own = figures[figures["method"] == method]
        lines = [_line(rows) for _, rows in own.groupby(["pair", "statistic"], sort=False)]
        if lines:
            numbered = f"{method}: {title}" if method else title
            blocks.append(table(numbered, ("statistic", "published", "ours [95%]"), lines))
    return blocks
