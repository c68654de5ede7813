"""Tables and curves from runs, and the ones in benchmarks.md.

    python tools/report.py runs/study                      print a table of the runs under it, and draw curves.png
    python tools/report.py runs/study --save NAME          also keep them in results/NAME.json
    python tools/report.py                                 rewrite benchmarks.md and its figures from results/

Runs that differ only in their seed make one row. Intervals are 95% percentile bootstraps over seeds; with
fewer than about ten seeds they are too narrow. The bootstrap is seeded: the same runs give the same text.

If a sweep has a variant named `uniform`, the others are compared with it; `rank-huber` is compared with
`uniform-huber`. Those intervals are Welch's, which allow for few seeds. A verdict is "no detectable difference"
when the interval holds 0. --against names another baseline. Seeds that are unfinished, or that only the task's
other rows have, are named in their row.

With --scale, the tasks are pooled: each run's measure is its curve's mean, scaled so that a random policy's score
is 0 and your reference is 1. A table and a figure give each variant's interquartile mean and how it fares against
the baseline:

    python tools/report.py runs/study --scale Hopper-v4=19,3226 Walker2d-v4=3,3946

In benchmarks.md, whatever lies between `<!-- KIND NAME ... -->` and `<!-- end -->` is rewritten from
results/NAME.json. The kinds are the keys of BLOCKS and FIGURES, below; `scores` makes one table of several names.
"""

import itertools
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from tools.reading import Run, every_run, first_crossing, grouped, read_runs, runs_by_folder, to_flags  # noqa: F401
from tools.stats import difference, interquartile_mean, interval, pooled, t_quantile  # noqa: F401

ROOT = Path(__file__).resolve().parents[1]
TD3_STEPS_TO_4000 = 365_000  # on Walker2d: the median of the ten curves in the TD3 authors' repository


@dataclass
class Args:
    """Print tables and draw curves from run folders. With no arguments, rewrite benchmarks.md from results/."""

    folders: tyro.conf.Positional[tuple[Path, ...]] = ()  # run folders, or folders to search for them
    figure: Path = Path("curves.png")  # where their curves are drawn
    save: str | None = None  # keep the runs as results/SAVE.json; one that is there already is kept beside it
    against: str | None = None  # the variant to compare the others with; None is uniform
    scale: tuple[str, ...] = ()  # TASK=RANDOM,REFERENCE for each task, to pool them

    def __post_init__(self) -> None:
        if self.figure.suffix not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--figure {self.figure} must end in .png, .svg or .pdf")


# ---- Tables


