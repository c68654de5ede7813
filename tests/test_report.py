import json
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

from tools import report
from tools.parts import figures, reading, stats, tables


def write_run(folder, seed, scores, **args):
    folder.mkdir(parents=True)
    args = {"env_id": "Toy-v0", "seed": seed, "stop_at_return": None, "replay": "lap"} | args
    (folder / "config.json").write_text(json.dumps({"script": "toy", "args": args}))
    curve = [[1000 * i, 10 * i, score] for i, score in enumerate(scores, 1)]
    (folder / "result.json").write_text(json.dumps({"curve": curve}))


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert stats.interquartile_mean(np.array([1000, 1, 2, 3, 6, -50, 0, 9])) == 3
    assert stats.interquartile_mean(np.array([1, 2, 6])) == 3


def test_the_bootstrap_interval_of_a_mean_is_two_standard_errors():
    scores = np.array([-1.0, 1] * 200)
    assert stats.interval(scores, lambda x: x.mean(-1)) == pytest.approx((-1.96 / 20, 1.96 / 20), abs=0.005)


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 12.706), (2, 4.303), (8, 2.306), (120, 1.980)])
def test_students_t_is_as_tabled(freedom, tabled):
    assert stats.t_quantile(0.95, freedom) == pytest.approx(tabled, abs=0.001)


def test_welchs_interval():
    spread = np.array([1.0, 2, 3, 4, 5])  # its mean has a variance of 1/2
    assert stats.difference(spread + 10, spread) == pytest.approx((10, 10 - 2.306, 10 + 2.306), abs=0.001)
    reach = 2.776 * 0.5**0.5  # against a constant there are 4 degrees of freedom, not 6
    assert stats.difference(spread, np.zeros(3)) == pytest.approx((3, 3 - reach, 3 + reach), abs=0.001)
    assert stats.difference(np.ones(2), np.ones(3)) == (0, 0, 0)


def test_a_variant_is_compared_with_uniform_under_its_own_loss(tmp_path, capsys):
    starts_and_ends = {
        "uniform-mse": (0, 0),
        "uniform-huber": (0, 20),
        "rank-mse": (-20, 10),
        "lap-huber": (20, 21),
        "lap-alone": (0, 0),
    }
    for variant, (start, end) in starts_and_ends.items():
        for seed in range(5):
            write_run(folder := tmp_path / f"{variant}{seed}", seed, [start + seed, end + seed])
            (folder / "sweep.json").write_text(json.dumps({"variant": variant}))
    assert [" ".join(row[1:]) for row in tables.against_uniform(reading.read_runs([tmp_path]))] == [
        "lap-huber uniform-huber 1.00 (-1.31 to 3.31) no detectable difference 10.5 (8.19 to 12.8) better",
        "rank-mse uniform-mse 10.0 (7.69 to 12.3) better -5.00 (-7.31 to -2.69) worse",
    ]
    rows = tables.against_uniform(reading.read_runs([tmp_path]), against="uniform-mse")
    assert [row[1] for row in rows] == ["lap-alone", "lap-huber", "rank-mse", "uniform-huber"]
    assert " ".join(rows[-1][2:]) == "uniform-mse 20.0 (17.7 to 22.3) better 10.0 (7.69 to 12.3) better"
    report.main(report.Args((tmp_path,), figure=tmp_path / "curves.png"))
    assert "| rank-mse | uniform-mse |" in capsys.readouterr().out


def test_rows_hold_the_last_evaluation_and_split_by_settings(tmp_path, capsys):
    write_run(tmp_path / "a", 1, [999, 10])
    write_run(tmp_path / "b", 2, [999, 20])
    write_run(tmp_path / "c", 1, [0, 5], replay="rank")
    write_run(tmp_path / "d", 2, [0, 5], replay="rank")
    (tmp_path / "d" / "result.json").unlink()
    report.main(report.Args((tmp_path,), figure=tmp_path / "curves.png"))
    output = capsys.readouterr()
    assert "| --replay lap | 2,000 | 20.0 | 15.0 (10.0 to 20.0) | 15.0 (10.0 to 20.0) | 10.0; 20.0 |" in output.out
    assert "| --replay rank | 2,000 | 20.0 | 5.00 | 5.00 | 5.00; seed 2 unfinished |" in output.out
    assert "has not finished" in output.err
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_copy_counts_once_and_absent_seeds_show(tmp_path, capsys):
    for name, seed in {"a": 1, "copy": 1, "b": 2}.items():
        write_run(tmp_path / name, seed, [10 * seed])
    write_run(tmp_path / "c", 1, [5], replay="rank")
    (tmp_path / "c" / "result.json").write_text(json.dumps({"curve": [[1, 1, 5]], "eval_success": 0.25}))
    (tmp_path / "never").mkdir()
    record = {"command": "python algos/toy.py --env-id Toy-v0 --bad --seed 2", "variant": "crashed"}
    (tmp_path / "never" / "sweep.json").write_text(json.dumps(record))
    report.main(report.Args((tmp_path,), figure=tmp_path / "curves.png"))
    table = capsys.readouterr().out
    assert "| 10.0; 20.0 |  |" in table and "| 5.00; seed 2 missing | 25% |" in table
    assert "| crashed |  |  |  |  | seed 2 unfinished; seed 1 missing |" in table


