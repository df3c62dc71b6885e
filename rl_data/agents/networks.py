"""Encoders for any observation space, and a recurrent core. All take any leading batch axes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from rl_data import nest
from rl_data.collect.spaces import leaf_spaces
from rl_data.nest import Nest
from rl_data.settings import count

State = tuple[Tensor, Tensor]


class Convolutions(nn.Module):
    """The network of Mnih et al. 2015, or a smaller one below 36 pixels. Bytes become floats only here."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.rank = len(shape)
        self.channels_last = len(shape) >= 3 and shape[-1] < shape[-3]
        self.picture = shape[-3:-1] if self.channels_last else shape[-2:]
        large = min(self.picture) >= 36
        self.size = 512 if large else 128
        layers: list[nn.Module] = []
        channels, sides = math.prod(shape) // math.prod(self.picture), np.array(self.picture)
        for width, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, 3, 1), (32, 3, 2)]:
            layers += [nn.Conv2d(channels, width, kernel, stride), nn.ReLU()]
            channels, sides = width, (sides - kernel) // stride + 1
        self.layers = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(channels * int(sides.prod()), self.size), nn.ReLU()
        )

    def forward(self, image: Tensor) -> Tensor:
        batch = image.shape[: image.ndim - self.rank]
        image = image.movedim(-1, -3) if self.channels_last else image
        return self.layers(image.reshape(math.prod(batch), -1, *self.picture) / 255).view(*batch, -1).float()


class Flat(nn.Module):
    def __init__(self, space: Any) -> None:
        super().__init__()
        self.rank, self.size = len(space.shape), math.prod(space.shape)
        self.scale = 255 if space.dtype == np.uint8 and np.all(getattr(space, "high", 0) == 255) else None

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.rank == 1 else x.reshape(*x.shape[: x.ndim - self.rank], -1)
        return x.float() if self.scale is None else x / self.scale


class OneHot(nn.Module):
    shift: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self.rank, self.size = len(space.shape), int(sizes.sum())
        self.register_buffer("shift", torch.tensor(np.cumsum(sizes) - sizes - np.ravel(space.start)), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        # Clamped, because padding is 0, which may lie outside the space.
        places = (x.reshape(*x.shape[: x.ndim - self.rank], -1).long() + self.shift).clamp(0, self.size - 1)
        return torch.zeros(*places.shape[:-1], self.size, device=x.device).scatter_(-1, places, 1.0)


class Encoder(nn.Module):
    """One vector from all the leaves of an observation. Only images have weights here."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        found = dict(nest.named_leaves(leaf_spaces(space), "obs"))
        found.pop("obs.action_mask", None)
        self.paths = list(found)
        self.parts: Any = nn.ModuleList(map(_encoder_for, found.values()))
        self.size: Any = sum(part.size for part in self.parts)
        self.plain = self.paths == ["obs"] and isinstance(self.parts[0], Flat) and self.parts[0].rank == 1
        self.plain = self.plain and self.parts[0].scale is None

    def forward(self, obs: Nest) -> Tensor:
        if self.plain:
            return obs.float()
        leaves = dict(nest.named_leaves(obs, "obs"))
        return torch.cat([part(leaves[path]) for path, part in zip(self.paths, self.parts, strict=True)], -1)


class Memory(nn.Module):
    """An LSTM whose state, `(h, c)`, each `[B, size]`, starts at zero and stays there through leading padding.

    Its bias is an input that padding turns off, so one fused call serves columns that start at different rows.
    """

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size = count("memory", size)
        self.lstm = nn.LSTM(inputs + 1, self.size, bias=False)

    def initial_state(self, num_envs: int) -> State:
        zeros = self.lstm.weight_hh_l0.new_zeros(num_envs, self.size)  # type: ignore[operator]
        return zeros, zeros.clone()

    def forward(self, x: Tensor, state: State | None, valid: Tensor) -> tuple[Tensor, State]:
        """`x` is `[T, B, inputs]`, within one episode."""
        h, c = state or self.initial_state(x.shape[1])
        with torch.autocast(x.device.type, enabled=False):
            outputs, (h, c) = self.lstm(F.pad(x.float(), (0, 1), value=1.0) * valid[..., None], (h[None], c[None]))
        return outputs, (h[0], c[0])

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        weights: Any = self.lstm.weight_ih_l0, self.lstm.weight_hh_l0
        h, c = torch.lstm_cell(F.pad(x, (0, 1), value=1.0), state, *weights)
        return h, (h, c)

    def along(self, x: Tensor, next_x: Tensor, state: State | None, first: Tensor) -> tuple[Tensor, Tensor]:
        """The output at each step, and at its true successor. The state restarts wherever an episode does."""
        state, states = state or self.initial_state(x.shape[1]), []
        for row, goes_on in zip(x, ~first[..., None], strict=True):
            state = self.step(row, (state[0] * goes_on, state[1] * goes_on))[1]
            states.append(state)
        h, c = (torch.stack(part) for part in zip(*states, strict=True))
        return h, self.step(next_x.flatten(0, 1), (h.flatten(0, 1), c.flatten(0, 1)))[0].view_as(h)


def legal_actions(obs: Nest) -> Tensor | None:
    return obs["action_mask"].bool() if isinstance(obs, Mapping) and "action_mask" in obs else None


def _encoder_for(space: Any) -> nn.Module:
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return OneHot(space)
    is_image = space.dtype == np.uint8 and 2 <= len(space.shape) <= 4 and sorted(space.shape)[-2] >= 8
    return Convolutions(space.shape) if is_image else Flat(space)
