"""Tables and curves from runs, and the ones in benchmarks.md.

    python tools/report.py runs/study                      print a table of the runs under it, and draw curves.png
    python tools/report.py runs/study --save NAME          also keep them in results/NAME.json
    python tools/report.py                                 rewrite benchmarks.md and its figures from results/

Runs that differ only in their seed make one row. Intervals are 95% percentile bootstraps over seeds; with
fewer than about ten seeds they are too narrow. The bootstrap is seeded: the same runs give the same text.

If a sweep has a variant named `uniform`, the others are compared with it; `rank-huber` is compared with
`uniform-huber`. Those intervals are Welch's, which allow for few seeds. A verdict is "no detectable difference"
when the interval holds 0.

In benchmarks.md, whatever lies between `<!-- KIND NAME ... -->` and `<!-- end -->` is rewritten from
results/NAME.json. The kinds are the keys of BLOCKS and FIGURES, below.
"""

import json
import math
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro

ROOT = Path(__file__).resolve().parents[1]
TD3_STEPS_TO_4000 = 365_000  # on Walker2d: the median of the ten curves in the TD3 authors' repository
Run = dict[str, Any]


@dataclass
class Args:
    """Print tables and draw curves from run folders. With no arguments, rewrite benchmarks.md from results/."""

    folders: tyro.conf.Positional[tuple[Path, ...]] = ()  # run folders, or folders to search for them
    figure: Path = Path("curves.png")  # where their curves are drawn
    save: str | None = None  # keep the runs as results/SAVE.json

    def __post_init__(self) -> None:
        if self.figure.suffix not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--figure {self.figure} must end in .png, .svg or .pdf")


# ---- Reading runs


def read_runs(folders: Iterable[Path]) -> list[Run]:
    """The finished runs under the folders, each labelled by what sets it apart from others of its script and env."""
    return list(runs_by_folder(folders).values())


def runs_by_folder(folders: Iterable[Path]) -> dict[Path, Run]:
    found, settings = {}, []
    for config_file in sorted({path.resolve() for folder in folders for path in folder.rglob("config.json")}):
        folder = config_file.parent
        if not (folder / "result.json").exists():
            print(f"left out, as it has not finished: {folder}", file=sys.stderr)
            continue
        try:
            config, result = json.loads(config_file.read_text()), json.loads((folder / "result.json").read_text())
            args, record = config["args"], folder / "sweep.json"
            run = {"script": config["script"], **{key: args[key] for key in ("env_id", "seed", "stop_at_return")}}
            command = ["python", f"algos/{config['script']}.py", *to_flags(args, set(args) - {"run_dir", "resume"})]
            run |= {"command": shlex.join(command), "variant": "", "commit": "unknown", "cpu": "unknown"}
            run |= json.loads(record.read_text()) if record.exists() else {}
            run["curve"] = [[steps, round(seconds, 2), round(score, 3)] for steps, seconds, score in result["curve"]]
        except (ValueError, LookupError, TypeError) as error:
            sys.exit(f"error: cannot read the run in {folder}: {error!r}")
        found[folder] = run
        settings.append({key: value for key, value in args.items() if key not in ("seed", "run_dir", "resume")})
    runs = list(found.values())
    task = [(run["script"], run["env_id"]) for run in runs]
    names = [run["variant"] for run in runs]
    for i, run in enumerate(runs):  # a sweep's name for the variant stands, unless it covers different settings
        rivals = [j for j in range(len(runs)) if task[j] == task[i] and names[i] in ("", names[j])]
        differing = {key for j in rivals for key in settings[i] if settings[j].get(key) != settings[i][key]}
        run["variant"] = " ".join([names[i], *to_flags(settings[i], differing)]).strip() or "default"
    return found


def to_flags(args: dict[str, Any], keys: set[str]) -> list[str]:
    words = []
    for key, value in args.items():
        if key in keys and isinstance(value, bool):
            words.append(f"--{'' if value else 'no-'}{key.replace('_', '-')}")
        elif key in keys:
            values = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
            words += [f"--{key.replace('_', '-')}", *map(str, values)]
    return words


def grouped(runs: list[Run]) -> dict[tuple[str, str, str], list[Run]]:
    groups: dict[tuple[str, str, str], list[Run]] = {}
    for run in sorted(runs, key=lambda run: (run["env_id"], run["script"], run["variant"], run["seed"])):
        groups.setdefault((run["env_id"], run["script"], run["variant"]), []).append(run)
    return groups


# ---- Statistics


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Along the last axis, the mean without the lowest and highest quarter, each rounded down to whole runs."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(axis=-1)


def interval(scores: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray]) -> tuple[float, float]:
    low, high = np.percentile(statistic(np.random.default_rng(0).choice(scores, (10_000, len(scores)))), [2.5, 97.5])
    return low, high


def difference(a: np.ndarray, b: np.ndarray) -> tuple[float, float, float]:
    """The mean of `a` less the mean of `b`, and the two ends of Welch's 95% interval for that."""
    gap, variances = a.mean() - b.mean(), np.array([x.var(ddof=1) / len(x) for x in (a, b)])
    if not variances.any():
        return gap, gap, gap
    freedom = variances.sum() ** 2 / (variances**2 / [len(a) - 1, len(b) - 1]).sum()
    reach = t_quantile(0.95, freedom) * math.sqrt(variances.sum())
    return gap, gap - reach, gap + reach


