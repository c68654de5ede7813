"""Write a run's policy as an ONNX graph, and check it with onnxruntime. Needs the export extra.

    python tools/export.py runs/NAME --out policy.onnx

    batch = np.float32([gym.spaces.flatten(env.observation_space, obs)])
    action = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"obs": batch})[0][0]

    input obs          float32 (batch, size): raw observations, each flattened by gymnasium.spaces.flatten
    input mask         bool (batch, choices), if the run obeyed a mask that is not in obs; left out, all are legal
    input state        float32 (batch, size), for ppo_lstm.py: zeros as an episode starts
    output action      the env's own, a row for each observation: float32 in a Box of floats, otherwise int64
    output next_state  for ppo_lstm.py: the next step's `state`

Normalisation and action scaling are inside. An env's own wrappers, and Atari's preprocessing, are not. The graph is
greedy whatever --eval-epsilon was. A run folder is treated as data, as in tools/play.py.

A script's part in this is one method of what its load_policy returns. `outputs(obs)` takes a batch of flat observations
and gives, in torch alone, a Box's actions from -1 to 1, or a score for each discrete action: of shape (batch,
combinations), or (batch, parts, most choices). A policy with a `state` takes that too, and returns the next.
"""

import importlib.util
import itertools
import logging
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, flatdim, flatten
from torch import Tensor, nn

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from tools.parts.loading import exiting
from tools.parts.playing import Opened, episode, obeys_masks, open_run
from tools.parts.spaces import choices


@dataclass
class Args:
    """Write a run's policy as an ONNX graph, from raw observations to the env's own actions."""

    run: tyro.conf.Positional[Path]  # the run's folder
    out: Path = Path("policy.onnx")  # the file to write
    best: bool = False  # export the policy of the best evaluation, and not the last
    script: Path | None = None  # the script that made the run, if it is your own copy
    env_id: str | None = None  # the run's env id again, if it imports a module, as my_module:MyEnv-v0 does
    env_fn: str | None = None  # module:function, if the run's env came from one


class Graph(nn.Module):
    """A policy's `outputs`, and then what the scripts do to make an env's action of them."""

    def __init__(self, policy: Any, env: Any, inputs: list[str], mask_in_obs: slice | None) -> None:
        super().__init__()
        self.outputs = policy.outputs
        self.held = nn.ModuleList(part for part in vars(policy).values() if isinstance(part, nn.Module))
        self.inputs = inputs
        self.mask_in_obs = mask_in_obs
        self.space = space = env.action_space
        if isinstance(space, Box):  # a bounded dimension is scaled; one without bounds is only shifted into reach
            radius = space.high.astype(float) / 2 - space.low / 2
            scale = np.where(radius < 1e8, radius, 1)
            centre = np.where(radius < 1e8, space.low + scale, np.clip(0, space.low, space.high))
            self.box = nn.Buffer(torch.tensor(np.array([centre, scale, space.low, space.high]), dtype=torch.float32))
        else:
            self.sizes = choices(space)
            self.start = nn.Buffer(torch.tensor(np.ravel(getattr(space, "start", 0))).long())

    def forward(self, obs: Tensor, second: Tensor | None = None, third: Tensor | None = None) -> Any:
        given = dict(zip(self.inputs, (obs, second, third), strict=False))
        mask = obs[:, self.mask_in_obs] != 0 if self.mask_in_obs else given.get("mask")
        if "state" not in given:
            return self.to_env(self.outputs(obs), mask)
        outputs, next_state = self.outputs(obs, given["state"])
        return self.to_env(outputs, mask), next_state

    def to_env(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        if isinstance(self.space, Box):
            centre, scale, low, high = self.box
            action = (centre + scale * outputs.reshape(-1, *self.space.shape)).maximum(low).minimum(high)
            return action if self.space.dtype.kind == "f" else action.round().long()
        masks = () if mask is None else mask.split(self.sizes, dim=1)
        if outputs.ndim == 3:  # each part is chosen on its own
            parts = [outputs[:, i, :size] for i, size in enumerate(self.sizes)]
            parts = [part.where(legal, -torch.inf) for part, legal in zip(parts, masks, strict=False)] or parts
            chosen = torch.stack([part.argmax(dim=1) for part in parts], dim=1)
        else:
            combinations = torch.tensor(list(np.ndindex(*self.sizes)))  # (outputs, parts)
            for i, legal in enumerate(masks):
                outputs = outputs.where(legal[:, combinations[:, i]], -torch.inf)
            chosen = combinations[outputs.argmax(dim=1)]
        return (chosen + self.start).reshape(-1, *self.space.shape)


def place_of_mask(space: Any) -> slice | None:
    """Where obs["action_mask"] lies in a flattened observation, if it is there as one number for each choice."""
    if not isinstance(space, gym.spaces.Dict) or not isinstance(space.get("action_mask"), Box | gym.spaces.MultiBinary):
        return None
    start = sum(flatdim(space[key]) for key in itertools.takewhile("action_mask".__ne__, space))
    return slice(start, start + flatdim(space["action_mask"]))


def play_some(opened: Opened, env: Any, mask_input: bool) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """What the policy is given and what it answers over 200 steps, by the graph's names for them."""
    inputs = []
    outputs = []
    episodes = (episode(opened.policy, env, seed, obeys_masks(opened)) for seed in itertools.count())
    for step in itertools.islice(itertools.chain.from_iterable(episodes), 200):
        inputs.append({"obs": np.array(flatten(env.observation_space, step.obs), np.float32)})
        outputs.append({"action": np.array(step.action)})
        if step.state is not None:
            inputs[-1]["state"] = step.state[0]
            outputs[-1]["next_state"] = opened.policy.state[0]
        if mask_input and step.mask is not None:
            inputs[-1]["mask"] = np.hstack(step.mask) != 0
    if masks := [row["mask"] for row in inputs if "mask" in row]:  # where an env gave none, every action was legal
        inputs = [row | {"mask": row.get("mask", np.ones_like(masks[0]))} for row in inputs]
    fed, expected = ({name: np.array([row[name] for row in rows]) for name in rows[0]} for rows in (inputs, outputs))
    return fed, expected


def to_onnx(graph: Graph, inputs: dict[str, np.ndarray], outputs: list[str]) -> bytes:
    import onnx

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            graph.eval(),
            tuple(torch.from_numpy(rows[:7]) for rows in inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=[{0: "batch"}] * len(inputs),
            verbose=False,
        )
    model = program.model_proto
    for node in model.graph.node:  # they hold the paths of this machine's files
        del node.metadata_props[:]
    if "mask" in inputs:  # an input with a default is optional
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones_like(inputs["mask"][:1]), "mask"))
    return model.SerializeToString()


