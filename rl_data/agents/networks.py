"""The networks that the agents are built from. All take any leading batch axes, unless they say otherwise."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from rl_data import nest
from rl_data.batch import Samples, Sequences, Steps
from rl_data.collect.spaces import describe, leaf_spaces
from rl_data.nest import Nest
from rl_data.settings import SettingError, choice, count, suggestion

MAX_WIDTH = 1_000_000
State = tuple[Tensor, Tensor]
Pair = tuple[Tensor, Tensor]
Keys = Sequence[str] | None  # Keys of a Dict observation; None is the whole observation.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": torch.relu, "tanh": torch.tanh, "elu": F.elu}


class MLP(nn.Module):
    """A perceptron from `[..., inputs]` to `[..., outputs]`. The output is float32 under mixed precision too."""

    capturable = True

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int, activation: str = "relu") -> None:
        super().__init__()
        sizes = [inputs, *(count("hidden", size, 1, MAX_WIDTH) for size in hidden), outputs]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        self.activation = ACTIVATIONS[choice("activation", activation, ACTIVATIONS)]

    def orthogonal(self, last_gain: float) -> Self:
        """Initialise the weights orthogonally and the biases to 0. Hidden layers have a gain of sqrt(2)."""
        for layer in self.layers:
            orthogonal(layer, last_gain if layer is self.layers[-1] else math.sqrt(2))
        return self

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            x = self.activation(layer(x))
        output: Tensor = last(x)
        return output.float()


class QHead(MLP):
    """`[..., inputs]` to Q `[..., actions]`. With `dueling`, Q = V + A - mean(A) (Wang et al. 2016)."""

    capturable = True

    def __init__(self, inputs: int, hidden: Sequence[int], actions: int, dueling: bool) -> None:
        super().__init__(inputs, hidden, actions + dueling)
        self.dueling = dueling

    def forward(self, x: Tensor) -> Tensor:
        output = super().forward(x)
        if not self.dueling:
            return output
        advantage = output[..., 1:]
        return output[..., :1] + advantage - advantage.mean(-1, keepdim=True)


class Target(nn.Module):
    """A target network: `network` is a frozen copy of `online`, always in eval mode. `follow` updates it."""

    capturable = True

    def __init__(self, online: nn.Module) -> None:
        super().__init__()
        self.network: Any = copy.deepcopy(online).requires_grad_(False)
        self._online = [online]  # The list keeps it from becoming a submodule, whose weights would be saved twice.
        self.eval()

    @property
    def online(self) -> nn.Module:
        """The network that this one follows."""
        return self._online[0]

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, so that targets are computed without dropout and batch statistics."""
        return super().train(False)

    @torch.no_grad()
    def follow(self, tau: float) -> None:
        """Polyak averaging: move the weights `tau` of the way to the online network's, and copy its buffers."""
        online = self.online
        # One kernel for all tensors, as in torch's own `AveragedModel`.
        torch._foreach_lerp_(list(self.network.parameters()), list(online.parameters()), tau)
        if buffers := list(self.network.buffers()):
            torch._foreach_copy_(buffers, list(online.buffers()))


class Convolutions(nn.Module):
    """Encodes uint8 images to `[..., size]`, with the network of Mnih et al. 2015, or a smaller one below 36 pixels."""

    capturable = True

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.rank = len(shape)
        self.channels_last = len(shape) >= 3 and shape[-1] < shape[-3]
        self.picture = shape[-3:-1] if self.channels_last else shape[-2:]
        large = min(self.picture) >= 36
        self.size = 512 if large else 128
        layers: list[nn.Module] = []
        channels = math.prod(shape) // math.prod(self.picture)
        sides = np.array(self.picture)
        for width, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, 3, 1), (32, 3, 2)]:
            layers += [nn.Conv2d(channels, width, kernel, stride), nn.ReLU()]
            channels = width
            sides = (sides - kernel) // stride + 1
        layers += [nn.Flatten(), nn.Linear(channels * int(sides.prod()), self.size), nn.ReLU()]
        self.layers = nn.Sequential(*layers)

    def forward(self, image: Tensor) -> Tensor:
        batch = image.shape[: image.ndim - self.rank]
        if self.channels_last:
            image = image.movedim(-1, -3)
        features: Tensor = self.layers(image.reshape(math.prod(batch), -1, *self.picture) / 255)
        return features.view(*batch, -1).float()


class Flat(nn.Module):
    """Flattens arrays to float vectors `[..., size]`. A uint8 Box whose upper bound is 255 is scaled to [0, 1]."""

    capturable = True

    def __init__(self, space: spaces.Box | spaces.MultiBinary) -> None:
        super().__init__()
        self.rank = len(space.shape)
        self.size = math.prod(space.shape)
        holds_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8 and np.all(space.high == 255)
        self.scale = 255 if holds_bytes else None

    def forward(self, x: Tensor) -> Tensor:
        if self.rank != 1:
            x = x.reshape(*x.shape[: x.ndim - self.rank], -1)
        return x.float() if self.scale is None else x / self.scale


