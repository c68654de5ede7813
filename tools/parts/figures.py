"""Figures, from the records of runs and from what the measuring rigs saved. They need the plot extra."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from tools.parts.reading import Run, grouped


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        sys.exit('error: curves need the plot extra: in the plainrl folder, pip install ".[plot]"')
    return Figure(figsize=(width, height), layout="constrained")


def plain(text: str) -> str:
    """Matplotlib reads what lies between two dollar signs as a formula."""
    return text.replace("$", r"\$")


def plot_seeds(panel: Any, group: list[Run], by_time: bool, colour: str) -> None:
    """Thin lines are seeds, and a thick one their mean, as far as all of them go."""
    curves = [np.array(run["curve"]) / [1000, 60, 1] for run in group]
    mean = np.mean([curve[: min(map(len, curves))] for curve in curves], axis=0)
    x = int(by_time)
    label = plain(f"{group[0]['script']}, {group[0]['variant']} (n = {len(group)})")
    for curve in curves:
        panel.plot(curve[:, x], curve[:, 2], color=colour, alpha=0.35, linewidth=0.8)
    panel.plot(mean[:, x], mean[:, 2], ".-", color=colour, linewidth=2, label=label)
    panel.set(title=plain(group[0]["env_id"]), xlabel="minutes of training" if by_time else "thousands of steps")
    panel.grid(True, alpha=0.3)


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


def draw_pooled(studies: dict[str, dict[str, dict[str, Any]]], against: str, path: Path) -> None:
    """A row of panels for each study, with a bar for each variant's 95% interval."""
    heights = [len(arms) for arms in studies.values()]
    figure = new_figure(10, 0.7 * len(heights) + 0.4 * sum(heights))
    panels = figure.subplots(len(heights), 2, squeeze=False, sharey="row", height_ratios=heights)
    titles = {"level": "scaled interquartile mean", "beats": f"chance of beating {against}"}
    for row, (script, arms) in zip(panels, studies.items(), strict=True):
        names = [*map(plain, arms)]
        for panel, (key, title) in zip(row, titles.items(), strict=True):
            value, low, high = np.array([arm[key] for arm in arms.values()]).T
            drawn = np.array([key == "level" or name != against for name in arms])  # the baseline only ties itself
            drawn &= np.array([arm.get("seeds") != 1 for arm in arms.values()])  # one seed has no spread to redraw
            panel.use_sticky_edges = False
            panel.barh(names, (high - low) * drawn, left=np.where(drawn, low, value), height=0.5, alpha=0.4)
            panel.plot(value, names, "k|", markersize=14)
            panel.axvline(arms[against][key][0], color="grey", linestyle=":")
            panel.set(title=plain(f"{script}: {title}"))
        row[0].invert_yaxis()
    figure.savefig(path, dpi=100)
