"""Raw steps, and the batches that an agent receives. The dataclasses are not frozen, because Lightning refuses that."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from rl_data import nest, transfer
from rl_data.nest import Nest

VECTOR_REWARD = "reward_vector"  # The extra that holds a reward `[N, K]`. The step's `reward` is its sum.
POLICY_VERSION = "policy_version"  # The extra that holds the update count of the weights that a Ray actor acted with.
_WITHOUT_TIME_AXIS = ("state", "weight", "index")  # The fields of a time-major batch that are `[B, ...]`.


class Lazy:
    """A nest that is computed at the first call, and then cached."""

    def __init__(self, make: Callable[[], Nest]) -> None:
        self._make: Callable[[], Nest] | None = make
        self._made: Nest = None

    def __call__(self) -> Nest:
        # A compiled loss must not trace into the store. As a decorator, `disable` would load the compiler at import.
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._compute_once)()  # type: ignore[no-untyped-call]
        return self._compute_once()

    def _compute_once(self) -> Nest:
        if self._make is not None:
            self._made = self._make()
            self._make = None
        return self._made


def _flatten(node: Any) -> tuple[list[Any], Any]:
    """The children of a pytree node are the fields that hold tensors. To torch, None and flags would be leaves."""
    fields = dict(vars(node))
    if fields.get("streams"):
        fields["streams"] = {name: _present(stream._asdict()) for name, stream in fields["streams"].items()}
    children = {name: value for name, value in _present(fields).items() if not isinstance(value, bool)}
    return list(children.values()), (list(children), {name: fields[name] for name in fields if name not in children})


def _keyed(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    children, context = _flatten(node)
    return list(zip(map(pytree.GetAttrKey, context[0]), children, strict=True)), context


def _unflatten(kind: Callable[..., Any], children: Iterable[Any], context: Any) -> Any:
    names, constants = context
    fields = constants | dict(zip(names, children, strict=True))
    if streams := fields.get("streams"):
        fields["streams"] = {name: StreamTargets(*map(own.get, StreamTargets._fields)) for name, own in streams.items()}
    return kind(**fields)


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


class Batch:
    """The base class of all batches. `len`, indexing and joining work on the axis of `B`, wherever a field has it.

    `batch[:32]` and `batch[mask]` select rows, or sequences. `torch.cat([first, second])` joins batches that have the
    same fields. If a `Draw` has `repeat`, all three work on that axis instead, so `batch[i]` is one ordinary batch.
    A batch is also a node of torch's pytrees, whose leaves are its tensors.
    """

    def __init_subclass__(cls) -> None:
        name = f"{cls.__module__}.{cls.__qualname__}"
        unflatten = partial(_unflatten, cls)
        pytree.register_pytree_node(cls, _flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=_keyed)

    def __len__(self) -> int:
        fields = stored_fields(self)
        name = "valid" if "valid" in fields else "returns"
        return int(fields[name].shape[self._batch_axis(name)])

    def __getitem__(self, key: int | slice | Sequence[int] | Tensor | np.ndarray) -> Self:
        if isinstance(key, (str, tuple)):
            raise TypeError(f"a batch takes one index, for its rows; got {key!r}. Its fields are attributes: batch.obs")
        if key is None or (isinstance(key, (Tensor, np.ndarray, list)) and torch.as_tensor(key).ndim > 1):
            raise IndexError("a batch's index must have one axis at most: index it once for each part")
        return map_rows(lambda axis, leaf: leaf[(*[slice(None)] * axis, key)], self)

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is not torch.cat or len(args) != 1 or kwargs:
            raise TypeError("of torch's functions, only torch.cat(batches) takes batches, and without a dim")
        return cls.cat(*args)

    @classmethod
    def cat(cls, batches: Sequence[Self]) -> Self:
        """One batch with the rows of all `batches`, `[B1 + B2 + ...]`. `torch.cat(batches)` calls this."""
        layouts = [_layout(batch) for batch in batches]
        for layout in layouts[1:]:
            for name in (name for name in layouts[0] | layout if layouts[0].get(name) != layout.get(name)):
                found = " and ".join(each.get(name, "missing") for each in (layouts[0], layout))
                raise ValueError(f"batches can be joined only if their fields agree, but {name} is {found}")
        return map_rows(lambda axis, *leaves: torch.cat(leaves, axis), *batches)

    def _batch_axis(self, name: str) -> int:
        """The axis of the field `name` that `len`, indexing and joining work on."""
        valid = stored_fields(self).get("valid")  # Only time-major batches have it. `repeat` gives it a third axis.
        return int(valid is not None and valid.ndim == 2 and name not in _WITHOUT_TIME_AXIS)

    def to(self, device: torch.device | str, non_blocking: bool = True) -> Self:
        """The same data on `device`. Copies to a GPU are always asynchronous."""
        moved: Self = transfer.moved(self, torch.device(device))
        return moved


AnyBatch = TypeVar("AnyBatch", bound=Batch)
Served = Batch | dict[str, Batch | None]  # What an update gets: one batch, or a dict of batches by draw.


@dataclass
class Steps(Batch):
    """Raw experience, time-major. A column is one environment's consecutive steps.

    Attributes:
        obs: `[T, B, ...]`, the observation that the agent acted on.
        action: `[T, B, ...]`.
        reward: `[T, B]` float32.
        next_obs: `[T, B, ...]`, the true successor, never a reset observation.
        terminated: `[T, B]` bool. It wins if `truncated` is set too.
        truncated: `[T, B]` bool.
        first: `[T, B]` bool, the first step of an episode.
        valid: `[T, B]` bool, the rows that hold a step. The others are padding.
        extras: each `[T, B, ...]`, the other fields that were added with the step.
        log_prob: `[T, B]`, of the action under the policy that took it, if it was added.
        value: `[T, B]`, the value that `act` gave, if it was added.
        state: `[B, ...]`, the recurrent state from before the first valid row.
        on_policy: the agent will not bootstrap, so the estimator must.
        replayed: the steps may have been estimated before, and `value` is from older weights.
        around: each `[T, B, ...]`, context from outside these rows, for `ReturnToGo` and `Streams`.
    """

    obs: Nest
    action: Tensor
    reward: Tensor
    next_obs: Nest
    terminated: Tensor
    truncated: Tensor
    first: Tensor
    valid: Tensor
    extras: dict[str, Nest] = field(default_factory=dict)
    log_prob: Tensor | None = None
    value: Tensor | None = None
    state: Nest = None
    on_policy: bool = False
    replayed: bool = False
    around: dict[str, Nest] | None = None


class StreamTargets(NamedTuple):
    """One reward stream's targets. Each field has the meaning and the shape of the batch's own, or is None."""

    returns: Tensor
    discount: Tensor
    advantage: Tensor | None
    next_obs: Nest
    next_index: Tensor | None
    value: Tensor | None
    extras: dict[str, Nest]


class _OnPolicyOnly:
    """Stands for a field that only `Samples` has, so that reading it from a replayed batch names the way out."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, batch: object, owner: type) -> NoReturn:
        raise AttributeError(
            f"a replayed batch has no field {self.name}. For an on-policy agent, use buffer=rollout (RolloutBuffer). "
            "In replay, what act() or the estimator gave is in batch.extras"
        )


