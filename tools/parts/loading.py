"""Find the code that a run needs. The folder is data: it can choose among the scripts in algos/, and nothing more."""

import importlib.util
import json
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

ALGOS = Path(__file__).resolve().parents[2] / "algos"
SCRIPTS = sorted(path.stem for path in ALGOS.glob("[a-z]*.py"))


@contextmanager
def exiting(culprit: str = "") -> Iterator[None]:
    """End the tool with one message, and no traceback, if the block fails."""
    try:
        yield
    except Exception as error:
        sys.exit(f"error: {culprit and culprit + ': '}{error!s:.1000}")


def read_config(run: Path) -> dict[str, Any]:
    with exiting(f"{run} is not a run folder: cannot read config.json"):
        config = json.loads((run / "config.json").read_text())
        return config | {"script": config["script"], "args": dict(config["args"])}


def find_script(run: Path) -> Path:
    if (name := read_config(run)["script"]) not in SCRIPTS:
        sys.exit(f"error: {run} was made by {name!r}, which is not in algos/. If you trust it, add --script PATH")
    return ALGOS / f"{name}.py"


def import_script(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"played_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        sys.exit(f"error: --script {path} is not a Python file")
    sys.path.insert(0, str(path.resolve().parent))  # as when it is run, so that it finds a `common` beside it
    sys.modules[spec.name] = script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    if not hasattr(script, "load_policy"):
        sys.exit(f"error: --script {path} is not a training script: it has no load_policy")
    return script


def find_env_fn(name: str) -> Callable:
    sys.path.append("")  # look for its module in the working directory too
    with exiting(f"--env-fn {name}"):
        return pkgutil.resolve_name(name)


def trusted_env(run: Path, env_id: str | None, env_fn: str | None) -> dict[str, Callable]:
    """The keyword that gives a script the env's function, if there is one. Code is imported only if it was typed."""
    own = str(read_config(run)["args"].get("env_id"))
    if env_id not in (None, own):
        sys.exit(f"error: --env-id {env_id} is not the run's env, which is {own!r}")
    if env_fn:
        return {"env_fn": find_env_fn(env_fn)}
    if ":" in own and env_id is None and not read_config(run).get("env_fn"):
        sys.exit(f"error: the run's env {own!r} imports a module. If you trust it, repeat it as --env-id")
    sys.path.append("")
    return {}
