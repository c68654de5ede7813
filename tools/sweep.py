"""Run scripts over envs, seeds and variants. Flags after -- go to every run.

    python tools/sweep.py --out runs/study --scripts ddpg_per --env-ids Hopper-v4 Walker2d-v4 --seeds 1 2 3 \\
        --variants "lap=--replay lap" "uniform=--replay uniform" --cores 2 -- --total-timesteps 1e5

Give the same command again to go on: finished runs are skipped and interrupted ones resumed. One whose
script cannot resume starts again, and its old folder is kept as NAME.interrupted-N. A failed run is
reported and the rest carry on. Each folder also gets log.txt, and sweep.json with the command, commit and CPU.
Finished runs whose script has changed since are named. SIGTERM and Ctrl-C are passed on, so that the runs save.

For a cluster's job array, --print-commands gives a line for each unfinished run. Each line is a sweep
of one run, so a job that is requeued goes on where it stopped.
"""

import argparse
import hashlib
import itertools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from tools.parts.provenance import ROOT, commit, cpu

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def hyphenated(word: str) -> str:
    """The scripts take --env_id for --env-id."""
    return re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), word)


def folder_path(text: str) -> Path:
    """A shell leaves the ~ in --out=~/study alone."""
    return Path(text).expanduser()


def fingerprint(script: Path) -> str:
    return hashlib.sha256(script.read_bytes()).hexdigest()[:12]


@dataclass
class Job:
    script: Path
    variant: str
    flags: list[str]
    folder: Path
    alone: list[str]  # the arguments of a sweep of just this job

    def described(self) -> str:
        """The command without anything particular to this machine."""
        ours = self.script.parent in (ROOT / "algos", ROOT / "tools" / "rigs")
        script = self.script.relative_to(ROOT).as_posix() if ours else self.script.name
        return shlex.join(["python", script, *self.flags])

    def state(self) -> str:
        """One of new, finished, resume, restart, and clash: a run with other flags is in its place."""
        if not (self.folder / "config.json").exists():
            return "new"
        try:
            recorded = json.loads((self.folder / "sweep.json").read_text())["command"]
            if [*map(hyphenated, shlex.split(recorded))] != [*map(hyphenated, shlex.split(self.described()))]:
                return "clash"
            if (self.folder / "result.json").exists():
                return "finished"
            return "resume" if "resume" in json.loads((self.folder / "config.json").read_text())["args"] else "restart"
        except (OSError, ValueError, LookupError):
            return "clash"

    def outdated(self) -> bool:
        """Whether any of it was run by a script other than today's, or by one that it has no record of."""
        used = {fingerprint(copy) for copy in self.folder.glob("*.py") if copy.name.startswith(f"{self.script.stem}.")}
        used = used or {json.loads((self.folder / "sweep.json").read_text()).get("fingerprint")}
        return used != {fingerprint(self.script)}

    def announce(self) -> None:
        """Give a new run its folder, so that a report shows it even if it never starts."""
        if self.state() == "new":
            self.folder.mkdir(parents=True, exist_ok=True)
            record = {"command": self.described(), "variant": self.variant, "commit": commit(), "cpu": cpu()}
            (self.folder / "sweep.json").write_text(json.dumps(record | {"fingerprint": fingerprint(self.script)}))

    def start(self) -> subprocess.Popen:
        if self.state() == "restart":
            names = (self.folder.with_name(f"{self.folder.name}.interrupted-{n}") for n in itertools.count(1))
            self.folder.rename(next(name for name in names if not name.exists()))
        self.announce()
        flags = ["--resume"] if self.state() == "resume" else self.flags
        command = [sys.executable, str(self.script), *flags, "--run-dir", str(self.folder)]
        with open(self.folder / "log.txt", "a") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, env=ONE_THREAD | dict(os.environ))


