"""Applies what a learner sends back to a replay buffer: new priorities, and new values for stored fields."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, nest
from rl_data.batch import VECTOR_REWARD
from rl_data.buffers.extras import ALWAYS_CHECKED
from rl_data.buffers.index_sampler import IndexSampler
from rl_data.buffers.partition import Partition
from rl_data.buffers.prioritized import ETA, Prioritized
from rl_data.buffers.samplers import TracksErrors
from rl_data.buffers.windows import SequenceSpec
from rl_data.devices import widest_float
from rl_data.nest import Nest, Rows
from rl_data.settings import suggestion
from rl_data.storage.store import Store
from rl_data.validator import FINITE_EXTRAS, Validator

_READ_ONLY = frozenset({"obs", "next_obs", "action", "reward", VECTOR_REWARD, "terminated", "truncated"})


def set_priorities(
    index_sampler: IndexSampler,
    index: Nest,
    errors: Nest,
    mask: Nest,
    spec: SequenceSpec | None,
    repeated: bool,
    bonus: float,
) -> Tensor | None:
    """Pass `errors` to the sampler that drew `index`. On a device, returns how many were skipped as not finite."""
    live, demos, _, name, sampler, *_ = index_sampler
    some = live or demos
    if some is None or sampler is None or not isinstance(sampler, (Prioritized, TracksErrors)):
        return None
    store = some.store
    chosen: Rows = _on_store_device(index, (torch.int64,), store)
    values: Rows = _on_store_device(errors, (widest_float(store.device), torch.float32), store)
    if repeated and values.ndim > 1 and (len(values), values.shape[-1]) == chosen.shape:
        chosen = chosen.flatten()
        values = values.movedim(0, -2).flatten(-2)
    if spec is not None and values.ndim == 2 and values.shape[1:] == chosen.shape:
        rows = None if mask is None else _on_store_device(mask, (torch.bool,), store).movedim(-2, 0).flatten(1)
        values = _sequence_errors(index_sampler, chosen, values, rows, spec)
    if chosen.ndim != 1 or values.shape != chosen.shape:
        raise ValueError(f"priorities have shape {list(values.shape)}, but index has {list(chosen.shape)}")
    skipped = None
    if store.on_host:
        chosen = chosen.numpy()
        values = values.numpy()
        if np.count_nonzero(finite := np.isfinite(values)) < len(finite):
            raise ValueError(f"priorities must be finite; row {finite.argmin()} is {values[finite.argmin()]}")
    else:
        skipped = (~values.isfinite()).sum()
    if not isinstance(sampler, Prioritized):
        graphs.refuse(f"{type(sampler).__name__}.update runs on the host")
        sampler.update(nest.as_tensor(chosen), nest.as_tensor(values))
    elif name is not None:
        if live is not None:
            live.tree_named(name).update(live.store.index.slots_of(chosen), values, sampler.eps, sampler.alpha)
        if demos is not None:
            slots = demos.store.index.slots_of(~chosen)
            demos.tree_named(name).update(slots, values, sampler.eps + bonus, sampler.alpha)
    return skipped


def write_back(
    partitions: Mapping[str, Partition], step_index: Nest, values: Mapping[str, Nest], mask: Nest, validator: Validator
) -> dict[str, int | Tensor]:
    """See `Replay.write`. Returns the number of steps written in each partition that stores one of the `values`."""
    if not isinstance(values, Mapping):
        raise ValueError(f"what is written must be a dict by name; got {type(values).__name__}")
    stored = {name: _writable_fields(partition) for name, partition in partitions.items()}
    known = sorted(set().union(*stored.values()))
    for name in values.keys() - set(known):
        if name in _READ_ONLY:
            raise ValueError(f"{name!r} cannot be written: observations, actions, rewards and flags stay as they came")
        raise ValueError(
            f"{name!r} cannot be written, since the steps were not added with it.{suggestion(str(name), known)} They "
            f"have: {', '.join(known) or 'no extras'}. Return a first value from act"
        )
    if not values:
        return {}
    index = _tensor(step_index)
    wanted = torch.ones_like(index, dtype=torch.bool) if mask is None else _tensor(mask)
    whole = not (index.is_floating_point() or index.dtype == torch.bool)
    if not whole or wanted.dtype != torch.bool or wanted.shape != index.shape:
        raise ValueError(f"step_index must be whole numbers, and mask bool of the same shape, {list(index.shape)}")
    rows = {name: nest.apply(partial(_flattened, name, index.shape), value) for name, value in values.items()}
    writes = []
    for name, partition in partitions.items():
        if own := {key: rows[key] for key in rows if key in stored[name]}:
            store = partition.store
            steps, taken = (nest.to_device(each.flatten(), store.device) for each in (index.long(), wanted))
            slots = torch.where(taken, store.index.slots_of(~steps if name == "demos" else steps), -1)
            state = own.pop("state") if partition.states is not None and "state" in own else None
            for field, leaf in store.schema.columns.paired(own):  # Validate all before writing any.
                field.as_tensor(leaf, len(slots), validator)
            if not own.keys().isdisjoint((*ALWAYS_CHECKED, *FINITE_EXTRAS, *validator.limits.rewards)):
                validator.extras(own, slots >= 0)
                validator.finite_extras(own, slots >= 0)
            if partition.states is not None and not own:  # Do not count the steps that keep no state.
                slots = torch.where(partition.states.places[slots] > 0, slots, -1)
            writes.append((name, partition, slots, state, own))
    for _, partition, slots, state, extras in writes:
        if partition.states is not None and state is not None:
            partition.states.overwrite(slots, state, validator)
        partition.store.overwrite(slots, extras)
    return {name: _count_distinct(slots) for name, _, slots, _, _ in writes}


def held_index(index: Nest, live: Partition | None, demos: Partition | None) -> Tensor:
    """`index` as int64 `[B]` on the store's device. Raises `ValueError` if one of the steps is not held."""
    given = nest.to_numpy(index)
    if given.ndim != 1 or not len(given) or given.dtype.kind not in "iu":
        raise ValueError(f"index must be whole numbers of shape [B]; got {given.dtype} of shape {list(given.shape)}")
    given = given.astype(np.int64)
    held = np.zeros(len(given), bool)
    for partition, own in ((live, given), (demos, ~given)):
        if partition is not None:
            held |= partition.store.index.host_slots(own) >= 0
    some = live or demos
    if some is None or not held.all():
        raise ValueError(f"step {given[held.argmin()]} is not held: it has been overwritten, or was never added")
    return nest.to_device(given, some.store.device)


