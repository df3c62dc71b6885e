"""Writes an agent's greedy policy as a file that runs without this package, and checks the file against the agent."""

import copy
import io
import tempfile
from collections.abc import Callable, Collection
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from lightning import LightningModule
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.export import Dim, ExportedProgram

from rl_data import nest
from rl_data.collect.spaces import ArraySpace, bounds, leaf_spaces
from rl_data.lightning.policy import ModulePolicy
from rl_data.moments import Moments
from rl_data.settings import SettingError, count, require

Tensors = dict[str, Tensor]  # By names such as `obs.policy`, `state.0`, `action` and `next_state.0`.
GreedyPolicy = Callable[[Tensors], Tensors]

ONNX_MODULES = ("onnxscript", "onnxruntime")
TOLERANCE = 1e-4  # Relative to an output's largest value, or to 1 if that is larger.
CHECKED_ROWS = (1, 64)
CHECKED_STEPS = 3


def export_policy(
    agent: LightningModule,
    path: str | Path,
    observation_space: Space[Any],
    action_space: Space[Any],
    *,
    batch_size: int | None = None,
) -> dict[str, Tensor]:
    """Export `agent.act(explore=False)` to a file, with its normaliser, and with actions clipped to their space.

    The file takes the leaves of `obs` and `state` that the actions depend on, each `[B, ...]`, by their dotted names.
    It gives `action` and `next_state`. It is written only if it agrees with the agent on random observations.

    Args:
        agent: any module with `act`. A recurrent one must start from a state of zeros.
        path: ends in `.pt2` for `torch.export.load`, or in `.onnx`, which needs the onnx extra.
        observation_space: one environment's.
        action_space: one environment's.
        batch_size: the only `B` that the file accepts. None accepts any.

    Returns:
        An example of each input, by name.
    """
    path = Path(path).expanduser()
    if path.suffix not in _FORMATS:
        raise SettingError(f"a policy's file must end in {' or '.join(_FORMATS)}; got {path}")
    for module in ONNX_MODULES if path.suffix == ".onnx" else ():
        require(module, "onnx")
    rows = None if batch_size is None else count("batch_size", batch_size)
    greedy = _Greedy(agent, observation_space, action_space)
    with greedy.policy.inference():
        example = greedy.start(rows or 2)  # Torch takes a size of 1 for a constant.
        needed = _needed_inputs(_traced(greedy, example, rows))
        example = {name: leaf for name, leaf in example.items() if name in needed}
        program = _traced(greedy, example, rows)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                draft = Path(folder, path.name)
                written = _FORMATS[path.suffix](program, draft)
                for each in [rows] if rows else CHECKED_ROWS:
                    _check(written, greedy, needed, each)
                draft.replace(path)
        except OSError as error:
            raise SettingError(f"{path} cannot be written: {error.strerror}") from None
    return example


class _Greedy(nn.Module):
    """A `GreedyPolicy` around a copy of the agent, which is not a submodule, so unused weights are not exported."""

    def __init__(self, agent: LightningModule, observation_space: Space[Any], action_space: Space[Any]) -> None:
        super().__init__()
        self.name = type(agent).__name__
        self.policy = ModulePolicy(copy.deepcopy(agent).cpu().requires_grad_(False))
        self.spaces = leaf_spaces(copy.deepcopy(observation_space))
        self.action_space = cast(ArraySpace, action_space)
        self.rng = np.random.default_rng(0)
        if not self.policy.has("act"):
            raise SettingError(f"{self.name} has no act(obs, state, explore), so it has no policy to export")
        state = self.policy.initial_state(1)
        if any(leaf.any() for leaf in nest.leaves(state)):
            raise SettingError(f"{self.name} cannot be exported: a file's state starts at zero, and its own does not")
        self.blank = {"obs": nest.apply(lambda space: self._sample(space, 1), self.spaces), "state": state}

    def forward(self, inputs: Tensors) -> Tensors:
        rows = next(iter(inputs.values())).shape[0]
        leaves = (
            inputs[name] if name in inputs else blank.expand(rows, *blank.shape[1:])
            for name, blank in nest.named_leaves(self.blank)
        )
        given = nest.apply(lambda _: next(leaves), self.blank)
        decision = self.policy.act(given["obs"], given["state"], False)
        carried = {f"next_{name}": leaf for name, leaf in nest.named_leaves(decision.state, "state") if name in inputs}
        return {"action": self._as_taken(torch.as_tensor(decision.action)), **carried}

    def start(self, rows: int) -> Tensors:
        """Random observations like those that the normaliser has seen, and the initial state."""
        inputs = {name: self._sample(space, rows) for name, space in nest.named_leaves(self.spaces, "obs")}
        for normalizer in self.policy.normalizers:
            for name, moments in zip(normalizer.paths, normalizer.moments, strict=True):
                mean, scale = cast(Moments, moments).mean_and_scale()
                if name in inputs and inputs[name].shape[1:] == mean.shape:
                    inputs[name].copy_(mean + torch.from_numpy(self.rng.normal(size=inputs[name].shape)) / scale)
        return inputs | dict(nest.named_leaves(nest.copy(self.policy.initial_state(rows)), "state"))

    def _sample(self, space: ArraySpace, rows: int) -> Tensor:
        low, high = bounds(space)
        shape = (rows, *low.shape)
        if low.dtype.kind == "f":
            values = np.clip(np.clip(0, low, high) + self.rng.normal(size=shape), low, high)
        else:
            values = self.rng.integers(low, high, shape, low.dtype, endpoint=True)
        return torch.from_numpy(values.astype(space.dtype))

    def _as_taken(self, action: Tensor) -> Tensor:
        """Clip, round and cast `action`, as the collector does before it steps the environment."""
        low, high = (torch.tensor(bound.astype(self.action_space.dtype)) for bound in bounds(self.action_space))
        if isinstance(self.action_space, Box):
            action = action.clamp(low.to(action.dtype), high.to(action.dtype))
        if action.is_floating_point() and not low.is_floating_point():
            action = action.round()
        return action.to(low.dtype)