class OneHot(nn.Module):
    """Encodes Discrete and MultiDiscrete values as one-hot vectors, concatenated to `[..., size]`."""

    capturable = True
    shift: Tensor

    def __init__(self, space: "spaces.Discrete[Any] | spaces.MultiDiscrete") -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self.rank = len(space.shape or ())
        self.size = int(sizes.sum())
        self.register_buffer("shift", torch.tensor(np.cumsum(sizes) - sizes - np.ravel(space.start)), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        # Clamped, because padding is 0, which may lie outside the space.
        indices = (x.reshape(*x.shape[: x.ndim - self.rank], -1).long() + self.shift).clamp(0, self.size - 1)
        return torch.zeros(*indices.shape[:-1], self.size, device=x.device).scatter_(-1, indices, 1.0)


class Encoder(nn.Module):
    """Encodes each array of an observation, except `action_mask`, and concatenates the results to `[..., size]`.

    Only the encoders of images have weights. A single float32 vector is passed on without a copy.

    Args:
        space: the observation space of one environment.
        keys: read only these keys, as returned by `observation_group`.
    """

    capturable = True

    def __init__(self, space: spaces.Space[Any], keys: Keys = None) -> None:
        super().__init__()
        self.keys = keys
        found = dict(nest.named_leaves(self.select(leaf_spaces(space)), "obs"))
        found.pop("obs.action_mask", None)
        parts = [_encoder_for(leaf) for leaf in found.values()]
        self.paths = list(found)
        self.parts = nn.ModuleList(parts)
        self.size = sum(part.size for part in parts)

    def select(self, obs: Nest) -> Nest:
        """`obs`, with only the keys that this encoder reads."""
        return obs if self.keys is None else select(obs, self.keys)

    def forward(self, obs: Nest) -> Tensor:
        if isinstance(obs, Tensor):
            (part,) = self.parts
            return cast(Tensor, part(obs))
        leaves = dict(nest.named_leaves(obs, "obs"))
        features: list[Tensor] = [part(leaves[path]) for path, part in zip(self.paths, self.parts, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, -1)


class Critics(nn.Module):
    """Two Q networks for continuous actions, and the encoder that they read."""

    capturable = True

    def __init__(self, space: spaces.Space[Any], actions: int, hidden: Sequence[int], keys: Keys = None) -> None:
        super().__init__()
        self.encoder = Encoder(space, keys)
        self.first = MLP(self.encoder.size + actions, hidden, 1)
        self.second = MLP(self.encoder.size + actions, hidden, 1)

    def forward(self, features: Tensor, action: Tensor, frozen: bool = False) -> Tensor:
        """Both Q values, `[B, 2]`. With `frozen`, gradients reach the inputs but not the weights."""
        x = torch.cat([features, action], -1)
        return torch.cat([with_frozen_weights(q, x) if frozen else q(x) for q in (self.first, self.second)], -1)


class Memory(nn.Module):
    """An LSTM whose state `(h, c)`, each `[B, size]`, starts at zero and stays zero through leading padding.

    The bias is an extra input, which is 0 on padding. So one fused LSTM call handles sequences that start at different
    rows.
    """

    capturable = True

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size = count("memory", size, 1, MAX_WIDTH)
        self.lstm = nn.LSTM(inputs + 1, self.size, bias=False)

    def initial_state(self, num_envs: int) -> State:
        """Zeros, each `[num_envs, size]`."""
        zeros = next(self.parameters()).new_zeros(num_envs, self.size)
        return zeros, zeros.clone()

    def forward(self, x: Tensor, state: State | None, valid: Tensor) -> tuple[Tensor, State]:
        """The outputs `[T, B, size]` and the last state, for `x` `[T, B, inputs]` within one episode."""
        h, c = state or self.initial_state(x.shape[1])
        with torch.autocast(x.device.type, enabled=False):
            outputs, (h, c) = self.lstm(F.pad(x.float(), (0, 1), value=1.0) * valid[..., None], (h[None], c[None]))
        return outputs, (h[0], c[0])

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """The output `[B, size]` and the next state, for `x` `[B, inputs]`."""
        h, c = torch.lstm_cell(F.pad(x, (0, 1), value=1.0), state, *self.lstm.all_weights[0])
        return h, (h, c)

    def along(self, x: Tensor, next_x: Tensor, state: State | None, first: Tensor) -> Pair:
        """The outputs `[T, B, size]` at each step's `x` and `next_x`. The state is reset where `first` is set."""
        state = state or self.initial_state(x.shape[1])
        states = []
        for row, continues in zip(x, ~first[..., None], strict=True):
            _, state = self.step(row, (state[0] * continues, state[1] * continues))
            states.append(state)
        h, c = (torch.stack(part) for part in zip(*states, strict=True))
        next_h, _ = self.step(next_x.flatten(0, 1), (h.flatten(0, 1), c.flatten(0, 1)))
        return h, next_h.view_as(h)


class Memories(nn.ModuleList):
    """The actor's `Memory` and the critic's. With `size=0` the list is empty, and features pass through unchanged.

    In each pair of arguments or results, the actor's comes first. The results are `[..., outputs]`.
    """

    capturable = True

    def __init__(self, inputs: tuple[int, int], size: int) -> None:
        super().__init__([Memory(each, size) for each in inputs] if size else [])
        self.outputs = (size, size) if size else inputs

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Memory]: ...

    def initial_state(self, num_envs: int) -> tuple[State, ...] | None:
        """The initial state of both LSTMs, or None without them."""
        return tuple(memory.initial_state(num_envs) for memory in self) or None

    def step(self, x: Pair, state: Nest) -> tuple[Tensor, Tensor, Nest]:
        """One step, from features `[B, inputs]`: the actor's output, the critic's, and the next state."""
        if not self:
            return *x, None
        actor, critic = self
        for_actor, actor_state = actor.step(x[0], state[0])
        for_critic, critic_state = critic.step(x[1], state[1])
        return for_actor, for_critic, (actor_state, critic_state)

    def step_critic(self, x: Tensor, state: Nest) -> Tensor:
        """Only the critic's output of `step`."""
        if not self:
            return x
        _, critic = self
        return critic.step(x, state[1])[0]

    def forward(self, x: Pair, batch: Samples | Sequences) -> Pair:
        """Unroll both LSTMs over a batch of sequences, whose observations have the features `x` `[T, B, inputs]`."""
        if not self or not isinstance(batch, Sequences):
            return x
        actor, critic = self
        return actor(x[0], batch.state[0], batch.valid)[0], critic(x[1], batch.state[1], batch.valid)[0]

    def along(self, x: Pair, next_x: Pair, steps: Steps) -> tuple[Tensor, Tensor, Tensor]:
        """Unroll over raw steps `[T, B, inputs]`: the actor's output, the critic's, and the critic's at `next_obs`."""
        if not self:
            return *x, next_x[1]
        actor, critic = self
        for_actor, _ = actor.along(x[0], next_x[0], steps.state[0], steps.first)
        return for_actor, *critic.along(x[1], next_x[1], steps.state[1], steps.first)


def observation_group(name: str, keys: Keys, space: spaces.Space[Any]) -> Keys:
    """Check the `keys` of the setting `name`, and put them in the space's order. None stands for all keys."""
    if keys is None:
        return None
    wanted = [keys] if isinstance(keys, str) else list(keys)
    if not isinstance(space, spaces.Dict):
        raise SettingError(f"{name}={wanted} needs a Dict observation, but env has {describe(space)}")
    known = [key for key in space.spaces if key != "action_mask"]
    for key in wanted:
        if key not in space.spaces:
            near = suggestion(str(key), known)
            raise SettingError(f"{name} has {key!r}, which the observation lacks.{near} Its keys: {', '.join(known)}")
    chosen = [key for key in known if key in wanted]
    if not chosen:
        raise SettingError(f"{name} needs one or more of the observation's keys: {', '.join(known)}")
    return None if chosen == known else chosen


def observation_groups(actor_obs: Keys, critic_obs: Keys, space: spaces.Space[Any]) -> tuple[Keys, Keys]:
    """The actor's keys and the critic's. By default the actor omits a global state that `critic_obs` names."""
    critic_keys = observation_group("critic_obs", critic_obs, space)
    centralised = critic_obs is not None and (critic_keys is None or "state" in critic_keys)
    if actor_obs is None and centralised and isinstance(space, spaces.Dict) and {"obs", "state"} <= space.keys():
        actor_obs = [key for key in space.spaces if key != "state"]
    return observation_group("actor_obs", actor_obs, space), critic_keys


def select(obs: Nest, keys: Keys) -> Nest:
    """`obs`, with only `keys`, so that the other keys need not be normalised."""
    return obs if keys is None else {key: obs[key] for key in keys}


def with_frozen_weights(network: nn.Module, x: Tensor) -> Tensor:
    """`network(x)`, whose gradient reaches `x` but not the weights."""
    constants = {name: weight.detach() for name, weight in network.named_parameters(remove_duplicate=False)}
    output: Tensor = torch.func.functional_call(network, constants, x, tie_weights=False)
    return output


def orthogonal(network: nn.Module, gain: float = math.sqrt(2)) -> None:
    """Initialise each linear and convolutional layer of `network` orthogonally, with biases of 0."""
    for layer in network.modules():
        if isinstance(layer, (nn.Conv2d, nn.Linear)) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)


def _encoder_for(space: Any) -> OneHot | Convolutions | Flat:
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return OneHot(space)
    is_image = space.dtype == np.uint8 and 2 <= len(space.shape) <= 4 and sorted(space.shape)[-2] >= 8
    return Convolutions(space.shape) if is_image else Flat(space)
