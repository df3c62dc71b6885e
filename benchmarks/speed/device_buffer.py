"""Adding a vector step of `Hover` to replay on a device, and drawing 3-step returns from it, beside rsl_rl's buffer.

On a GPU each is timed both eagerly and as a CUDA graph, with the copies into and out of that graph.
"""

import argparse
import importlib.util
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.peers.batched_run import SAC_GAMMA, SAC_STEPS_HELD
from benchmarks.race import OURS, print_header, print_row
from rl_data import NStep, NStepBuffer, graphs
from rl_data.collect.hover import Hover

Step = tuple[Any, ...]
Calls = tuple[Callable[[], object], Callable[[], object]]  # To add, and to draw.


def recorded_steps(envs: int, device: torch.device) -> list[Step]:
    """The arguments of `buffer.add`, for the length of an episode."""
    hover = Hover(envs, device, 48, 235)
    obs = hover.reset(seed=0)[0]
    steps = []
    for _ in range(hover.max_steps):
        action = torch.randn(envs, 2, device=device)
        later, reward, terminated, truncated, info = hover.step(action)
        steps.append((obs, action, reward, info["final_obs"], terminated, truncated))
        obs = later
    return steps


def ours(steps: list[Step], envs: int, device: torch.device, captured: bool) -> Calls:
    """rl_data's add and draw. They are captured only while a `Graphs` is active."""
    buffer = NStepBuffer(SAC_STEPS_HELD * envs, storage="device", device=device)
    draw = partial(buffer.sample, envs // 2, NStep(3, SAC_GAMMA))
    ready = itertools.cycle(steps)
    return lambda: graphs.run("record", buffer.add, *next(ready)), partial(graphs.run, "draw", draw)


def rsl_rl(steps: list[Step], envs: int, device: torch.device, captured: bool) -> Calls:
    from rsl_rl.storage import ReplayBuffer
    from rsl_rl.utils import CudaGraphCallable
    from tensordict import TensorDict

    buffer = ReplayBuffer(envs, SAC_STEPS_HELD * envs, device=str(device))
    discounts = SAC_GAMMA ** torch.arange(4.0, device=device)
    ready = itertools.cycle(
        [
            (TensorDict(obs, [envs]), action, reward, TensorDict(later, [envs]), terminated | truncated, terminated)
            for obs, action, reward, later, terminated, truncated in steps
        ]
    )

    def write(*fields: Any) -> dict[str, torch.Tensor]:
        step = ReplayBuffer.Transition()
        step.observations, step.actions, step.rewards, step.next_observations, step.dones, step.terminated = fields
        buffer.write_transition(step)
        return {}

    def draw() -> dict[str, Any]:
        batch = buffer.sample(envs // 2, 3)
        returns = (batch.rewards * discounts[:3] * batch.valid).sum(1)
        rows = {"obs": batch.observations, "action": batch.actions, "next_obs": batch.next_observations}
        return rows | {"returns": returns, "discount": discounts[batch.valid.sum(1)] * ~batch.terminated}

    write_step, draw_batch = (CudaGraphCallable(each, str(device)) if captured else each for each in (write, draw))
    return lambda: (write_step(*next(ready)), buffer.advance()), draw_batch


def microseconds(call: Callable[[], object], device: torch.device) -> float:
    """The median of five batches of calls. An earlier one warms up, captures, and fills the buffer."""
    times = []
    for _ in range(6):
        started = time.perf_counter()
        for _ in range(SAC_STEPS_HELD):
            call()
        torch.get_device_module(device).synchronize()
        times.append(1e6 * (time.perf_counter() - started) / SAC_STEPS_HELD)
    return statistics.median(times[1:])


def report(envs: int, device: torch.device) -> None:
    entrants = {OURS: ours} | ({"rsl_rl": rsl_rl} if importlib.util.find_spec("rsl_rl") else {})
    steps = recorded_steps(envs, device)
    print_header("Replay on the device, µs", "Entrant", f"Add {envs:,} steps", f"Draw {envs // 2:,}", "Runs as")
    for captured in (False,) if device.type == "cpu" else (False, True):
        for name, entrant in entrants.items():
            own = graphs.Graphs(device, capture=captured, fuse=False)
            with own.active():
                times = [microseconds(call, device) for call in entrant(steps, envs, device, captured)]
            how = "eager code" if not captured else own.report() if name == OURS else "graphs"
            print_row(name, *(f"{each:,.0f}" for each in times), how)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=4096)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    torch.set_num_threads(1)
    report(args.envs, torch.empty(0, device=args.device).device)
