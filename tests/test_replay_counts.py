import numpy as np
import pytest
from helpers import short, train

from tools import replay_counts, report


def test_the_oldest_rows_follow_the_write_head():
    assert replay_counts.oldest_tenth(np.arange(20), added=20).tolist() == [0, 1]
    assert replay_counts.oldest_tenth(np.arange(20), added=59).tolist() == [19, 0]


def test_the_spread_of_known_counts():
    # Of 1 to 100 the top ten hold 955 in 5,050.
    assert replay_counts.spread(np.arange(100, 0, -1)) == ["100", "50.5", "1", "5", "50", "95", "100", "19%"]


def test_a_uniform_replay_draws_a_row_once_for_each_update_while_a_batch_covers_it(tmp_path):
    flags = "--replay uniform --buffer-size 10 --batch-size 10 --train-every 1 --n-step 1"
    for seed in (1, 2):
        train("ddpg_per", tmp_path / "runs" / str(seed), f"{short('ddpg_per')} {flags} --seed {seed}")
    replay_counts.main(replay_counts.Args((tmp_path / "runs",), tmp_path / "counts.json"))
    page = report.rewrite("<!-- tables counts -->\n<!-- end -->", tmp_path)
    assert "| ddpg_per | default | 2 | 10.0 | 10 | 10 | 10 | 10 | 10 | 50% |" in page


def test_a_folder_with_no_replay_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="no finished run"):
        replay_counts.main(replay_counts.Args((tmp_path,)))
    train("cem", tmp_path, short("cem"))
    with pytest.raises(SystemExit, match="holds no replay"):
        replay_counts.main(replay_counts.Args((tmp_path,)))