def _sequence_errors(
    index_sampler: IndexSampler, index: Tensor, errors: Tensor, served: Tensor | None, spec: SequenceSpec
) -> Tensor:
    """One error for each sequence, `[B]`, from `errors` for all rows, `[T, B]`, or the learning part, `[length, B]`."""
    if len(errors) != spec.length:
        errors = errors[spec.burn_in : spec.burn_in + spec.length]
    if len(errors) != spec.length:
        raise ValueError(f"priorities must have the batch's rows, or the {spec.length} of its learning part")
    mask = torch.zeros_like(errors, dtype=torch.bool)
    for partition, own in ((index_sampler.live, index), (index_sampler.demos, ~index)):
        if partition:
            valid = spec._replace(burn_in=0).window(partition.store.index, own).valid[: spec.length]
            mask |= valid & (partition.store.index.slots_of(own) >= 0)
    if served is not None:
        mask &= served[spec.burn_in : spec.burn_in + spec.length]
    errors = torch.where(mask, errors.abs(), 0.0)
    eta = index_sampler.sampler.eta if isinstance(index_sampler.sampler, Prioritized) else ETA
    return eta * errors.amax(0) + (1 - eta) * errors.sum(0) / mask.sum(0).clamp(min=1)


def _writable_fields(partition: Partition) -> set[str]:
    return (set(partition.store.schema.columns.template) - {"action", VECTOR_REWARD}) | (
        {"state"} if partition.states else set()
    )


def _flattened(name: str, shape: torch.Size, leaf: Nest) -> Tensor:
    tensor = _tensor(leaf).detach()
    if tensor.shape[: len(shape)] != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, which must begin like step_index: {list(shape)}")
    return tensor.reshape(shape.numel(), *tensor.shape[len(shape) :])


def _count_distinct(slots: Tensor) -> int | Tensor:
    """The number of different slots, not counting -1."""
    found = (slots.sort().values.diff(prepend=slots.new_full((1,), -1)) > 0).sum()
    return int(found) if found.is_cpu else found


def _tensor(values: Nest) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def _on_store_device(values: Nest, dtypes: tuple[torch.dtype, ...], store: Store) -> Tensor:
    tensor = _tensor(values)
    if tensor.requires_grad or not (store.on_host and tensor.is_cpu):
        tensor = nest.to_device(tensor.detach(), store.device)
    return (tensor if tensor.dtype in dtypes else tensor.to(dtypes[0])).contiguous()