def check(model: bytes, inputs: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> None:
    """Rounding may tip a near tie between actions, so one row in a hundred may differ."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    found = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(list(expected), inputs)
    for ours, (name, theirs) in zip(found, expected.items(), strict=True):
        allowed = 1e-3 * np.ptp(theirs) + 1e-5 * (1 + np.abs(theirs)) if theirs.dtype.kind == "f" else 0
        wrong = ~(np.abs(ours - theirs) <= allowed).reshape(len(theirs), -1).all(axis=1)
        if wrong.mean() > 0.01:
            sys.exit(
                f"error: the graph's {name} is not the policy's in {wrong.sum()} of {len(wrong)} steps; not written"
            )


def export(args: Args) -> None:
    if not all(importlib.util.find_spec(library) for library in ("onnx", "onnxruntime", "onnxscript")):
        sys.exit('error: this needs the export extra: in the plainrl folder, pip install ".[export]"')
    out = args.out.expanduser()
    opened = open_run(args.run.expanduser(), args.script, args.env_id, args.env_fn, args.best)
    if not hasattr(opened.policy, "outputs"):
        sys.exit("error: this script has no network that can be exported, as `outputs`; use its load_policy")
    if hasattr(opened.settings, "eval_epsilon"):
        opened.policy.args.eval_epsilon = 0
    with opened.script.make_env(opened.settings, **opened.own_env) as env:
        masked = obeys_masks(opened) and not isinstance(env.action_space, Box)
        mask_in_obs = place_of_mask(env.observation_space) if masked else None
        inputs, expected = play_some(opened, env, mask_input=masked and not mask_in_obs)
    model = to_onnx(Graph(opened.policy, env, list(inputs), mask_in_obs), inputs, list(expected))
    check(model, inputs, expected)
    with exiting(f"--out {out}"):  # written beside it first, so that a full disk leaves an older file whole
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent) as folder:
            Path(folder, out.name).write_bytes(model)
            Path(folder, out.name).replace(out)
    print(f"done: {out} takes {', '.join(inputs)} and gives {', '.join(expected)}; onnxruntime agrees with the policy")


if __name__ == "__main__":
    export(tyro.cli(Args))