def _traced(greedy: _Greedy, example: Tensors, rows: int | None) -> ExportedProgram:
    batch = Dim("batch")
    shapes = None if rows else ({name: {0: batch} for name in example},)
    try:
        # A distribution's argument checks branch on values, which cannot be traced. On an error torch prints the graph.
        with patch.object(Distribution, "_validate_args", False), redirect_stderr(io.StringIO()):
            program = torch.export.export(greedy, (example,), dynamic_shapes=shapes, strict=False)
        # Decomposing removes in-place writes, and then all nodes that no output depends on.
        return cast(ExportedProgram, program.run_decompositions({}))
    except Exception as error:  # It runs the user's code, on tensors without values.
        raise SettingError(
            f"{greedy.name}.act cannot be exported: {_first_line(error)}. Without exploring, it may use only torch, "
            "and may not branch on a tensor's values. If it calls len() on a tensor, use shape[0] or give a batch size"
        ) from error


def _needed_inputs(program: ExportedProgram) -> set[str]:
    """The inputs that the action depends on, directly or through the state. A critic's inputs are not among them."""
    (example,), _ = program.example_inputs
    names = dict(zip(program.graph_signature.user_inputs, example, strict=True))
    sources: dict[object, set[str]] = {}
    for node in program.graph.nodes:
        before = (sources[each.name] for each in node.all_input_nodes)
        sources[node.name] = {names[node.name]} if node.name in names else set().union(*before)
    outputs = dict(zip(_output_names(example), program.graph_signature.user_outputs, strict=True))
    needed: set[str] = set()
    waiting = set(sources[outputs["action"]])
    while waiting:
        name = waiting.pop()
        needed.add(name)
        waiting |= sources.get(outputs.get(f"next_{name}"), set()) - needed
    return needed or set(example)  # Constant actions still need a batch size.


def _output_names(inputs: Collection[str]) -> list[str]:
    return ["action", *(f"next_{name}" for name in inputs if name.startswith("state"))]


def _write_pt2(program: ExportedProgram, path: Path) -> GreedyPolicy:
    torch.export.save(program, path)
    return torch.export.load(path).module()


def _write_onnx(program: ExportedProgram, path: Path) -> GreedyPolicy:
    (example,), _ = program.example_inputs
    names = _output_names(example)
    first = next(iter(example))  # All inputs share one batch axis, and torch warns if it is named twice.
    axes = ({name: {0: "batch" if name == first else None} for name in example},) if program.range_constraints else None
    try:
        converted = torch.onnx.export(
            program, input_names=list(example), output_names=names, dynamic_shapes=axes, verbose=False
        )
        assert converted is not None
        converted.save(path, external_data=False)
        session = require("onnxruntime", "onnx").InferenceSession(path, providers=["CPUExecutionProvider"])
    except OSError:
        raise
    except Exception as error:  # The errors of onnxruntime have no other base class.
        reason = _first_line(error.__cause__ or error)
        raise SettingError(f"the policy cannot be written as ONNX, only as .pt2: {reason}") from error

    def run(inputs: Tensors) -> Tensors:
        outputs = session.run(names, nest.apply(nest.to_numpy, inputs))
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

    return run


def _check(written: GreedyPolicy, greedy: _Greedy, needed: Collection[str], rows: int) -> None:
    """Compare the file with the agent. The agent also gets the dropped inputs, which shows that they are unused."""
    state: Tensors = {}
    for _ in range(CHECKED_STEPS):
        inputs = greedy.start(rows) | state
        expected = greedy(inputs)
        for name, actual in written({name: leaf for name, leaf in inputs.items() if name in needed}).items():
            if not _agree(actual, expected[name]):
                raise SettingError(
                    f"the exported policy's {name} differs from {greedy.name}'s, so no file is written. Without "
                    "exploring, act must be finite, draw nothing at random and keep its memory in `state`"
                )
        state = {name.removeprefix("next_"): leaf for name, leaf in expected.items() if name != "action"}


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    if expected.is_floating_point():
        return bool((actual - expected).abs().max() <= TOLERANCE * expected.abs().max().clamp(min=1))
    return bool((actual != expected).float().mean() <= 0.02)  # Rounding may settle a near tie the other way.


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


_FORMATS = {".pt2": _write_pt2, ".onnx": _write_onnx}