@dataclass
class Transitions(Batch):
    """Single steps from replay. The target is `returns + discount * V(next_obs)`.

    Attributes:
        obs: `[B, ...]`.
        action: `[B, ...]`.
        returns: `[B]` float32.
        discount: `[B]` float32, 0 where nothing is left to bootstrap from.
        next_obs: `[B, ...]`, the observation to bootstrap from.
        weight: `[B]` float32, the importance weight for the loss.
        index: `[B]` int64, for `update_priorities`.
        extras: each `[B, ...]`: the steps' other stored fields, and the estimator's other targets.
        steps: `[horizon + 1, B]`, the windows, if the buffer has `steps=True`.
        time: `[B]` int64, steps since the episode's start, with `ReturnToGo`.
        streams: each reward stream's targets, with `Streams`.
        reward: `[B]` float32, from a `Draw` with no estimator.
        terminated: `[B]` bool, from a `Draw` with no estimator.
        truncated: `[B]` bool, from a `Draw` with no estimator.
        future_obs: `[B, ...]`, a later observation of the step's episode, from a `Draw` with `future`.
        future_steps: `[B]` int64, how many steps later that is: 1 or more.
    """

    obs: Nest
    action: Tensor
    returns: Tensor
    discount: Tensor
    next_obs: Nest
    weight: Tensor
    index: Tensor
    extras: dict[str, Nest]
    steps: Steps | None = None
    time: Tensor | None = None
    streams: dict[str, StreamTargets] | None = None
    reward: Tensor | None = None
    terminated: Tensor | None = None
    truncated: Tensor | None = None
    future_obs: Nest = None
    future_steps: Tensor | None = None

    advantage = _OnPolicyOnly()
    log_prob = _OnPolicyOnly()
    value = _OnPolicyOnly()

    @property
    def step_index(self) -> Tensor:
        """`[B]` int64, for `write`."""
        return self.index


