"""Find the code that a run needs. The folder is data: it can choose among the scripts in algos/, and nothing more."""

import importlib.util
import json
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

ALGOS = Path(__file__).resolve().parents[1] / "algos"


def find_script(run: Path) -> Path:
    try:
        name = json.loads((run / "config.json").read_text())["script"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        sys.exit(f"error: {run} is not a run folder: cannot read config.json: {error}")
    for path in ALGOS.glob("[a-z]*.py"):
        if path.stem == name:
            return path
    sys.exit(f"error: {run} was made by {name!r}, which is not in algos/. If you trust that script, add --script PATH")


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


def open_run(run: Path, script: Path | None, env_id: str | None, env_fn: str | None) -> tuple[Any, Any, dict]:
    """The run's script and settings, and the keyword that gives the script the env's function, if there is one."""
    module = import_script(script or find_script(run))
    settings = module.load_args(run)
    if env_id not in (None, settings.env_id):
        sys.exit(f"error: --env-id {env_id} is not the run's env, which is {settings.env_id!r}")
    if env_fn is None:
        if ":" in str(settings.env_id) and env_id is None:
            sys.exit(
                f"error: the run's env {settings.env_id!r} imports a module. If you trust it, repeat it as --env-id"
            )
        return module, settings, {}
    sys.path.append("")  # look for its module in the working directory too
    with module.refusing(f"--env-fn {env_fn}"):
        return module, settings, {"env_fn": pkgutil.resolve_name(env_fn)}
