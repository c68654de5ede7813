"""Markdown tables, from the records of runs and from what the measuring rigs saved."""

import math
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tools.parts.reading import Run, first_crossing, grouped
from tools.parts.stats import difference, interquartile_mean, interval, pooled

Scales = dict[str, Sequence[float]]  # by task: a random policy's score, and the reference
Arms = dict[str, dict[str, Any]]  # by variant: what `pool` gives


def number(value: float) -> str:
    return "never" if math.isinf(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")


def cell(value: Any) -> str:
    """Escaped, so that a user's text neither ends the cell nor starts a formula."""
    return re.sub(r"([|$])", r"\\\1", str(value))


def table(header: str, rows: Iterable[Sequence[Any]]) -> str:
    lines = [header.split("|"), ["---"] * (header.count("|") + 1), *rows]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def folded(summary: str, text: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{text}\n</details>"


def method(runs: list[Run]) -> str:
    """One line: the command, with ... for the flags that not all runs share; the seeds; and where they ran."""
    commands = [shlex.split(run["command"]) for run in runs]
    first, *others = [flags_of(command) for command in commands]
    shared = [flag for flag in first if all(flag in flags for flags in others)]
    program = commands[0][:2] if len({run["script"] for run in runs}) == 1 else ["python", "SCRIPT"]
    differing = ["..."] * any(len(flags) > len(shared) for flags in (first, *others))
    command = shlex.join([*program, *(word for flag in shared for word in flag), *differing, "--seed", "S"])
    seeds = sorted({run["seed"] for run in runs})
    listed = f"{seeds[0]} to {seeds[-1]}" if 2 < len(seeds) == seeds[-1] - seeds[0] + 1 else ", ".join(map(str, seeds))
    commits = ", ".join(sorted({run["commit"] for run in runs}))
    cpus = "; or ".join(sorted({run["cpu"] for run in runs}))  # each has commas of its own
    return f"`{command}` for S = {listed}, at commit {commits}; CPU {cpus}."


def flags_of(command: list[str]) -> list[list[str]]:
    """Each flag with its values, but for the seed."""
    starts = [index for index, word in enumerate(command) if word.startswith("--")]
    return [command[start:end] for start, end in pairwise([*starts, len(command)]) if command[start] != "--seed"]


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


def crossings_table(runs: list[Run]) -> str:
    """When runs first reached the return that they were to stop at. A miss counts as never."""
    rows = []
    for key, group in grouped(runs).items():
        goal = next(run["stop_at_return"] for run in group if run["stop_at_return"] is not None)
        steps, seconds = np.array([first_crossing(run, goal) for run in group]).T
        reached = "; ".join([f"{np.isfinite(steps).sum()} of {len(group)}", *absent(group, runs)])
        figures = np.median(steps), steps.max(), np.median(seconds), seconds.max()
        rows.append([*key, f"{goal:,g}", reached, *map(number, figures)])
    return table("Task|Script|Variant|First crossing of|Seeds|Median steps|Most|Median seconds|Most", rows)


def race_block(rivals: list[Run], own: list[Run]) -> str:
    """Runs that stopped at a return, beside ddpg_per's whole runs on the same tasks and seeds."""
    goals = {(run["env_id"], run["seed"]): run["stop_at_return"] for run in rivals}
    matching = [run for run in own if run["script"] == "ddpg_per" and (run["env_id"], run["seed"]) in goals]
    timed = [run | {"stop_at_return": goals[run["env_id"], run["seed"]]} for run in matching]
    return crossings_table(rivals + timed) + "\n\n" + method(rivals)


def pool(runs: list[Run], scales: Scales, against: str) -> Arms:
    """By variant: `stats.pooled` against the baseline, the seconds for one seed of every task, and the fewest seeds."""
    groups, measures, seconds = grouped(runs), {}, {}
    tasks = sorted({key[:2] for key in groups})
    if unscaled := {env_id for env_id, _ in tasks} - scales.keys():
        sys.exit(f"error: --scale has nothing for {min(unscaled)}")
    for variant in sorted({against, *(key[2] for key in groups)}):
        if lacking := [task for task in tasks if (*task, variant) not in groups]:
            sys.exit(f"error: cannot pool: {variant} has no finished run on {lacking[0][0]}")
        own = [groups[*task, variant] for task in tasks]
        measures[variant] = [scaled_means(group, scales) for group in own]
        seconds[variant] = sum(np.mean([run["curve"][-1][1] for run in group]) for group in own)
    return {
        name: pooled(scores, measures[against])
        | {"seconds": seconds[name], "seeds": min(map(len, scores + measures[against]))}
        for name, scores in measures.items()
    }


def scaled_means(group: list[Run], scales: Scales) -> np.ndarray:
    """Each seed's mean over its curve, where a random policy's score is 0 and the task's reference is 1."""
    random, reference = scales[group[0]["env_id"]]
    return (np.array([np.mean(run["curve"], axis=0)[2] for run in group]) - random) / (reference - random)


def pool_each_script(runs: list[Run], scales: Scales) -> dict[str, Arms]:
    scripts = sorted({run["script"] for run in runs})
    return {name: pool([run for run in runs if run["script"] == name], scales, "uniform") for name in scripts}


def pooled_table(studies: dict[str, Arms], against: str) -> str:
    rows = []
    for script, arms in studies.items():
        for name, arm in arms.items():
            form = "{:.2f} (too few seeds)" if arm.get("seeds") == 1 else "{:.2f} ({:.2f} to {:.2f})"
            level, *others = (form.format(*arm[key]) for key in ("level", "gain", "beats"))
            rows.append([script, name, level, *(cell * (name != against) for cell in others), number(arm["seconds"])])
    return table(f"Script|Variant|Interquartile mean (95%)|Gain (95%)|Chance of beating {against} (95%)|Seconds", rows)


def study_block(runs: list[Run], scales: Scales) -> str:
    """The pooled table; each task's own figures, folded under it; and the command."""
    groups, rows = grouped(runs), []
    for (task, script, variant), group in groups.items():
        own, uniform = scaled_means(group, scales), scaled_means(groups[task, script, "uniform"], scales)
        compared = variant != "uniform" and min(len(own), len(uniform)) > 1
        gain = "{:.2f} ({:.2f} to {:.2f})".format(*difference(own, uniform)) if compared else ""
        ends, last = "{:,} to {:,}".format(*scales[task]), np.mean([run["curve"][-1][2] for run in group])
        rows.append([task, ends, variant, len(group), f"{own.mean():.2f}", gain, number(last)])
    tasks = table("Task|Scale|Variant|Seeds|Scaled curve's mean|Gain (95%)|Last score", rows)
    return "\n\n".join(
        [pooled_table(pool_each_script(runs, scales), "uniform"), folded("Each task", tasks + "\n"), method(runs)]
    )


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
    tables = []
    for header, rows in found["tables"].items():
        lines = [header.split("|"), *([x if isinstance(x, str) else f"{x:,}" for x in row] for row in rows)]
        first, *rest = zip(*lines, strict=True) if len(rows) > len(lines[0]) else lines  # a tall one lies on its side
        tables.append(table("|".join(first), rest))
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
