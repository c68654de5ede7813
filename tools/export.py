"""Write a run's policy as an ONNX graph, and check it with onnxruntime. Needs the export extra.

    python tools/export.py runs/NAME --out policy.onnx

    input obs          float32 (batch, size): raw observations, each flattened by gymnasium.spaces.flatten
    input mask         bool (batch, choices), if the run obeyed info["action_mask"]; left out, all are legal
    input state        float32 (batch, size), for ppo_lstm.py: zeros as an episode starts
    output action      the env's own, a row for each observation: float32 in a Box of floats, otherwise int64
    output next_state  for ppo_lstm.py: the next step's `state`

Normalisation and action scaling are inside. An env's own wrappers, and Atari's preprocessing, are not. The graph is
greedy whatever --eval-epsilon was. A run folder is treated as data, as in tools/play.py.
"""

import importlib.util
import logging
import sys
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from tools.loading import open_run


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
    """What a script's policy does, for a batch and in torch alone. It calls the script's own networks."""

    def __init__(self, script: Any, parts: dict[str, Any], env: Any) -> None:
        super().__init__()
        self.script = script
        self.model = parts["model"]
        self.seen = env.observation_space
        self.taken = env.action_space
        self.recurrent = hasattr(script, "RecurrentPolicy")
        moments = parts["normalizer"].moments if "normalizer" in parts else torch.zeros(3, 0)
        self.normalizing = bool(moments[0].any())
        self.mean = nn.Buffer(moments[1].float())
        self.std = nn.Buffer((moments[2] + 1e-8).sqrt().float())
        if isinstance(self.taken, gym.spaces.Box):  # the script's own scaling, read off at two points
            wide = gym.spaces.Box(self.taken.low.astype(float), self.taken.high.astype(float), dtype=np.float64)
            below, centre, above = (script.to_env_action(wide, np.full(wide.shape, x)) for x in (-1.0, 0.0, 1.0))
            limits = np.array([centre, np.maximum(above - centre, centre - below), wide.low, wide.high])
            self.box = nn.Buffer(torch.from_numpy(limits).float())
        else:
            self.sizes = script.choices(self.taken).tolist()
            self.start = nn.Buffer(torch.tensor(np.ravel(getattr(self.taken, "start", 0))).long())

    def forward(self, obs: Tensor, extra: Tensor | None = None) -> Any:
        """`extra` is the state of a recurrent policy, and otherwise a mask."""
        if self.recurrent:
            features, state = self.model(self.standardized(obs)[None], extra)
            return self.to_env(self.model.actor(features[0])), state
        return self.to_env(self.outputs(obs), extra)

    def standardized(self, vector: Tensor) -> Tensor:
        return ((vector - self.mean) / self.std).clamp(-10, 10) if self.normalizing else vector

    def to_input(self, space: Any, flat: Tensor) -> Tensor:
        """As the scripts' `to_input`: an image gets its channels first."""
        if not (hasattr(self.script, "is_image") and self.script.is_image(space)):
            return flat
        shape = np.atleast_3d(space.low).shape
        image = flat.unflatten(1, shape)
        return image if shape[0] < min(shape[1:]) else image.permute(0, 3, 1, 2)

    def outputs(self, obs: Tensor) -> Tensor:
        """Actions from -1 to 1, or a score for each discrete choice. A script's family is known by its classes."""
        script, model = self.script, self.model
        if hasattr(script, "Encoder"):  # sac_per
            spaces = [space for space, _ in script.leaves(self.seen, self.seen)]
            pieces = obs.split([gym.spaces.flatdim(space) for space in spaces], dim=1)
            parts = [self.to_input(space, piece) for space, piece in zip(spaces, pieces, strict=True)]
            inputs = {f"image{i}": image for i, image in enumerate(part for part in parts if part.ndim == 4)}
            if vectors := [part for part in parts if part.ndim == 2]:
                inputs["vector"] = self.standardized(torch.cat(vectors, dim=1))
            return model.actor(model.encoder(inputs)).chunk(2, dim=1)[0].tanh()
        x = self.standardized(self.to_input(self.seen, obs))
        if hasattr(script, "Ensemble"):  # bootstrapped_dqn: a vote, with ties settled by the mean value
            values = model(x)[0]
            votes = F.one_hot(values.argmax(dim=2), values.shape[2]).sum(dim=0)
            return values.mean(dim=0).where(votes == votes.amax(dim=1, keepdim=True), -torch.inf)
        if hasattr(script, "best_proposal"):  # ensemble_ddpg
            return script.best_proposal(model, model.trunk(x))
        if hasattr(script, "Networks"):  # ddpg_per and ddpg_her
            return script.evaluated_actor(model)(x).tanh()
        if hasattr(script, "make_model"):  # cem
            return F.linear(x, model["mean"][:, :-1].float(), model["mean"][:, -1].float())
        if hasattr(script, "policy_loss"):  # a2c and reinforce, whose actors give a distribution
            return model.net(model.normalizer(x))
        return model(x)

    def to_env(self, outputs: Tensor, mask: Tensor | None = None) -> Tensor:
        if isinstance(self.taken, gym.spaces.Box):
            centre, scale, low, high = self.box
            action = (centre + scale * outputs.reshape(-1, *self.taken.shape)).maximum(low).minimum(high)
            return action if self.taken.dtype.kind == "f" else action.round().long()
        masks = () if mask is None else mask.split(self.sizes, dim=1)
        if outputs.ndim == 3:  # ppo chooses each part on its own
            parts = [outputs[:, i, :size] for i, size in enumerate(self.sizes)]
            parts = [part.where(legal, -torch.inf) for part, legal in zip(parts, masks, strict=False)] or parts
            chosen = torch.stack([part.argmax(dim=1) for part in parts], dim=1)
        else:
            combinations = torch.tensor(list(np.ndindex(*self.sizes)))  # (outputs, parts)
            for i, legal in enumerate(masks):
                outputs = outputs.where(legal[:, combinations[:, i]], -torch.inf)
            chosen = combinations[outputs.argmax(dim=1)]
        return (chosen + self.start).reshape(-1, *self.taken.shape)