@dataclass
class Samples(Batch):
    """Single steps from `RolloutBuffer` or `EpisodeBuffer`.

    Attributes:
        obs: `[B, ...]`.
        action: `[B, ...]`.
        returns: `[B]` float32, the complete target, with its bootstrap.
        discount: `[B]` zeros, so that a loss written for `Transitions` works too.
        next_obs: `[B, ...]`. It is gathered when it is first read.
        advantage: `[B]` float32.
        log_prob: `[B]`, of the action under the policy that took it, if it was added.
        value: `[B]`, the value that `act` gave, if it was added.
        extras: each `[B, ...]`: the steps' other stored fields, and the estimator's other targets.
        steps: `[T, num_envs]`, the whole round, if the buffer has `steps=True`.
        time: `[B]` int64, steps since the episode's start, with `ReturnToGo`.
        streams: each reward stream's targets, with `Streams`.
    """

    obs: Nest
    action: Tensor
    returns: Tensor
    discount: Tensor
    next_obs: Nest
    advantage: Tensor
    log_prob: Tensor | None
    value: Tensor | None
    extras: dict[str, Nest]
    steps: Steps | None = None
    time: Tensor | None = None
    streams: dict[str, StreamTargets] | None = None

    def defer_next_obs(self, make: Callable[[], Nest]) -> Lazy:
        """Make `next_obs` lazy: `make` is called when the field is first read, by name or through `vars`."""
        del self.next_obs
        self._later = later = Lazy(make)
        return later

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)  # The default would copy or pickle the `Lazy`, and with it the whole round.

    if not TYPE_CHECKING:  # A type checker would take these to mean that any attribute exists.

        def __getattr__(self, name: str) -> Any:
            if name != "next_obs":
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            self.next_obs = self._later()
            return self.next_obs

        @property
        def __dict__(self) -> dict[str, Any]:
            fields = stored_fields(self)
            if "_later" in fields:
                for name in self.__dataclass_fields__:  # Restore the order of the fields.
                    fields[name] = self.next_obs if name not in fields else fields.pop(name)
                del fields["_later"]
            return fields


@dataclass
class Sequences(Batch):
    """Sequences, time-major. The target is `returns + discount * V(obs).gather(0, next_index)`.

    Attributes:
        obs: `[T, B, ...]`. The last valid row holds only an observation.
        action: `[T, B, ...]`.
        reward: `[T, B]` float32.
        returns: `[T, B]` float32.
        discount: `[T, B]` float32.
        extras: each `[T, B, ...]`: the steps' other stored fields, and the estimator's other targets.
        valid: `[T, B]` bool, the rows that hold an observation: one more than hold a step. The rest is padding.
        mask: `[T, B]` bool, the rows to learn from.
        first: `[T, B]` bool, the first step of an episode.
        terminated: `[T, B]` bool.
        next_index: `[T, B]` int64, the row to bootstrap from. None across episodes.
        state: `[B, ...]`, the recurrent state from before the first valid row.
        weight: `[B]` float32, the importance weight for the loss.
        index: `[B]` int64, for `update_priorities`.
        log_prob: `[T, B]`, of the action under the policy that took it, if it was added.
        value: `[T, B]`, the value that `act` gave, if it was added.
        advantage: `[T, B]`, if the estimator gives one.
        next_obs: `[T, B, ...]`, the observation to bootstrap from. Only across episodes.
        steps: the raw steps, if the buffer has `steps=True`.
        time: `[T, B]` int64, steps since the episode's start, with `ReturnToGo`.
        streams: each reward stream's targets, with `Streams`.
        truncated: `[T, B]` bool.
        step_index: `[T, B]` int64, for `write`. From replay only.
        future_obs: `[T, B, ...]`, a later observation of each step's episode, from a `Draw` with `future`.
        future_steps: `[T, B]` int64, how many steps later that is. It is 0 in a row without a step.
    """

    obs: Nest
    action: Tensor
    reward: Tensor
    returns: Tensor
    discount: Tensor
    extras: dict[str, Nest]
    valid: Tensor
    mask: Tensor
    first: Tensor
    terminated: Tensor
    next_index: Tensor | None
    state: Nest
    weight: Tensor
    index: Tensor
    log_prob: Tensor | None = None
    value: Tensor | None = None
    advantage: Tensor | None = None
    next_obs: Nest = None
    steps: Steps | None = None
    time: Tensor | None = None
    streams: dict[str, StreamTargets] | None = None
    truncated: Tensor | None = None
    step_index: Tensor | None = None
    future_obs: Nest = None
    future_steps: Tensor | None = None