def test_saving_keeps_the_file_that_it_replaces(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(report, "ROOT", tmp_path)
    for score in (1, 2):
        write_run(tmp_path / str(score), 1, [score])
        report.main(report.Args((tmp_path / str(score),), tmp_path / "curves.png", save="toy"))
    saved = [json.loads((tmp_path / "results" / name).read_text()) for name in ("toy.old-1.json", "toy.json")]
    assert [runs[0]["curve"][0][2] for runs in saved] == [1, 2] and capsys.readouterr().out.count("replacing") == 1


def test_tasks_are_pooled_on_their_own_scales_against_a_chosen_baseline(tmp_path, capsys):
    curves = {"base": {"A": [0, 4], "B": [110, 130]}, "mine": {"A": [6, 10], "B": [120, 120]}}
    for variant, tasks in curves.items():
        for env_id, curve in tasks.items():
            for seed in (1, 2):
                write_run(folder := tmp_path / f"{variant}{env_id}{seed}", seed, curve, env_id=env_id)
                (folder / "sweep.json").write_text(json.dumps({"variant": variant}))
    report.main(report.Args((tmp_path,), tmp_path / "x.png", against="base", scale=("A=0,10", "B=100,200")))
    output = capsys.readouterr().out  # base is 0.2 on both; mine is 0.8 and 0.2, a win and a tie
    assert "| mine | 0.50 (0.50 to 0.50) | 0.30 (0.30 to 0.30) | 0.75 (0.75 to 0.75) | 40.0 |" in output
    assert "| A | mine | base |" in output and (tmp_path / "x-pooled.png").exists()
    with pytest.raises(SystemExit, match="not among the variants"):
        report.main(report.Args((tmp_path,), against="uniform"))


def test_a_seed_that_never_crosses_still_counts(tmp_path):
    for seed, scores in enumerate([[7], [0, 0, 9], [0, 0, 0]]):
        write_run(tmp_path / str(seed), seed, scores, stop_at_return=7)
    assert "| 7 | 2 of 3 | 3,000 | never | 30.0 | never |" in tables.crossings_table(reading.read_runs([tmp_path]))


def test_a_race_times_our_runs_to_the_rivals_goal_on_its_seeds():
    shared = {"env_id": "Toy-v0", "variant": "default", "command": "python x.py", "commit": "c", "cpu": "c"}
    rival = shared | {"script": "peer", "seed": 1, "stop_at_return": 5, "curve": [[10, 30, 1], [20, 60, 5]]}
    ours = shared | {"script": "ddpg_per", "seed": 1, "stop_at_return": None}
    ours["curve"] = [[100, 2, 4], [200, 4, 6], [300, 6, 9]]
    text = tables.race_block([rival], [ours, ours | {"seed": 2}, ours | {"script": "sac_per"}])
    assert "| ddpg_per | default | 5 | 1 of 1 | 200 | 200 | 4.00 | 4.00 |" in text
    assert "| peer | default | 5 | 1 of 1 | 20.0 | 20.0 | 60.0 | 60.0 |" in text
    assert "sac_per" not in text


def test_small_scores_keep_their_digits():
    assert [tables.number(x) for x in (-0.04, 0.75, 99.97, 4321.5)] == ["-0.0400", "0.750", "100", "4,322"]


def test_a_folder_with_no_run_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="no run under"):
        report.main(report.Args((tmp_path,)))


def test_only_marked_blocks_are_rewritten(tmp_path):
    write_run(tmp_path / "a", 1, [42])
    (tmp_path / "toy.json").write_text(json.dumps(reading.read_runs([tmp_path])))
    page = report.rewrite("before\n<!-- scores toy -->\nstale\n<!-- end -->\nafter\n", tmp_path)
    assert page.startswith("before\n") and page.endswith("\nafter\n") and "42.0" in page and "stale" not in page
    assert report.rewrite(page, tmp_path) == page


def test_several_results_make_one_table_and_one_is_drawn(tmp_path, monkeypatch):
    for name, score in (("a", 42), ("b", 17)):
        write_run(tmp_path / name, 1, [0, 0, score], env_id=name)
        (tmp_path / f"{name}.json").write_text(json.dumps(reading.read_runs([tmp_path / name])))
    figure = figures.new_figure(4, 3)
    monkeypatch.setattr(figures, "new_figure", lambda *size: figure)
    page = report.rewrite("<!-- scores a b -->\n<!-- end -->\n<!-- curves a -->\n<!-- end -->", tmp_path)
    assert page.count("| Task |") == 1 and "42.0" in page and "17.0" in page and (tmp_path / "a.png").exists()
    assert [panel.lines[-1].get_xydata()[-1].tolist() for panel in figure.axes] == [[3, 42], [0.5, 42]]


