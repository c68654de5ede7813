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
results/NAME.json. The kinds are the keys of BLOCKS and FIGURES, below; `scores` makes one table of several names,
`race` takes a rival's runs and then ours, and `study` and `pooled` take a second name, of a file that has each task's
[RANDOM, REFERENCE].
"""

import itertools
import json
import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from tools.parts.figures import draw, draw_pooled
from tools.parts.reading import Run, every_run, grouped
from tools.parts.tables import (
    Scales,
    against_uniform,
    capacity_tables,
    cliffwalk_table,
    crossings_table,
    differences_table,
    method,
    pool,
    pool_each_script,
    pooled_table,
    race_block,
    ratios_table,
    scaling_table,
    scores_block,
    scores_table,
    study_block,
)

ROOT = Path(__file__).resolve().parents[1]


@dataclass
class Args:
    """Print tables and draw curves from run folders. With no arguments, rewrite benchmarks.md from results/."""

    folders: tyro.conf.Positional[tuple[Path, ...]] = ()  # run folders, or folders to search for them
    figure: Path = Path("curves.png")  # where their curves are drawn
    save: str | None = None  # keep the runs as results/SAVE.json; one that is there already is kept beside it
    against: str | None = None  # the variant to compare the others with; None is uniform
    scale: tuple[str, ...] = ()  # TASK=RANDOM,REFERENCE for each task, to pool them

    def __post_init__(self) -> None:
        self.folders = tuple(folder.expanduser() for folder in self.folders)
        self.figure = self.figure.expanduser()
        if self.figure.suffix not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--figure {self.figure} must end in .png, .svg or .pdf")


# ---- The page

BLOCKS: dict[str, Callable[..., str]] = {
    "scores": scores_block,
    "study": study_block,
    "crossings": lambda runs: crossings_table(runs) + "\n\n" + method(runs),
    "race": race_block,
    "compared": lambda runs: differences_table(runs) + "\n\n" + method(runs),
    "ratios": ratios_table,
    "scaling": scaling_table,
    "capacity": capacity_tables,
    "tables": capacity_tables,
    "cliffwalk": cliffwalk_table,
}
FIGURES: dict[str, tuple[Callable[..., None], str]] = {  # how each is drawn, and its alternative text
    "curves": (draw, "Learning curves"),
    "pooled": (
        lambda runs, scales, path: draw_pooled(pool_each_script(runs, scales), "uniform", path),
        "Each sampler against uniform replay, pooled over tasks",
    ),
}


def rewrite(page: str, results: Path, figures: bool = True) -> str:
    """The page with each marked block made afresh. A figure's block also redraws results/NAME.png."""

    def block(match: re.Match) -> str:
        kind, *names = match[1].split()
        data = [json.loads((results / f"{name}.json").read_text()) for name in names]
        if kind in FIGURES and figures:
            FIGURES[kind][0](*data, results / f"{names[0]}.png")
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


def parse_scales(texts: Sequence[str]) -> Scales:
    scales: Scales = {}
    for text in texts:
        try:
            task, scores = text.rsplit("=", 1)
            random, reference = scales[task] = [*map(float, scores.split(","))]
            if not 0 < abs(reference - random) < math.inf:
                raise ValueError
        except ValueError:
            sys.exit(f"error: --scale {text}: write it as TASK=RANDOM,REFERENCE, with two different scores")
    return scales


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
        scripts, against = ", ".join(sorted({run["script"] for run in whole})), args.against or "uniform"
        arms = {scripts: pool(whole, parse_scales(args.scale), against)}
        draw_pooled(arms, against, figure := args.figure.with_stem(f"{args.figure.stem}-pooled"))
        print(f"\n{pooled_table(arms, against)}\n\nits figure is {figure}")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except OSError as error:
        sys.exit(f"error: {error}")