def play_some(policy: Any, env: Any) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """What the policy is given and what it answers over 200 steps, by the graph's names for them."""
    inputs, outputs, done = [], [], True
    with env:
        for step in range(200):
            if done:
                obs, _ = env.reset(seed=step)
                getattr(policy, "reset", lambda: None)()
            given = {"obs": np.array(gym.spaces.flatten(env.observation_space, obs), np.float32)}
            given |= {} if env.mask is None else {"mask": env.mask}
            given |= {"state": policy.state[0]} if hasattr(policy, "state") else {}
            action = policy(obs) if env.mask is None else policy(obs, env.mask)
            inputs.append(given)
            outputs.append({"action": np.array(action)} | ({"next_state": policy.state[0]} if "state" in given else {}))
            obs, _, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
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
    run, out = args.run.expanduser(), args.out.expanduser()
    script, _, own_env = open_run(run, args.script, args.env_id, args.env_fn)
    if hasattr(script, "make_table") or not hasattr(script, "load_parts"):
        sys.exit(f"error: {script.SCRIPT} has no network that can be exported; use its load_policy")
    parts, env, settings = script.load_parts(run, args.best, own_env.get("env_fn"))
    greedy = replace(settings, eval_epsilon=0) if hasattr(settings, "eval_epsilon") else settings
    policy = script.policy_from(parts, env, greedy, "cpu")  # which is what load_policy returns
    inputs, expected = play_some(policy, script.make_env(settings, **own_env))
    model = to_onnx(Graph(script, parts, env), inputs, list(expected))
    check(model, inputs, expected)
    with script.refusing(f"--out {out}"):
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(model)
    print(f"done: {out} takes {', '.join(inputs)} and gives {', '.join(expected)}; onnxruntime agrees with the policy")


if __name__ == "__main__":
    export(tyro.cli(Args))
