"""What the host's kernels read, as torch calls of fixed shapes. None waits: all rows are moved, and some discarded."""

import torch
from torch import Tensor

from rl_data import graphs
from rl_data.boundary import bootstraps
from rl_data.storage.index import COUNT, ENDED, FLAGS, LINK_SHIFT, REWARD, TERMINATED
from rl_data.storage.layout import Field
from rl_data.storage.store import Store


def gather(store: Store, slots: Tensor | None, *addresses: Tensor | None) -> list[Tensor]:
    """The leaves of `Store.gather`: the columns' at `slots`, then the observation's at each of `addresses`."""
    schema = store.schema
    marks = store.index.device_marks
    leaves = []
    if slots is not None:
        flat = slots.flatten()
        rows = store.payload.read(flat.clamp(min=0), slice(schema.obs.stop, None)).masked_fill_(flat[:, None] < 0, 0)
        for field in schema.columns.fields:
            first = field.offset - schema.obs.stop
            leaves.append(typed(rows[:, first : first + field.nbytes], field, slots.shape))
    for at in addresses:
        if at is not None:
            flat = at.flatten()
            in_ring, in_starts, linked = graphs.fused(_frames)(marks, flat, store.index.size, schema.frames)
            for field in schema.obs.fields:
                frames = store.payload.read(in_ring, field.part)
                torch.where(linked[:, None], store.starts.read(in_starts, field.part), frames, out=frames)
                stacks = frames.view(len(flat), schema.frames * field.nbytes)
                leaves.append(typed(stacks.masked_fill_(flat[:, None] < 0, 0), field, at.shape))
    return leaves


def nstep_sums(marks: Tensor, cursor: Tensor, index: Tensor, powers: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each `[B]`, for the windows at `index`: the first and the last slot, and the float32 return and discount.

    Args:
        powers: `[n + 1]`: gamma to the power of 0 to n, in the dtype of the sums.
    """
    lanes = cursor.shape[1]
    size = len(marks) // lanes
    lane = index % lanes
    distance = torch.arange(len(powers) - 1, device=index.device)[:, None]
    steps = index // lanes + distance
    slots = lane * size + steps % size
    rows = marks[slots]
    goes_on = (rows[:-1, :, FLAGS] & ENDED == 0) & (steps[1:] < cursor[COUNT][lane])
    last = goes_on.cumprod(0).sum(0, keepdim=True)
    rewards = torch.where(distance <= last, rows.view(torch.float32)[..., REWARD], 0.0)
    terminated = rows[..., FLAGS].gather(0, last)[0] & TERMINATED != 0
    discount = powers[1:][last[0]] * bootstraps(terminated)
    return slots[0], slots.gather(0, last)[0], (rewards * powers[:-1, None]).sum(0).float(), discount.float()


def _frames(marks: Tensor, addresses: Tensor, size: int, frames: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each `[N * frames]`, for `addresses` `[N]`: a frame's slot, its row in `starts`, and whether it lies there."""
    slots = addresses.clamp(min=0) >> 1
    is_next = addresses & 1
    if frames == 1:  # The same in a third of the calls.
        links = marks[slots, FLAGS] >> LINK_SHIFT
        before = torch.where(slots % size == 0, slots + (size - 1), slots - 1)
        return torch.where(is_next == 1, slots, before), (links - 1).clamp(min=0), (links > 0) & (is_next == 0)
    slots = slots[:, None]
    is_next = is_next[:, None]
    back = torch.arange(frames, device=slots.device)
    lane_start = slots - slots % size
    # Newest first: the frame `back` is the observation before the step in `before`, or the slot's own.
    before = lane_start + (slots + is_next - back) % size
    links = (marks[before, FLAGS] >> LINK_SHIFT) * (back >= is_next)
    linked = (links > 0).cumsum(-1) > 0
    nearest = (~linked).sum(-1, keepdim=True).clamp(max=frames - 1)
    in_starts = (links.gather(-1, nearest).long() * frames - 1 - back + nearest) * linked
    in_ring = lane_start + (before - 1) % size
    return in_ring.flip(-1).flatten(), in_starts.flip(-1).flatten(), linked.flip(-1).flatten()


def typed(rows: Tensor, field: Field, shape: torch.Size) -> Tensor:
    """The bytes `rows` of a `field` as its values, `[*shape, ...]`."""
    flat = rows.flatten()
    if flat.stride() != (1,) or flat.storage_offset():
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(field.torch_dtype).view(*shape, *field.shape)
