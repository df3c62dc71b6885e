"""The store's two backends: numba kernels for bytes on the host, and torch calls for bytes on a device."""

from rl_data.storage.layout import Schema
from rl_data.storage.ops.device import DeviceStore
from rl_data.storage.ops.host import HostStore
from rl_data.storage.payload import Payload, Place
from rl_data.storage.store import Store


def new_store(schema: Schema, lanes: int, keep: int, place: Place, payload: Payload | None = None) -> Store:
    """An empty `Store`, with the backend that suits `place`."""
    return (HostStore if place.on_host else DeviceStore)(schema, lanes, keep, place, payload)
