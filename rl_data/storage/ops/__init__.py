"""The store's two backends: numba kernels for bytes on the host, and torch calls for bytes on a device."""

from rl_data.nest import Nest
from rl_data.storage.free_list import DeviceFreeList, FreeList
from rl_data.storage.layout import Schema
from rl_data.storage.ops.device import DeviceStore
from rl_data.storage.ops.device_tree import DeviceTree
from rl_data.storage.ops.host import HostStore
from rl_data.storage.payload import Allocator, Payload
from rl_data.storage.states import HostStates, States
from rl_data.storage.store import Store
from rl_data.storage.tree import SumTree


def new_store(schema: Schema, lanes: int, keep: int, allocator: Allocator, payload: Payload | None = None) -> Store:
    """An empty `Store`, with the backend that suits `allocator`."""
    return (HostStore if allocator.on_host else DeviceStore)(schema, lanes, keep, allocator, payload)


def new_tree(store: Store) -> SumTree:
    """An empty tree over the slots of `store`."""
    return SumTree(store.index.slots) if store.on_host else DeviceTree(store.index.slots, store.device)


def new_states(store: Store, example: Nest) -> States:
    """Room for recurrent states like `example`, `[rows, ...]`, beside the slots of `store`."""
    if store.on_host:
        return HostStates(example, store.index.slots, store.device, FreeList())
    return States(example, store.index.slots, store.device, DeviceFreeList(store.device))
