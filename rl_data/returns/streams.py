"""Reward streams: several rewards at once, each with its own source, estimator and value function."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field, replace
from operator import itemgetter
from typing import cast

import torch
from torch import Tensor

from rl_data import graphs, nest
from rl_data.batch import VECTOR_REWARD, Steps
from rl_data.boundary import ends
from rl_data.nest import Nest
from rl_data.protocols import Recurrent, State
from rl_data.returns.critic import MAIN, ValueHead, stream_entry, uses_agent, with_value_cache
from rl_data.returns.estimators import TIME, ReturnToGo, truncate_at_padding
from rl_data.returns.info import Info
from rl_data.returns.protocol import (
    Composite,
    Estimator,
    Stateful,
    Targets,
    discount_infos,
    estimate,
    running_transforms,
)
from rl_data.returns.scan import window_ends
from rl_data.settings import SettingError, count
from rl_data.validator import REWARD, Validator

STREAMS = "_streams"  # The key of the streams' own targets, which become `batch.streams`.
_NO_DISCOUNT = -1.0  # Stored where a step's info lacks its discount, so that the buffer refuses that step.
_PER_STREAM_SETTINGS = ("gamma", "lam", "n", "horizon", "critic", "one_step", "transforms")


@dataclass(frozen=True, eq=False)
class Stream(Composite):
    """One reward stream of `Streams`. Used alone as an estimator, it is the stream "reward".

    Args:
        estimator: turns the stream's rewards into targets.
        source: where its rewards come from: `"reward"`; a number, for that entry of a vector reward; `Info(...)`; the
            name of a method of the agent; or a function. A method or function is called at each draw. It takes `Steps`
            and returns `[T, B]` or `[T, B, K]`.
        episodic: False sums and bootstraps across episode ends, as if the environment's steps were one episode.
        log: report each episode's total. A method or function is then also called at each step that is taken.
    """

    capturable = True
    estimator: Estimator
    source: str | int | Info | Callable[[Steps], Tensor] = MAIN
    _: KW_ONLY
    episodic: bool = True
    log: bool = True
    name: str = field(default=MAIN, init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.estimator, Estimator) or isinstance(self.estimator, Composite):
            raise SettingError(f"estimator must be one estimator, such as GAE(...); got {self.estimator!r}")
        if not isinstance(self.source, str) and not callable(self.source):
            vars(self)["source"] = count("source, as an entry of a vector reward,", self.source, 0)
        if self.episodic not in (True, False):
            raise SettingError(f"episodic must be True or False; got {self.episodic!r}")
        if isinstance(self.estimator, ReturnToGo) and not self.episodic:
            raise SettingError("episodic=False does not apply to ReturnToGo, which sums to the episode's end")

    @property
    def parts(self) -> list[Estimator]:
        """Its one estimator."""
        return [self.estimator]

    @property
    def needs(self) -> tuple[str, ...]:
        """The agent's methods that its estimator and its source call."""
        method = [self.source] if isinstance(self.source, str) and self.source != MAIN else []
        return (*self.estimator.needs, *method)

    @property
    def computed(self) -> bool:
        """Whether its source is a method or a function, which may read any field of the steps."""
        return not isinstance(self.source, (int, Info)) and self.source != MAIN

    def rewards(self, steps: Steps, agent: object) -> Tensor:
        """This stream's reward at each of `steps`, float32 `[T, B]` or `[T, B, K]`, and 0 on padding."""
        graphs.uses(self)
        values = self._read(steps, agent)
        shape = steps.valid.shape
        if not isinstance(values, Tensor) or values.shape[:2] != shape or values.ndim > 3:
            gave = f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise SettingError(f"the source of stream {self.name!r} must give a tensor {list(shape)}; got {gave}")
        values = values.to(steps.reward).squeeze(2) if values.ndim == 3 else values.to(steps.reward)
        values = torch.where(steps.valid[..., None] if values.ndim == 3 else steps.valid, values, 0.0)
        if self.source != MAIN and values.is_cpu:  # On an accelerator, only the collector checks them.
            Validator("time step").check(f"the stream {self.name!r}", values, REWARD)
        return values

    @torch.no_grad()
    def __call__(self, steps: Steps, agent: object = None) -> Targets:
        """Its estimator's targets, and under `STREAMS` a copy that becomes `batch.streams[name]`."""
        rewards = self.rewards(steps, agent)
        stored = stream_entry(steps.value, self.name)
        extras = {name: extra for name, extra in steps.extras.items() if name != VECTOR_REWARD}
        if rewards.ndim == 3:
            extras[VECTOR_REWARD] = rewards
        resets = None
        if not self.episodic:
            known = (steps if "successor" in (steps.around or {}) else with_successors(steps)).around or {}
            steps = replace(steps, next_obs=known["successor"])
            resets = None if steps.state is None else known["resets"]
        if resets is not None and "next_state" in extras and hasattr(agent, "initial_state"):
            extras["next_state"] = _restarted(extras["next_state"], resets, agent)
        own = replace(steps, reward=rewards.sum(2) if rewards.ndim == 3 else rewards, value=stored, extras=extras)
        if not self.episodic:
            never = torch.zeros_like(steps.valid)
            own = truncate_at_padding(replace(own, terminated=never, truncated=never, first=never))
        targets = estimate(self.estimator, own, None if agent is None else ValueHead(agent, self.name, steps, resets))
        served = {"span": steps.valid.long(), **targets, "value": stored, "reward": rewards}
        served.pop(TIME, None)
        if not self.episodic and not steps.on_policy:
            columns = torch.arange(rewards.shape[1], device=rewards.device)
            served["next_obs"] = nest.apply(itemgetter((window_ends(served["span"]), columns)), steps.next_obs)
        return {**targets, STREAMS: {self.name: served}}

    def state_dict(self) -> State:
        """Its estimator's state."""
        return {"stream": self.estimator.state_dict() if isinstance(self.estimator, Stateful) else None}

    def load_state_dict(self, state: State) -> None:
        """Restore what `state_dict` gave."""
        if "stream" not in state:
            raise SettingError("cannot resume: the checkpoint's estimator was not a Stream")
        if state["stream"] is not None and isinstance(self.estimator, Stateful):
            self.estimator.load_state_dict(state["stream"])

    def _read(self, steps: Steps, agent: object) -> object:
        source = self.source
        vector = steps.extras.get(VECTOR_REWARD)
        if source == MAIN:
            return steps.reward if vector is None else vector
        if isinstance(source, int):
            if vector is None or source >= vector.shape[2]:
                has = "is one number" if vector is None else f"has {vector.shape[2]}"
                raise SettingError(f"stream {self.name!r} takes entry {source} of the reward, which {has}")
            return vector[..., source]
        function = getattr(agent, source, None) if isinstance(source, str) else source
        if not callable(function):
            raise SettingError(f"stream {self.name!r} needs an agent with {source}(steps). For info, use Info(...)")
        if isinstance(source, str):
            uses_agent(agent)
        else:
            graphs.uses(source)
        return function(steps)