def t_quantile(share: float, freedom: float) -> float:
    """The t for which that share of Student's distribution lies between -t and t.

    With t = sqrt(freedom) * tan(angle), the angle's density is cos(angle)^(freedom - 1), which is summed here.
    """
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(share, mass / mass[-1], edges[1:]))


def first_crossing(run: Run, threshold: float) -> tuple[float, float]:
    """The steps and seconds of the first evaluation that reaches the threshold; infinite if none does."""
    return next(((steps, seconds) for steps, seconds, score in run["curve"] if score >= threshold), (math.inf,) * 2)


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


def scores_table(runs: list[Run]) -> str:
    """The last evaluation of runs that went their whole length."""
    rows = []
    for key, group in grouped(runs).items():
        steps, seconds, scores = np.array([run["curve"][-1] for run in group]).T
        cells = []
        for statistic in (lambda x: x.mean(axis=-1), interquartile_mean):
            spread = " ({} to {})".format(*map(number, interval(scores, statistic))) if len(group) > 1 else ""
            cells.append(number(float(statistic(scores))) + spread)
        each = "; ".join(map(number, scores))
        rows.append([*key, number(np.median(steps)), number(np.median(seconds)), *cells, each])
    return table("Task|Script|Variant|Steps|Seconds|Mean (95%)|Interquartile mean (95%)|Each seed", rows)


def crossings_table(runs: list[Run], threshold: float | None = None) -> str:
    """When runs first reached a return: by default, the one that they were to stop at. A miss counts as never."""
    rows = []
    for key, group in grouped(runs).items():
        goal = group[0]["stop_at_return"] if threshold is None else threshold
        steps, seconds = np.array([first_crossing(run, goal) for run in group]).T
        reached = f"{np.isfinite(steps).sum()} of {len(group)}"
        figures = np.median(steps), steps.max(), np.median(seconds), seconds.max()
        rows.append([*key, f"{goal:,g}", reached, *map(number, figures)])
    return table("Task|Script|Variant|First crossing of|Seeds|Median steps|Most|Median seconds|Most", rows)


def against_uniform(runs: list[Run], against: str | None = None) -> list[list[str]]:
    """A row for each variant that has a uniform counterpart, where both have several seeds.

    `against` names one variant to compare all the others with, in place of their counterparts.
    """
    groups, rows = grouped(runs), []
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
    """The tables that tools/capacity.py or tools/replay_counts.py saved. Their keys are their headers."""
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


def draw(runs: list[Run], path: Path) -> None:
    """A row of panels for each task. Thin lines are seeds, and a thick one their mean, as far as all of them go."""
    groups = grouped(runs)
    tasks, kinds = sorted({key[0] for key in groups}), sorted({key[1:] for key in groups})
    crowded = len(kinds) > 1  # a legend inside the panel would hide curves
    figure = new_figure(12 if crowded else 10, 3.4 * len(tasks))
    panels = figure.subplots(len(tasks), 2, squeeze=False, sharey="row")
    for (env_id, script, variant), group in groups.items():
        curves = [np.array(run["curve"]) / [1000, 60, 1] for run in group]
        mean = np.mean([curve[: min(map(len, curves))] for curve in curves], axis=0)
        colour, label = f"C{kinds.index((script, variant))}", f"{script}, {variant} (n = {len(group)})"
        for x, panel in enumerate(panels[tasks.index(env_id)]):
            for curve in curves:
                panel.plot(curve[:, x], curve[:, 2], color=colour, alpha=0.35, linewidth=0.8)
            panel.plot(mean[:, x], mean[:, 2], ".-", color=colour, linewidth=2, label=label)
            panel.set(title=env_id, xlabel=("thousands of steps", "minutes of training")[x])
            panel.grid(True, alpha=0.3)
    for left, right in panels:
        left.set_ylabel("evaluation return")
        if crowded:
            right.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
        else:
            left.legend(fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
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
    "scores": lambda runs: scores_table(runs) + "\n\n" + method(runs),
    "crossings": lambda runs: crossings_table(runs) + "\n\n" + method(runs),
    "crossings-950": lambda runs: crossings_table(runs, 950),
    "crossings-4000": lambda runs: crossings_table(runs, 4000),
    "differences": differences_table,
    "differences-mse": lambda runs: differences_table(runs, "uniform-mse"),
    "time-to-walk": time_to_walk_table,
    "ratios": ratios_table,
    "scaling": scaling_table,
    "capacity": capacity_tables,
    "tables": capacity_tables,
    "cliffwalk": cliffwalk_table,
}
FIGURES: dict[str, tuple[Callable[[Any, Path], None], str]] = {  # how each is drawn, and its alternative text
    "curves": (draw, "Learning curves"),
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
    runs = read_runs(args.folders) or sys.exit("error: none of the runs has finished")
    for make_table, stopping in ((scores_table, False), (crossings_table, True)):
        if chosen := [run for run in runs if (run["stop_at_return"] is not None) == stopping]:
            print(make_table(chosen), end="\n\n")
    if against_uniform(whole := [run for run in runs if run["stop_at_return"] is None]):
        print(differences_table(whole), end="\n\n")
    if args.save:
        lines = ",\n".join(json.dumps(run) for group in grouped(runs).values() for run in group)
        (ROOT / "results" / f"{args.save}.json").write_text(f"[\n{lines}\n]\n")
    draw(runs, args.figure)
    print(f"curves are in {args.figure}")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except OSError as error:
        sys.exit(f"error: {error}")