def map_rows(function: Callable[..., Tensor], first: AnyBatch, *others: AnyBatch) -> AnyBatch:
    """A batch like `first`, whose leaves are `function(batch_axis, *matching_leaves)`."""
    fields = dict(vars(first))
    for name, value in fields.items():
        matching = [vars(other)[name] for other in others]
        if isinstance(value, Steps) and value.on_policy:  # The whole round, which has no row for each of the batch's.
            fields[name] = value if all(other is value for other in matching) else None
        elif isinstance(value, Steps):
            fields[name] = map_rows(function, value, *matching)
        elif not isinstance(value, bool):
            fields[name] = nest.apply(partial(function, first._batch_axis(name)), value, *matching)
    return type(first)(**fields)


def _layout(batch: Batch) -> dict[str, str]:
    """What must be equal in batches that are joined: the class, and each leaf's shape apart from the batch axis."""
    layout = {"the class": type(batch).__name__}
    for name, value in vars(batch).items():
        if isinstance(value, Steps):
            layout |= {} if value.on_policy else {f"{name}.{key}": text for key, text in _layout(value).items()}
        elif not isinstance(value, bool):
            for path, leaf in nest.named_leaves(value, name):
                sizes = ("B" if axis == batch._batch_axis(name) else str(size) for axis, size in enumerate(leaf.shape))
                layout[path] = f"[{', '.join(sizes)}]"
    return layout


def stored_fields(instance: object) -> dict[str, Any]:
    """Like `vars`, but it does not compute a lazy `next_obs`."""
    fields: dict[str, Any] = (
        vars(Batch)["__dict__"].__get__(instance) if isinstance(instance, Batch) else vars(instance)
    )
    return fields


def device_of(agent: object, default: torch.device) -> torch.device:
    """Where `agent` computes: its `device`, or that of its parameters, or else `default`."""
    device = getattr(agent, "device", None)
    if isinstance(device, torch.device):
        return device
    return next(agent.parameters(), torch.empty(0)).device if isinstance(agent, torch.nn.Module) else default


def to_plain(batch: Batch) -> dict[str, Any]:
    """A copy of `batch` as a dict, for checkpoints, which hold no classes."""
    fields = {name: to_plain(value) if isinstance(value, Batch) else value for name, value in vars(batch).items()}
    return {"class": type(batch).__name__, **nest.apply(_cloned, fields)}


def from_plain(plain: dict[str, Any]) -> Any:
    """The inverse of `to_plain`: a batch of whichever class was saved."""
    kind = {kind.__name__: kind for kind in (Steps, Transitions, Samples, Sequences)}[plain["class"]]
    fields = nest.apply(_cloned, {name: value for name, value in plain.items() if name != "class"})
    if fields.get("steps"):
        fields["steps"] = from_plain(fields["steps"])
    if fields.get("streams"):
        fields["streams"] = {name: StreamTargets(*stream) for name, stream in fields["streams"].items()}
    return kind(**fields)


def _cloned(leaf: object) -> object:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