class Streams(Composite):
    """An estimator that gives each named stream its own targets, in `batch.streams[name]`.

    The agent's `value` gives a dict with the same names. `streams[name]` is that stream's estimator.

    Args:
        reward: an estimator or a `Stream`. Its targets are also the batch's own fields.
        others: a `Stream` for each further name.
    """

    capturable = True

    def __init__(self, reward: Estimator, **others: Stream) -> None:
        self.streams: dict[str, Stream] = {}
        for name, stream in {MAIN: reward if isinstance(reward, Stream) else Stream(reward), **others}.items():
            if not isinstance(stream, Stream):
                raise SettingError(f"{name} must be a Stream(estimator, source) to name its source; got {stream!r}")
            if name == "discounted":
                raise SettingError("a stream cannot be named discounted: train/discounted_return is the run's own")
            self.streams[name] = copy.copy(stream)
            vars(self.streams[name])["name"] = name
        running = [id(transform) for part in self.parts for transform in running_transforms(part)]
        if len(set(running)) < len(running):
            raise SettingError("two streams share a transform that keeps statistics: give each its own")

    def __setattr__(self, name: str, value: object) -> None:
        if name in _PER_STREAM_SETTINGS:  # Nothing would read it on this object.
            raise SettingError(f"each stream has its own {name}: set estimator[{MAIN!r}].{name}, or another stream's")
        super().__setattr__(name, value)

    def __getitem__(self, name: str) -> Estimator:
        if name not in self.streams:
            raise KeyError(f"there is no stream {name!r}, only {list(self.streams)}")
        return self.streams[name].estimator

    @property
    def parts(self) -> list[Estimator]:
        """Each stream's estimator, that of "reward" first."""
        return [stream.estimator for stream in self.streams.values()]

    @property
    def needs(self) -> tuple[str, ...]:
        """The agent's methods that any stream calls."""
        return tuple(dict.fromkeys(method for stream in self.streams.values() for method in stream.needs))

    def __call__(self, steps: Steps, agent: object = None) -> Targets:
        """The targets of the stream "reward", and under `STREAMS` those that become `batch.streams`."""
        agent = with_value_cache(agent)
        return merged([stream(steps, agent) for stream in self.streams.values()])

    def state_dict(self) -> State:
        """Each stream's state."""
        return {"streams": {name: stream.state_dict() for name, stream in self.streams.items()}}

    def load_state_dict(self, state: State) -> None:
        """Restore what `state_dict` gave, into streams of the same names."""
        saved = state.get("streams", {})
        if saved.keys() != self.streams.keys():
            raise SettingError(f"cannot resume with the streams {list(self.streams)}: the checkpoint has {list(saved)}")
        for name, stream in self.streams.items():
            stream.load_state_dict(saved[name])


