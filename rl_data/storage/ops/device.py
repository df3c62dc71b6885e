"""The torch backend. Its calls have fixed shapes and cause no GPU sync, so a CUDA graph can capture them."""

import weakref
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, nest, transfer
from rl_data.batch import Transitions
from rl_data.boundary import bootstraps, same_episode
from rl_data.devices import widest_float
from rl_data.graphs.recording import Recording, current
from rl_data.nest import Nest, Rows
from rl_data.storage.kernels import AGE, COUNT, ENDED, FLAGS, OLDEST, REWARD, TERMINATED, TRUNCATED
from rl_data.storage.layout import as_bytes, bad_shift
from rl_data.storage.ops.device_index import DeviceIndex
from rl_data.storage.ops.device_tree import DeviceTree
from rl_data.storage.payload.device import as_words
from rl_data.storage.store import REWARD_FIELD, Step, Store
from rl_data.storage.tree import SumTree
from rl_data.validator import ValidatedStep, on_accelerator

Events = tuple[
    Tensor, Tensor, Tensor
]  # Slots that expired and slots now complete, padded with -1; `update_sequence_starts`'s result.
_PROBES = 64  # How many ways each round of the search for an episode's end splits the distance.


class DeviceStore(Store):
    """A `Store` in tensors."""

    index: DeviceIndex
    _index_class = DeviceIndex
    _recorded_in: weakref.ref[Recording] | None = None

    def write(self, step: Step, extras: dict[str, Nest], row_lanes: np.ndarray | None = None) -> None:
        """See `Store.write`. Bad values on an accelerator set error flags, since raising would need a GPU sync."""
        graphs.depends_on(partial(self._make_room, self.lanes))  # So it also runs before each graph replay.
        if current.recording is not None:
            if self._recorded_in == weakref.ref(current.recording):
                graphs.refuse("it adds two steps to one buffer")  # A replay would have room for only one.
            self._recorded_in = weakref.ref(current.recording)
        validate = type(step) is not ValidatedStep
        if self.shared is not None:
            graphs.refuse("global states are compared on the host")
            step = self.shared.store(
                step, self.index.all_lanes if row_lanes is None else row_lanes, self._state_numbers
            )
        checked = self._checked(self._leaves(step, extras), row_lanes, validate)
        terminated, truncated, reward, *parts = transfer.moved(checked, self.device)
        taken = None if row_lanes is None else self.index.taken(row_lanes)
        observed = len(self.schema.obs.fields)
        obs = _joined(parts[:observed])
        next_obs = _joined(parts[observed : 2 * observed])
        rows = _joined([next_obs[:, -1], *parts[2 * observed :]])
        newest = self.newest.read(slice(None)).view_as(obs)
        flags = terminated.int() * TERMINATED + truncated.int() * TRUNCATED
        slots, links = self.index.add(reward, flags, _differ(obs, newest), row_lanes, taken)
        if taken is not None:
            rows = torch.where(taken[:, None], rows, self.payload.read(slots))
            next_obs = torch.where(taken[:, None, None], next_obs, newest)
        self.payload.write(slots, rows)
        newest.copy_(next_obs)
        # Boolean indexing forces a GPU sync, so every `obs` is written: to spare rows, unless it starts an episode.
        frames = self.schema.frames
        in_starts = links[:, None] * frames + torch.arange(-frames, 0, device=self.device)
        self.starts.write(in_starts.flatten(), obs.flatten(0, 1))
        if self.shared is not None:
            self.shared.confirm()

    def update_sequence_starts(
        self, tree: SumTree | None, written: Rows, shape: tuple[int, int, int], across: bool, full: bool = False
    ) -> Rows:
        index = self.index
        across = across or full or shape == (0, 1, 1)
        events = graphs.fused(_events_across if across else _events_within)
        steps = nest.to_device(written, self.device)
        expired, complete, begins = events(index.device_meta, index.device_cursor, steps, shape, index.keep)
        if full:
            complete = torch.where(index.ages(index.slots_of(steps)) >= shape[1] - 1, complete, -1)
        if isinstance(tree, DeviceTree):
            tree.renew(expired, complete)
            infer = (
                partial(tree.may_have_lost, len(expired))
                if full
                else partial(self._infer_emptiness, tree, shape, across)
            )
            graphs.on_host(infer)
        return begins

    def nstep(self, chosen: Rows, n: int, gamma: float) -> Transitions:
        index = chosen if chosen.dtype == torch.int64 else self.index.draw(chosen)
        exponents = torch.arange(min(n, self.index.size) + 1, dtype=widest_float(self.device), device=self.device)
        powers = exponents.new_full((), gamma) ** exponents
        sums = graphs.fused(_nstep_sums)
        first, last, returns, discount = sums(self.index.device_meta, self.index.device_cursor, index, powers)
        stacks = self.schema.frames > 1
        leaves = self._gather_leaves(first, 2 * first, 2 * last + 1 if stacks else None)
        for field in () if stacks else self.schema.obs.fields:  # Without stacking, `next_obs` is in the slot itself.
            leaves.append(field.typed(self.payload.read(last, field.part), last.shape))
        extras, obs, next_obs = self._split(leaves, (True, True, True))
        ones = torch.ones_like(returns)
        return Transitions(obs, extras.pop("action"), returns, discount, next_obs, ones, index, extras)

    def future(self, index: Tensor, rng: np.random.Generator, scale: float) -> tuple[Nest, Tensor]:
        rows = len(index)
        offsets = graphs.from_host(lambda: (rng.standard_exponential(rows) * scale).astype(np.int64), self.device)
        distance = graphs.fused(_future_distance)(self.index.device_meta, self.index.device_cursor, index, offsets)
        return self._obs_ahead(index, distance), distance

    def _checked(self, values: list[Nest], row_lanes: np.ndarray | None, validate: bool) -> list[Tensor]:
        """Check a step. Returns both flags and the reward, `[N]`, then each field's bytes, `[N, (frames,) n]`."""
        rows = self.lanes
        frames = self.schema.frames
        *values, reward = values
        values = [
            field.as_tensor(value, rows, self.validator) for field, value in zip(self._fields, values, strict=True)
        ]
        if on_accelerator(reward):
            REWARD_FIELD.require_shape(reward.shape, rows)
        else:
            reward = REWARD_FIELD.as_tensor(reward, rows, self.validator)
        values.append(reward.detach().float().contiguous())
        terminated, truncated, *leaves, reward = self._validated(values, row_lanes) if validate else values
        parts = [as_bytes(leaf, rows) for leaf in leaves]
        observed = len(self.schema.obs.fields)
        stacks = [part.view(rows, frames, part.shape[1] // frames) for part in parts[: 2 * observed]]
        for obs, next_obs in zip(stacks[:observed], stacks[observed:], strict=True) if frames > 1 else ():
            unshifted = _differ(obs[:, 1:], nest.to_device(next_obs, obs.device)[:, :-1])
            self.validator.refuse(unshifted, bad_shift(frames), None if row_lanes is None else row_lanes >= 0)
        return [terminated, truncated, reward, *stacks, *parts[2 * observed :]]

    def _infer_emptiness(self, tree: DeviceTree, shape: tuple[int, int, int], across: bool) -> None:
        """Work out from the host's cursor whether `tree` is empty, where possible, to avoid a GPU sync.

        A lane with `burn_in + length + stride - 1` steps always has a sequence: either its oldest episode reaches a
        start with a full burn-in, or a later episode has ended or has `length` steps.
        """
        burn_in, length, stride = shape
        held = self.index.held.max()
        tree.known_empty = None
        if held >= burn_in + length + stride - 1:
            tree.known_empty = False
        elif held < (burn_in + length if across else 1):
            tree.known_empty = True


def _locate(step_meta: Tensor, cursor: Tensor, index: Tensor) -> tuple[Tensor, Tensor, int]:
    """The lane of each `index` and its step's number there, both `[N]`; and how many slots a lane has."""
    lanes = cursor.shape[1]
    return index % lanes, index // lanes, len(step_meta) // lanes


def _events_across(step_meta: Tensor, cursor: Tensor, index: Tensor, shape: tuple[int, int, int], keep: int) -> Events:
    """`kernels.sequence_events` across episodes. The lane counts as one episode, which starts with a full burn-in."""
    burn_in, length, stride = shape
    lane, t, size = _locate(step_meta, cursor, index)
    expired = torch.where(t >= keep, lane * size + (t + (burn_in - keep)) % size, -1)
    first_row = t - (burn_in + length - 1)
    is_complete = (first_row % stride == 0) & (first_row >= cursor[OLDEST][lane])
    complete = torch.where(is_complete, lane * size + (first_row + burn_in) % size, -1)
    return expired, complete, (t >= 0) & (t % stride == 0)


def _events_within(step_meta: Tensor, cursor: Tensor, index: Tensor, shape: tuple[int, int, int], keep: int) -> Events:
    """`kernels.sequence_events` within episodes. Sequences start only at ages that are multiples of `stride`."""
    burn_in, length, stride = shape
    lane, t, size = _locate(step_meta, cursor, index)
    arange = partial(torch.arange, device=index.device)

    def slots(steps: Tensor) -> Tensor:
        return lane * size + steps % size

    # The lost step was the first row of the start `burn_in` later. If it began an episode, also of those before.
    distance = arange(0, burn_in + stride, stride).clamp(max=burn_in)[:, None]  # [starts, 1]
    after_lost = slots(t - keep + distance)
    ages = step_meta[after_lost, AGE]
    expires = (t >= keep) & ((distance == burn_in) | (ages[0] == 0)) & same_episode(ages, ages[0], distance)

    # A cut is detected only at the next step, so a new episode may complete the previous one's sequences.
    last = t - arange(2)[:, None, None]  # [2, 1, N]
    rows = step_meta[slots(last)]
    last_age = rows[..., AGE]
    age = last_age[0, 0]
    back = last_age % stride + arange(0, length, stride)[:, None]  # [2, starts, N]
    is_whole = torch.where(rows[..., FLAGS] & ENDED != 0, back < length, back == length - 1) & (back <= last_age)
    first_row = last - back - (last_age - back).clamp(max=burn_in)
    is_complete = ((last == t) | (age == 0)) & is_whole & (first_row >= cursor[OLDEST][lane])

    begins = (t >= 0) & (((age + burn_in) % stride == 0) | (age == 0))
    expired = torch.where(expires, after_lost, -1)
    return expired.flatten(), torch.where(is_complete, slots(last - back), -1).flatten(), begins


def _nstep_sums(
    step_meta: Tensor, cursor: Tensor, index: Tensor, powers: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each `[B]`, for the windows at `index`: the first and the last slot, and the float32 return and discount.

    Args:
        powers: `[n + 1]`: gamma to the power of 0 to n, in the dtype of the sums.
    """
    lane, t, size = _locate(step_meta, cursor, index)
    distance = torch.arange(len(powers) - 1, device=index.device)[:, None]
    steps = t + distance
    slots = lane * size + steps % size
    rows = step_meta[slots]
    goes_on = (rows[:-1, :, FLAGS] & ENDED == 0) & (steps[1:] < cursor[COUNT][lane])
    last = goes_on.cumprod(0).sum(0, keepdim=True)
    rewards = torch.where(distance <= last, rows.view(torch.float32)[..., REWARD], 0.0)
    terminated = rows[..., FLAGS].gather(0, last)[0] & TERMINATED != 0
    discount = powers[1:][last[0]] * bootstraps(terminated)
    return slots[0], slots.gather(0, last)[0], (rewards * powers[:-1, None]).sum(0).float(), discount.float()


def _future_distance(step_meta: Tensor, cursor: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
    """int64 `[B]`: the distances of `Store.future`. The search for each episode's end has a fixed number of rounds."""
    lane, t, size = _locate(step_meta, cursor, index)
    count = cursor[COUNT][lane]
    age = step_meta[lane * size + t % size, AGE]
    multiples = torch.arange(1, _PROBES, device=index.device)[:, None]
    inside = torch.zeros_like(index)  # The largest distance that is known to be in the episode.
    for stride in reversed([_PROBES**level for level in range(6) if _PROBES**level < size]):
        distance = inside + stride * multiples
        later = t + distance
        is_inside = (later < count) & same_episode(step_meta[lane * size + later % size, AGE], age, distance)
        inside = inside + stride * is_inside.sum(0)
    return (offsets % (inside + 1) + 1) * ((t >= cursor[OLDEST][lane]) & (t < count))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _differ(left: Tensor, right: Tensor) -> Tensor:
    """`[N]`: which of these stacks, uint8 `[N, frames, n]`, differ in any bit."""
    return torch.ne(*as_words(left, right)).flatten(1).any(1)