def number(value: float) -> str:
    return "never" if math.isinf(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")


def table(header: str, rows: Iterable[Sequence[Any]]) -> str:
    lines = [header.split("|"), ["---"] * (header.count("|") + 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def method(runs: list[Run]) -> str:
    """Each row's command and seeds, and where they ran."""
    lines = []
    for group in grouped(runs).values():
        command = re.sub(r" --seed \d+", "", group[0]["command"])
        lines.append(f"{command} --seed S  # S: {' '.join(str(run['seed']) for run in group)}")
    commits = ", ".join(sorted({run["commit"] for run in runs}))
    cpus = "; or ".join(sorted({run["cpu"] for run in runs}))  # each has commas of its own
    return "\n".join([f"<details><summary>Commit {commits}; CPU {cpus}</summary>\n\n```", *lines, "```\n</details>"])


def absent(group: list[Run], runs: list[Run]) -> list[str]:
    """The seeds that a row has no score for."""
    rivals = [run for run in runs if all(run[key] == group[0][key] for key in ("script", "env_id"))]
    missing = {run["seed"] for run in rivals} - {run["seed"] for run in group}
    unfinished = [f"seed {run['seed']} unfinished" for run in group if not run["curve"]]
    return unfinished + [f"seed {seed} missing" for seed in sorted(missing)]


def scores_table(runs: list[Run]) -> str:
    """The last evaluation of runs that went their whole length."""
    rows, successes = [], any("eval_success" in run for run in runs)
    for key, planned in grouped(runs).items():
        group = [run for run in planned if run["curve"]]
        cells, each = [""] * 4, []
        if group:
            steps, seconds, scores = np.array([run["curve"][-1] for run in group]).T
            cells, each = [number(np.median(steps)), number(np.median(seconds))], [*map(number, scores)]
            for statistic in (lambda x: x.mean(axis=-1), interquartile_mean):
                spread = " ({} to {})".format(*map(number, interval(scores, statistic))) if len(group) > 1 else ""
                cells.append(number(float(statistic(scores))) + spread)
        each += {f"scored on {run['scored_on']}" for run in group if "scored_on" in run}
        told = [run["eval_success"] for run in group if "eval_success" in run]
        success = [f"{np.mean(told):.0%}" if told else ""] * successes
        rows.append([*key, *cells, "; ".join(each + absent(planned, runs)), *success])
    header = "Task|Script|Variant|Steps|Seconds|Mean (95%)|Interquartile mean (95%)|Each seed"
    return table(header + "|Success" * successes, rows)


def scores_block(*files: list[Run]) -> str:
    runs = [run for file in files for run in file]
    return scores_table(runs) + "\n\n" + method(runs)


def crossings_table(runs: list[Run], threshold: float | None = None) -> str:
    """When runs first reached a return: by default, the one that they were to stop at. A miss counts as never."""
    rows = []
    for key, group in grouped(runs).items():
        goals = [threshold, *(run["stop_at_return"] for run in group)]
        goal = next(goal for goal in goals if goal is not None)
        steps, seconds = np.array([first_crossing(run, goal) for run in group]).T
        reached = "; ".join([f"{np.isfinite(steps).sum()} of {len(group)}", *absent(group, runs)])
        figures = np.median(steps), steps.max(), np.median(seconds), seconds.max()
        rows.append([*key, f"{goal:,g}", reached, *map(number, figures)])
    return table("Task|Script|Variant|First crossing of|Seeds|Median steps|Most|Median seconds|Most", rows)


def pool(runs: list[Run], scale: Sequence[str], against: str) -> dict[str, dict[str, Any]]:
    """By variant: `stats.pooled` against the baseline, and the seconds that one seed of every task takes."""
    ends = {}
    for text in scale:
        try:
            task, scores = text.rsplit("=", 1)
            random, reference = map(float, scores.split(","))
            ends[task] = random, 1 / (reference - random)
        except (ValueError, ZeroDivisionError):
            sys.exit(f"error: --scale {text}: write it as TASK=RANDOM,REFERENCE, with two different scores")
    groups, measures, seconds = grouped(runs), {}, {}
    tasks = sorted({key[:2] for key in groups})
    if unscaled := {env_id for env_id, _ in tasks} - ends.keys():
        sys.exit(f"error: --scale has nothing for {min(unscaled)}")
    for variant in sorted({against, *(key[2] for key in groups)}):
        if lacking := [task for task in tasks if (*task, variant) not in groups]:
            sys.exit(f"error: cannot pool: {variant} has no finished run on {lacking[0][0]}")
        own = [groups[*task, variant] for task in tasks]
        means = [np.array([np.mean(run["curve"], axis=0)[2] for run in group]) for group in own]
        measures[variant] = [(x - ends[task][0]) * ends[task][1] for x, (task, _) in zip(means, tasks, strict=True)]
        seconds[variant] = sum(np.mean([run["curve"][-1][1] for run in group]) for group in own)
    return {name: pooled(scores, measures[against]) | {"seconds": seconds[name]} for name, scores in measures.items()}


def pooled_table(arms: dict[str, dict[str, Any]], against: str) -> str:
    rows = []
    for name, arm in arms.items():
        cells = ["{:.2f} ({:.2f} to {:.2f})".format(*arm[key]) for key in ("level", "gain", "beats")]
        rows.append([name, cells[0], *(["", ""] if name == against else cells[1:]), number(arm["seconds"])])
    return table(f"Variant|Interquartile mean (95%)|Gain (95%)|Chance of beating {against} (95%)|Seconds", rows)


def against_uniform(runs: list[Run], against: str | None = None) -> list[list[str]]:
    """A row for each variant that has a uniform counterpart, where both have several seeds.

    `against` names one variant to compare all the others with, in place of their counterparts.
    """
    groups, rows = grouped([run for run in runs if run["curve"]]), []
    for (env_id, script, variant), group in groups.items():
        baseline = against or re.sub(r"^\w+", "uniform", variant)
        others = groups.get((env_id, script, baseline), [])
        if baseline == variant or min(len(group), len(others)) < 2:
            continue
        cells = []
        for measure in (lambda curve: curve[-1][2], lambda curve: np.mean([score for _, _, score in curve])):
            gap, low, high = difference(*(np.array([measure(run["curve"]) for run in x]) for x in (group, others)))
            verdict = "better" if low > 0 else "worse" if high < 0 else "no detectable difference"
            cells += [f"{number(gap)} ({number(low)} to {number(high)})", verdict]
        rows.append([env_id, variant, baseline, *cells])
    return rows


def differences_table(runs: list[Run], against: str | None = None) -> str:
    header = "Task|Variant|Against|Gain in the score (95%)|Verdict|Gain in the curve's mean (95%)|Verdict"
    return table(header, against_uniform(runs, against))


def ingredients_table(runs: list[Run]) -> str:
    """The last scores of each variant, and what it gains on the one named `default`: in those, and over the curve."""
    curves = {key: np.array([run["curve"] for run in group])[..., 2] for key, group in grouped(runs).items()}
    rows = []
    for (env_id, script, variant), own in curves.items():
        last, default = own[:, -1], curves[env_id, script, "default"]
        gains = difference(last, default[:, -1]), difference(own.mean(axis=1), default.mean(axis=1))
        cells = ["{} ({} to {})".format(*map(number, gain)) * (variant != "default") for gain in gains]
        rows.append([env_id, variant, len(own), number(last.mean()), number(last.min()), *cells])
    return table("Task|Variant|Seeds|Mean|Worst seed|Gain (95%)|Gain in the curve's mean (95%)", rows)


def speed_method(speed: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in speed["versions"].items())
    return f"`{speed['command']}` at commit {speed['commit']}; CPU {speed['cpu']}; {versions}."


def ratios_table(speed: dict[str, Any]) -> str:
    rows = []
    for name, sides in speed["rates"].items():
        for label, rates in sides.items():
            ratio = np.divide(rates, next(iter(sides.values())))
            spread = f"{np.median(ratio):.2f} ({ratio.min():.2f} to {ratio.max():.2f})"
            rows.append([name, label, number(np.median(rates)), "1" if label == next(iter(sides)) else spread])
    return table("Comparison|Side|Steps a second|Ratio (lowest to highest)", rows) + "\n\n" + speed_method(speed)


def scaling_table(speed: dict[str, Any]) -> str:
    cells = "{sampler}|{rows:,}|{microseconds:,.0f}|{memory:.2f}|{save_seconds:.1f}"
    rows = [cells.format(**point).split("|") for point in speed["scaling"]]
    return table("Sampler|Rows|Microseconds a step|Memory ratio|Seconds to save", rows) + "\n\n" + speed_method(speed)


def capacity_tables(found: dict[str, Any]) -> str:
    """The tables that tools/rigs/capacity.py or tools/replay_counts.py saved. Their keys are their headers."""
    tables = [
        table(header, [[x if isinstance(x, str) else f"{x:,}" for x in row] for row in rows])
        for header, rows in found["tables"].items()
    ]
    return "\n\n".join([*tables, speed_method(found)])


def cliffwalk_table(found: dict[str, Any]) -> str:
    rows = []
    for point in found["points"]:
        medians = {name: np.median(counts) for name, counts in point["updates"].items()}
        cells = [f"{medians[name]:,.0f} ({min(x):,} to {max(x):,})" for name, x in point["updates"].items()]
        gain = medians["uniform"] / medians["proportional"]
        rows.append([point["states"], f"{point['rows']:,}", *cells, f"{gain:.1f}"])
    header = "|".join(["States|Rows", *map(str.capitalize, medians), "Uniform over proportional"])
    return table(header, rows) + "\n\n" + speed_method(found)


def time_to_walk_table(runs: list[Run], speed: dict[str, Any]) -> str:
    """Our runs' own clocks, and their steps at the rate that was measured turn about with the peer's."""
    steps, clocked = np.median([first_crossing(run, 4000) for run in runs], axis=0)
    rates = {label: np.median(rates) for label, rates in speed["rates"]["td3"].items()}
    theirs = TD3_STEPS_TO_4000 / rates["Stable-Baselines3"]
    sides = [
        ("Stable-Baselines3's TD3: an estimate, at its measured rate", TD3_STEPS_TO_4000, theirs),
        (f"`ddpg_per.py`: the median of {len(runs)} seeds, by their own clocks", steps, clocked),
        ("`ddpg_per.py`: an estimate, those steps at its measured rate", steps, steps / rates["plainrl, its defaults"]),
    ]
    rows = [[name, number(steps), number(seconds / 60), f"{theirs / seconds:.1f}"] for name, steps, seconds in sides]
    return table("To the first evaluation of 4,000|Steps|Minutes|Times quicker", rows)


# ---- Figures


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        sys.exit('error: curves need the plot extra: in the plainrl folder, pip install ".[plot]"')
    return Figure(figsize=(width, height), layout="constrained")


def plot_seeds(panel: Any, group: list[Run], by_time: bool, colour: str) -> None:
    """Thin lines are seeds, and a thick one their mean, as far as all of them go."""
    curves = [np.array(run["curve"]) / [1000, 60, 1] for run in group]
    mean = np.mean([curve[: min(map(len, curves))] for curve in curves], axis=0)
    x, label = int(by_time), f"{group[0]['script']}, {group[0]['variant']} (n = {len(group)})"
    for curve in curves:
        panel.plot(curve[:, x], curve[:, 2], color=colour, alpha=0.35, linewidth=0.8)
    panel.plot(mean[:, x], mean[:, 2], ".-", color=colour, linewidth=2, label=label)
    panel.set(title=group[0]["env_id"], xlabel="minutes of training" if by_time else "thousands of steps")
    panel.grid(True, alpha=0.3)


def draw_overview(runs: list[Run], path: Path) -> None:
    """The tasks side by side, against time."""
    groups = grouped(runs)
    tasks, kinds = sorted({key[0] for key in groups}), sorted({key[1:] for key in groups})
    figure = new_figure(2.8 * len(tasks), 3.2)
    panels = figure.subplots(1, len(tasks), squeeze=False)[0]
    for key, group in groups.items():
        plot_seeds(panels[tasks.index(key[0])], group, True, f"C{kinds.index(key[1:])}")
    for panel in panels:
        panel.legend(fontsize="x-small", loc="lower right")
    panels[0].set_ylabel("evaluation return")
    figure.savefig(path, dpi=100)


def draw(runs: list[Run], path: Path) -> None:
    """A row of panels for each task: against steps, and against time."""
    groups = grouped([run for run in runs if run["curve"]])
    tasks, kinds = sorted({key[0] for key in groups}), sorted({key[1:] for key in groups})
    crowded = len(kinds) > 1  # a legend inside the panel would hide curves
    figure = new_figure(12 if crowded else 10, 3.4 * len(tasks))
    panels = figure.subplots(len(tasks), 2, squeeze=False, sharey="row")
    for (env_id, script, variant), group in groups.items():
        for by_time, panel in zip((False, True), panels[tasks.index(env_id)], strict=True):
            plot_seeds(panel, group, by_time, f"C{kinds.index((script, variant))}")
    for left, right in panels:
        left.set_ylabel("evaluation return")
        if crowded:
            right.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
        else:
            left.legend(fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def draw_pooled(arms: dict[str, dict[str, Any]], against: str, path: Path) -> None:
    figure = new_figure(10, 1 + 0.4 * len(arms))
    titles = {"level": "Interquartile mean of the scaled curve", "beats": f"Chance of beating {against}"}
    for panel, (key, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        value, low, high = np.array([arm[key] for arm in arms.values()]).T
        panel.barh(list(arms), high - low, left=low, height=0.5, alpha=0.4)
        panel.plot(value, list(arms), "k|", markersize=14)
        panel.axvline(arms[against][key][0], color="grey", linestyle=":")
        panel.set(title=title)
    figure.savefig(path, dpi=100)


def draw_cliffwalk(found: dict[str, Any], path: Path) -> None:
    """Lines are medians over seeds, and bands run from the lowest to the highest."""
    figure, rows = new_figure(6, 3.8), [point["rows"] for point in found["points"]]
    panel = figure.subplots()
    for sampler in found["points"][0]["updates"]:
        counts = np.array([point["updates"][sampler] for point in found["points"]])
        panel.loglog(rows, np.median(counts, axis=1), ".-", label=sampler)
        panel.fill_between(rows, counts.min(axis=1), counts.max(axis=1), alpha=0.2)
    panel.set(title="Blind Cliffwalk", xlabel="rows in the replay", ylabel="updates needed")
    panel.grid(True, alpha=0.3)
    panel.legend()
    figure.savefig(path, dpi=100)


# ---- The page

BLOCKS: dict[str, Callable[..., str]] = {
    "scores": scores_block,
    "crossings": lambda runs: crossings_table(runs) + "\n\n" + method(runs),
    "crossings-950": lambda runs: crossings_table(runs, 950),
    "crossings-4000": lambda runs: crossings_table(runs, 4000),
    "differences": differences_table,
    "differences-mse": lambda runs: differences_table(runs, "uniform-mse"),
    "ingredients": lambda runs: ingredients_table(runs) + "\n\n" + method(runs),
    "time-to-walk": time_to_walk_table,
    "ratios": ratios_table,
    "scaling": scaling_table,
    "capacity": capacity_tables,
    "tables": capacity_tables,
    "cliffwalk": cliffwalk_table,
}
FIGURES: dict[str, tuple[Callable[[Any, Path], None], str]] = {  # how each is drawn, and its alternative text
    "curves": (draw, "Learning curves"),
    "overview": (draw_overview, "Scores against minutes of training"),
    "cliffwalk-figure": (draw_cliffwalk, "Updates needed against the size of the problem"),
}


def rewrite(page: str, results: Path, figures: bool = True) -> str:
    """The page with each marked block made afresh. A figure's block also redraws results/NAME.png."""

    def block(match: re.Match) -> str:
        kind, *names = match[1].split()
        data = [json.loads((results / f"{name}.json").read_text()) for name in names]
        if kind in FIGURES and figures:
            FIGURES[kind][0](data[0], results / f"{names[0]}.png")
        text = f"![{FIGURES[kind][1]}](results/{names[0]}.png)" if kind in FIGURES else BLOCKS[kind](*data)
        return f"<!-- {match[1]} -->\n{text}\n\n<!-- end -->"

    return re.sub(r"<!-- (\S+ [^>]+) -->\n.*?<!-- end -->", block, page, flags=re.DOTALL)


def save(runs: list[Run], path: Path) -> None:
    text = "[\n" + ",\n".join(json.dumps(run) for group in grouped(runs).values() for run in group) + "\n]\n"
    if path.exists() and path.read_text() != text:
        names = (path.with_suffix(f".old-{n}.json") for n in itertools.count(1))
        print(f"replacing {path}; the old one is now {path.rename(next(x for x in names if not x.exists()))}")
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


def main(args: Args) -> None:
    if not args.folders:
        if args.save:
            sys.exit(f"error: --save {args.save} needs run folders")
        page = ROOT / "benchmarks.md"
        page.write_text(rewrite(page.read_text(), ROOT / "results"))
        return
    for folder in args.folders:
        if not any(folder.rglob("config.json")):
            sys.exit(f"error: there is no run under {folder}")
    planned = list(every_run(args.folders).values())
    runs = [run for run in planned if run["curve"]] or sys.exit("error: none of the runs has finished")
    if args.against not in (None, *(variants := sorted({run["variant"] for run in runs}))):
        sys.exit(f"error: --against {args.against} is not among the variants, which are {variants}")
    stopping = {key: any(run["stop_at_return"] is not None for run in group) for key, group in grouped(planned).items()}
    for make_table, stops in ((scores_table, False), (crossings_table, True)):
        if chosen := [run for key, group in grouped(planned).items() if stopping[key] == stops for run in group]:
            print(make_table(chosen), end="\n\n")
    if against_uniform(whole := [run for run in runs if run["stop_at_return"] is None], args.against):
        print(differences_table(whole, args.against), end="\n\n")
    if args.save:
        save(planned, ROOT / "results" / f"{args.save}.json")
    draw(runs, args.figure)
    print(f"curves are in {args.figure}")
    if args.scale:
        arms = pool(whole, args.scale, against := args.against or "uniform")
        draw_pooled(arms, against, figure := args.figure.with_stem(f"{args.figure.stem}-pooled"))
        print(f"\n{pooled_table(arms, against)}\n\nits figure is {figure}")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except OSError as error:
        sys.exit(f"error: {error}")