def streams_of(estimator: object) -> list[Stream]:
    """The streams of any estimator, with "reward" first. A plain estimator has none."""
    if isinstance(estimator, Streams):
        return list(estimator.streams.values())
    return [estimator] if isinstance(estimator, Stream) else []


def info_defaults(estimators: Iterable[Estimator], no_discount: float | None = _NO_DISCOUNT) -> dict[str, float | None]:
    """The entries of `info` that the estimators read, each with its default: `no_discount` for a discount without."""
    defaults: dict[str, float | None] = {}
    for estimator in estimators:
        sources = [stream.source for stream in streams_of(estimator)]
        entries = [(source.key, source.default) for source in sources if isinstance(source, Info)]
        for info in discount_infos(estimator):
            entries.append((info.key, no_discount if info.default is None else info.default))
        for key, default in entries:
            if defaults.setdefault(key, default) != default:
                raise SettingError(f"Info({key!r}) is stored once, so it cannot have two defaults")
    return defaults


def merged(each: list[Targets]) -> Targets:
    """Merge the targets of single streams into one set. Those of "reward" must come first."""
    streams = {name: own for targets in each for name, own in targets[STREAMS].items()}
    time = [(TIME, targets[TIME]) for targets in each if TIME in targets]
    return {**each[0], **dict(time), STREAMS: streams}


def with_successors(steps: Steps, following: tuple[Nest, Tensor] | None = None) -> Steps:
    """`steps` with what a stream with `episodic=False` needs, in `around`.

    `successor`, `[T, B, ...]`, is `next_obs`, but at an episode's end the next episode's first observation. `resets`,
    bool `[T, B]`, marks those ends.

    Args:
        following: the `obs` after each column's last valid row, `[B, ...]`, and whether it is known, bool `[B]`.
    """
    is_end = ends(steps.terminated, steps.truncated) & steps.valid
    has_next = steps.valid.roll(-1, 0)
    has_next[-1].fill_(False)
    next_row = nest.apply(lambda obs: obs.roll(-1, 0), steps.obs)
    if following is not None:
        next_row = _select(has_next, next_row, following[0])
        has_next = has_next | following[1]
    resets = is_end & has_next
    successor = _select(resets, next_row, steps.next_obs)
    return replace(steps, around=(steps.around or {}) | {"successor": successor, "resets": resets})


def _restarted(states: Nest, resets: Tensor, agent: object) -> Nest:
    """`states`, `[T, B, ...]`, with the agent's initial state where `resets`, `[T, B]`, is set."""
    initial = cast(Recurrent, agent).initial_state(resets.shape[1])
    return _select(~resets, states, nest.apply(lambda start, state: start.to(state), initial, states))


def _select(mask: Tensor, chosen: Nest, other: Nest) -> Nest:
    """Leaf by leaf, `chosen`, `[T, B, ...]`, where `mask`, `[T, B]`, is set, and `other` elsewhere."""
    return nest.apply(lambda a, b: torch.where(mask.reshape(*mask.shape, *[1] * (a.ndim - 2)), a, b), chosen, other)
