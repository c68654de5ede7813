"""From run folders to plain records, labelled by what sets each apart from others of its script and env."""

import json
import math
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Run = dict[str, Any]  # its "curve" is empty if it has not finished


def read_runs(folders: Iterable[Path]) -> list[Run]:
    """The finished runs under the folders."""
    return list(runs_by_folder(folders).values())


def runs_by_folder(folders: Iterable[Path]) -> dict[Path, Run]:
    return {folder: run for folder, run in every_run(folders).items() if run["curve"]}


def every_run(folders: Iterable[Path]) -> dict[Path, Run]:
    """Finished or not. A copy counts once, and an unfinished run not at all if the same run has finished elsewhere."""
    files = [file for folder in folders for name in ("config.json", "sweep.json") for file in folder.rglob(name)]
    found, settings, seen = {}, {}, set()
    read = {folder: read_run(folder) for folder in sorted({file.parent.resolve() for file in files})}
    for folder, (run, own) in sorted(read.items(), key=lambda item: not item[1][0]["curve"]):
        identity = json.dumps([run["script"], run["env_id"], run["variant"], run["seed"], own], sort_keys=True)
        scores = json.dumps([point[::2] for point in run["curve"]])
        if (identity, scores) in seen:
            print(f"left out, as it repeats another: {folder}", file=sys.stderr)
            continue
        if not run["curve"]:
            print(f"has not finished: {folder}", file=sys.stderr)
        seen |= {(identity, scores), (identity, "[]")}
        found[folder], settings[folder] = run, own

    names = {folder: run["variant"] for folder, run in found.items()}
    for folder, run in found.items():  # a sweep's name for the variant stands, unless it covers different settings
        task = [other for other in found if all(found[other][key] == run[key] for key in ("script", "env_id"))]
        rivals = [settings[other] for other in task if settings[other] and names[folder] in ("", names[other])]
        differing = {key for rival in rivals for key, value in settings[folder].items() if rival.get(key) != value}
        run["variant"] = " ".join([names[folder], *to_flags(settings[folder], differing)]).strip() or "default"
    return found


def read_run(folder: Path) -> tuple[Run, dict[str, Any]]:
    """The record, and the settings that it shares with other seeds."""
    try:
        files = [folder / name for name in ("config.json", "result.json", "sweep.json")]
        contents: list[Any] = [json.loads(file.read_text()) if file.exists() else {} for file in files]
        config, result, sweep = contents
        if not config:  # a sweep's run that never started
            _, script, _, env_id, *_, seed = shlex.split(sweep["command"])
            run = {"script": Path(script).stem, "env_id": env_id, "seed": int(seed), "stop_at_return": None}
            return run | sweep | {"curve": []}, {}
        args = config["args"]
        run = {"script": config["script"], **{key: args[key] for key in ("env_id", "seed", "stop_at_return")}}
        run["env_id"] = config.get("env_fn") or run["env_id"]
        command = ["python", f"algos/{config['script']}.py", *to_flags(args, set(args) - {"run_dir", "resume"})]
        run |= {"command": shlex.join(command), "variant": "", "commit": "unknown", "cpu": "unknown"} | sweep
        run |= {key: result[key] for key in ("eval_success", "scored_on") if key in result}
        curve = result["curve"] if result else []
        run["curve"] = [[steps, round(seconds, 2), round(score, 3)] for steps, seconds, score in curve]
    except (ValueError, LookupError, TypeError) as error:
        sys.exit(f"error: cannot read the run in {folder}: {error!r}")
    return run, {key: value for key, value in args.items() if key not in ("seed", "run_dir", "resume")}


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


def first_crossing(run: Run, threshold: float) -> tuple[float, float]:
    """The steps and seconds of the first evaluation that reaches the threshold; infinite if none does."""
    return next(((steps, seconds) for steps, seconds, score in run["curve"] if score >= threshold), (math.inf,) * 2)