def parse(argv: list[str]) -> tuple[argparse.Namespace, list[Job]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=folder_path, required=True, help="the folder that holds the runs' folders")
    parser.add_argument("--scripts", nargs="+", required=True, help="names in algos/, or paths to your own copies")
    parser.add_argument("--env-ids", nargs="+", required=True, help="Gymnasium ids")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1], help="default: 1")
    parser.add_argument("--variants", nargs="+", default=["default="], metavar="NAME=FLAGS", help="settings to compare")
    parser.add_argument("--cores", type=int, default=1, help="runs at a time, with one thread each; default: 1")
    parser.add_argument("--print-commands", action="store_true", help="run nothing; print a line per unfinished run")
    split = argv.index("--") if "--" in argv else len(argv)
    args, shared = parser.parse_args(argv[:split]), argv[split + 1 :]
    if args.cores < 1:
        parser.error(f"--cores {args.cores} must be at least 1")

    jobs: list[Job] = []
    for seed, name, env_id, variant in itertools.product(args.seeds, args.scripts, args.env_ids, args.variants):
        script = folder_path(name).resolve() if name.endswith(".py") else ROOT / "algos" / f"{name}.py"
        if not script.is_file():
            parser.error(f"--scripts {name}: there is no {script}")
        if not re.match(r"\w[\w.-]*=", variant):
            parser.error(f"--variants {variant}: write it as NAME=FLAGS, such as 'rank=--replay rank'")
        label, own = variant.split("=", 1)
        try:
            flags = [*shared, *shlex.split(own)]
        except ValueError as error:
            parser.error(f"--variants {variant}: {error}")
        if taken := {"--env-id", "--seed", "--run-dir", "--resume"} & {
            hyphenated(flag).split("=")[0] for flag in flags
        }:
            parser.error(f"the sweep sets {min(taken)} itself")
        folder = args.out / re.sub(r"[^\w.-]", "-", f"{script.stem}_{env_id}_{label}_seed{seed}")
        if any(job.folder == folder for job in jobs):
            parser.error(f"two runs would share {folder}")
        alone = ["--out", str(args.out), "--scripts", name, "--env-ids", env_id, "--seeds", str(seed)]
        alone += ["--variants", variant, "--", *shared]
        jobs.append(Job(script, label, ["--env-id", env_id, *flags, "--seed", str(seed)], folder, alone))
    return args, jobs


def run_all(jobs: list[Job], cores: int) -> int:
    """Returns how many failed."""
    waiting = [job for job in jobs if job.state() != "finished"]
    failed = 0
    running: dict[subprocess.Popen, Job] = {}
    for job in waiting:
        job.announce()
    with tqdm(total=len(jobs), initial=len(jobs) - len(waiting), unit="run", disable=None) as bar:
        try:
            while waiting or running:
                while waiting and len(running) < cores:
                    job = waiting.pop(0)
                    running[job.start()] = job
                time.sleep(0.1)
                for process in [process for process in running if process.poll() is not None]:
                    job = running.pop(process)
                    if process.returncode:
                        failed += 1
                        tail = (job.folder / "log.txt").read_text(errors="replace").splitlines()[-6:]
                        tqdm.write(
                            "\n  ".join([f"failed: {job.folder} (exit {process.returncode})", *tail]), sys.stderr
                        )
                    else:
                        score = json.loads((job.folder / "result.json").read_text())["eval_return"]
                        tqdm.write(f"finished: {job.folder}  {score:.6g}")
                    bar.update()
        finally:
            for process in running:
                process.terminate()
            for process in running:
                process.wait()
    return failed


def main(argv: list[str]) -> int:
    args, jobs = parse(argv)
    if clashes := [job.folder for job in jobs if job.state() == "clash"]:
        sys.exit(f"error: {clashes[0]} holds a run with other flags. Choose another --out or variant name")
    outdated = [job for job in jobs if job.state() in ("finished", "resume") and job.outdated()]
    for job in outdated:
        print(f"outdated: {job.script.name} has changed since {job.folder} ran; move it away to rerun", file=sys.stderr)
    if args.print_commands:
        for job in jobs:
            if job.state() != "finished":
                print(shlex.join([sys.executable, __file__, *job.alone]))
        return 0
    signals: list[int] = []

    def stop(number: int, _: object) -> None:
        signals.append(number)
        if len(signals) == 1:  # a repeat must not cut short the wait for the runs
            raise KeyboardInterrupt

    usual = signal.signal(signal.SIGTERM, stop)
    try:
        failed = run_all(jobs, args.cores)
    except KeyboardInterrupt:
        print("stopped; the same command goes on from here", file=sys.stderr)
        return 143 if signals else 130
    except OSError as error:
        sys.exit(f"error: --out {args.out}: {error}")
    finally:
        signal.signal(signal.SIGTERM, usual)
    changed = f", {len(outdated)} of them with a script that has changed since" if outdated else ""
    print(f"{len(jobs) - failed} of {len(jobs)} runs finished{changed}")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
