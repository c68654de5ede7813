import itertools
from collections import Counter

import pytest

from tools import report
from tools.rigs import cliffwalk


def test_the_replay_holds_every_action_sequence_played_out():
    played = Counter()
    for actions in itertools.product((0, 1), repeat=4):
        for state, (action, right) in enumerate(zip(actions, (0, 1, 0, 1), strict=True)):
            won, ended = action == right and state == 3, action != right or state == 3
            played[state, action, float(won), 0 if ended else 0.75] += 1
            if ended:
                break
    rows = cliffwalk.transitions(4)
    assert Counter(zip(rows["state"], rows["action"], rows["reward"], rows["discount"], strict=True)) == played
    assert played.total() == 30 and (rows["next_state"] == rows["state"] + 1)[rows["discount"] > 0].all()


def test_the_true_values():
    assert cliffwalk.true_values(4).tolist() == [[27 / 64, 0], [0, 9 / 16], [3 / 4, 0], [0, 1]]


def test_prioritizing_needs_far_fewer_updates():
    updates = {sampler: cliffwalk.updates_needed(8, sampler, 1) for sampler in cliffwalk.SAMPLERS}
    assert updates["uniform"] > 3 * max(updates["proportional"], updates["rank"])


def test_a_measurement_becomes_a_table(tmp_path):
    cliffwalk.main(cliffwalk.Args((2, 3), 2, tmp_path / "walk.json"))
    page = "<!-- cliffwalk walk -->\n<!-- end -->"
    assert "| 3 | 14 |" in report.rewrite(page, tmp_path)


def test_a_size_that_would_fill_the_memory_is_refused():
    with pytest.raises(ValueError, match="--sizes 4 40"):
        cliffwalk.Args((4, 40))