def record(task, script, variant, seed, curve):
    where = {"command": "", "commit": "", "cpu": ""}
    return {"env_id": task, "script": script, "variant": variant, "seed": seed, "curve": curve} | where


def test_a_study_pools_each_script_over_its_own_tasks(tmp_path):
    means = {("A", "one"): (2, 6), ("B", "two"): (150, 125)}  # uniform's and lap's
    runs = [
        record(task, script, variant, seed, [[1, 5, mean - 1], [2, 10, mean + 1]])
        for (task, script), both in means.items()
        for variant, mean in zip(("uniform", "lap"), both, strict=True)
        for seed in (1, 2)
    ]
    (tmp_path / "runs.json").write_text(json.dumps(runs))
    (tmp_path / "ends.json").write_text(json.dumps({"A": [0, 10], "B": [100, 200]}))
    page = report.rewrite("<!-- study runs ends -->\n<!-- end -->\n<!-- pooled runs ends -->\n<!-- end -->", tmp_path)
    assert "| one | lap | 0.60 (0.60 to 0.60) | 0.40 (0.40 to 0.40) | 1.00 (1.00 to 1.00) | 10.0 |" in page
    assert "| two | lap | 0.25 (0.25 to 0.25) | -0.25 (-0.25 to -0.25) | 0.00 (0.00 to 0.00) | 10.0 |" in page
    assert "| B | 100 to 200 | lap | 2 | 0.25 | -0.25 (-0.25 to -0.25) | 126 |" in page
    assert (tmp_path / "runs.png").exists()


@pytest.mark.parametrize("short", ["uniform", "lap"])
def test_a_task_with_one_seed_leaves_the_pool_without_intervals(short):
    runs = [
        record(task, "toy", variant, seed, [[1, 5, score]])
        for task in "AB"
        for variant, score in (("uniform", 2), ("lap", 6))
        for seed in (1, 2)
        if (task, variant, seed) != ("B", short, 2)
    ]
    text = tables.pooled_table(tables.pool_each_script(runs, {"A": [0, 10], "B": [0, 10]}), "uniform")
    assert "| lap | 0.60 (too few seeds) | 0.40 (too few seeds) | 1.00 (too few seeds) | 10.0 |" in text


@pytest.mark.parametrize("text", ["A", "A=1", "A=1,1", "A=1,x", "A=0,nan", "A=1,2,3"])
def test_a_scale_needs_two_different_scores(text):
    with pytest.raises(SystemExit, match="TASK=RANDOM,REFERENCE"):
        report.parse_scales([text])


def test_benchmarks_md_is_what_the_results_give():
    page = (ROOT / "benchmarks.md").read_text()
    assert "<!-- end -->" in page and report.rewrite(page, ROOT / "results", figures=False) == page


@pytest.mark.parametrize("text", ["a|b", "$x_{$", r"$\nope$ | $"])
def test_a_users_text_stays_text(text, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for seed in (1, 2):
        write_run(tmp_path / f"plain{seed}", seed, [1, seed], replay="uniform")
        write_run(tmp_path / f"odd{seed}", seed, [1, 2 + seed], replay=text)
    scale = ("Toy-v0=0,1",)
    report.main(report.Args((Path("~"),), Path("~/curves.png"), against="--replay uniform", scale=scale))
    rows = [re.split(r"(?<!\\)\|", line) for line in capsys.readouterr().out.split("\n\n")[0].splitlines()]
    assert len({len(row) for row in rows}) == 1 and (tmp_path / "curves-pooled.png").exists()
    assert f" --replay {text} " in [re.sub(r"\\([|$])", r"\1", row[3]) for row in rows]


@pytest.mark.parametrize(
    ("other", "script", "shown"),
    [
        ("--env-id A --hidden 8 8", "toy", "python algos/toy.py --env-id A --hidden 8 8 --seed S"),
        ("--env-id A --hidden 8 4", "toy", "python algos/toy.py --env-id A ... --seed S"),
        ("--hidden 8 8 --env-id A --no-double", "other", "python SCRIPT --env-id A --hidden 8 8 ... --seed S"),
    ],
)
def test_a_tables_command_has_what_its_runs_share(other, script, shown):
    runs = [
        {"script": name, "command": f"python algos/{name}.py {flags} --seed {seed}", "seed": seed}
        for name, flags, seed in [("toy", "--env-id A --hidden 8 8", 10), (script, other, 9)]
    ]
    runs = [run | {"commit": "abc", "cpu": "Z80"} for run in runs]
    assert tables.method(runs) == f"`{shown}` for S = 9, 10, at commit abc; CPU Z80."
