"""What all four buffers share: adding steps, seeds and checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch

from rl_data import graphs, nest
from rl_data.batch import VECTOR_REWARD
from rl_data.buffers.estimators import misfit
from rl_data.buffers.extras import JUDGED, checked_extras, floats, is_vector
from rl_data.buffers.pickling import PicklesByState
from rl_data.formats import FORMAT_VERSION, check_same, check_version
from rl_data.graphs.recording import current
from rl_data.migrations import format1
from rl_data.nest import Nest
from rl_data.protocols import State
from rl_data.returns.protocol import Estimator
from rl_data.settings import SettingError, choice, count
from rl_data.storage import saving, shared
from rl_data.storage.episodes import episodes_of
from rl_data.storage.error_flags import ErrorFlags
from rl_data.storage.layout import DoesNotFit, as_array, on_accelerator
from rl_data.storage.payload import Allocator
from rl_data.storage.payload.compressed import zstandard
from rl_data.storage.payload.device import DeviceAllocator
from rl_data.storage.payload.memmap import FileAllocator
from rl_data.storage.store import Step, Store
from rl_data.transfer import PendingRead, sync_pending

MAX_FRAME_STACK = 10_000
MAX_LANES = 2**20
MAX_LENGTH = 1_000_000


class StorageOptions(TypedDict, total=False):
    """The options of `Buffer` that no buffer takes by position."""

    steps: bool
    storage: str
    directory: str | Path | None
    device: str | torch.device | None
    compress: bool


class Options(StorageOptions, total=False):
    """All the options of `Buffer`."""

    frame_stack: int | None
    seed: int | None


class Buffer(PicklesByState, ABC):
    """Holds raw steps. Each subclass is a way of reading them.

    Args:
        frame_stack: observations are stacks of this many frames along their first axis; each is held once.
        seed: of the draws. `RLDataModule` gives one if this is None.
        steps: also serve the raw `Steps` behind each batch, as `batch.steps`.
        storage: `ram`, `memmap` (a file in `directory`) or `device` (on `device`). `auto` is `device` in a run whose
            agent and simulator are on an accelerator, and `ram` otherwise.
        directory: default: the run folder's `buffer`, and outside a run a temporary file.
        device: default: the agent's, and outside a run the current accelerator.
        compress: in replay, hold pixels compressed without loss, in `ram` or `memmap`. Needs the `compress` extra.

    Attributes:
        kind: the buffer's name in the config.
        sequential: whether its batches are `Sequences`.
        on_policy: whether it serves a round's steps and then drops them.
        resumed_from: the checkpoint being loaded, beside which a memmap file may lie.
        shares_state: whether `obs["state"]`, which neighbouring lanes have in common, is held once for them all.
    """

    kind: str
    sequential = False
    on_policy = False
    shares_state = False
    _offered: torch.device | None = None  # With `auto`, the run's accelerator,
    _took_offer = False  # and whether steps have come from there.

    def __init__(
        self,
        *,
        frame_stack: int | None = 1,
        seed: int | None = None,
        steps: bool = False,
        storage: str = "auto",
        directory: str | Path | None = None,
        device: str | torch.device | None = None,
        compress: bool = False,
    ) -> None:
        self.frame_stack = 1 if frame_stack is None else count("frame_stack", frame_stack, maximum=MAX_FRAME_STACK)
        self.seed = None if seed is None else count("seed", seed, 0)
        self.rng = np.random.default_rng(self.seed)
        self.serve_steps = steps
        self.storage = choice("storage", storage, ("auto", "ram", "memmap", "device"))
        self.compress = bool(choice("compress", compress, (False, True)))
        if compress and storage == "device":
            raise SettingError("compress=True is the CPU's work, so it needs storage=ram or memmap, not device")
        if compress:
            zstandard()  # Say now that it is missing.
        self.directory = None if directory is None else Path(directory).expanduser()
        self.device = None if device is None else torch.device(device)
        self.resumed_from: Path | None = None
        self.store: Store | None = None
        self._bare_store: Store | None = None  # `store`, while a step concerns nothing else.
        self._run_directory: Path | None = None
        self._file_owner = object()
        self._error_flags = ErrorFlags()  # Of the extras.

    def __len__(self) -> int:
        return sum(map(len, self._stores()))

    def add(
        self, obs: Nest, action: Nest, reward: Nest, next_obs: Nest, terminated: Nest, truncated: Nest, **extras: Nest
    ) -> None:
        """Copy in one step of every environment: arrays, tensors or lists, each `[num_envs, ...]`.

        A reward `[num_envs, K]` is held as the extra `reward_vector`, and its sum is the step's reward.

        `next_obs` is the true successor, never a reset observation. An `obs` that differs from the previous
        `next_obs` marks a cut, which counts as a truncation. The first step fixes the fields and their dtypes, but an
        extra's dtype widens when a later value needs it. Bad input raises `ValueError` and changes nothing.
        Bad values on an accelerator are stored, and raise later: see `deferred`.
        """
        bare = self._bare_store
        if bare is not None and not extras and bare.takes_bare_steps:
            return bare.write((obs, action, reward, next_obs, terminated, truncated), extras)
        self.add_to(None, obs, action, reward, next_obs, terminated, truncated, extras)

    def add_to(
        self,
        targets: np.ndarray | None,
        obs: Nest,
        action: Nest,
        reward: Nest,
        next_obs: Nest,
        terminated: Nest,
        truncated: Nest,
        extras: dict[str, Nest],
    ) -> None:
        """`add` for some environments. `targets`, `[num_envs]`, is each row's own number, or -1 to skip the row."""
        if current.recording is not None:
            graphs.requires(self)
            graphs.depends_on(lambda: (self.store, self._offered))
        if self._offered is not None and not self._took_offer and on_accelerator(reward):
            with self._all_or_nothing():
                self._took_offer = True
                self._settle()
        store = self.store
        if (store is None or VECTOR_REWARD in store.schema.columns.template) and is_vector("reward", reward):
            vector = floats("reward", reward, len(reward), self._error_flags)
            extras = {**extras, VECTOR_REWARD: vector}
            reward = vector.sum(1)
        step = obs, action, reward, next_obs, terminated, truncated
        if store is None:
            lanes = _count_rows(reward)
            extras = checked_extras(extras, lanes, targets, self._error_flags)
            with self._all_or_nothing():
                example = shared.numbered(obs) if self.shares_state else obs
                store = self._open(example, {"action": action, **extras}, lanes)
                if self.shares_state:
                    store.shared = shared.SharedStates(obs[shared.KEY], store.device)
                return self._write(store, targets, step, extras)
        for name, value in extras.items():
            if value is None:
                extras = extras.copy()
                del extras[name]
        if not JUDGED.isdisjoint(extras):
            extras = checked_extras(extras, store.lanes, targets, self._error_flags)
        try:
            self._write(store, targets, step, extras)
        except DoesNotFit:
            extras = checked_extras(extras, store.lanes, targets, self._error_flags)  # Some must stay float32.
            with self._all_or_nothing():
                self._write(self._widen(store, action, extras), targets, step, extras)

    def deferred(self) -> list[PendingRead]:
        """The checks that were put off because looking would make a device wait. `RLDataModule` makes them."""
        deferred = self._error_flags.deferred() if self._error_flags.bad else []
        for store in self._stores():
            if store.error_flags.bad or not store.on_host:
                deferred += store.error_flags.deferred() + store.index.free.deferred()
        return deferred

    def cut(self, lanes: np.ndarray | None = None) -> None:
        """Truncate every open episode at its newest step; or only those where `lanes`, bool `[num_envs]`, is set."""
        if self.store is not None:
            self.store.index.cut(lanes)

    def episodes(self) -> Iterator[dict[str, Nest]]:
        """The held steps as arrays under Minari's names. An open episode comes truncated at its newest step.

        `observations` is `[T + 1, ...]`; `actions`, `rewards`, `terminations`, `truncations` and `extras` are
        `[T, ...]`.
        """
        for store in self._stores():
            yield from episodes_of(store)

    def attach(self, seed: int | None, directory: Path, device: torch.device) -> None:
        """Take from a run what the constructor left open. `directory` is the run's own, for memmap files."""
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        if self.directory in (None, self._run_directory):
            self.directory = directory
        self._run_directory = directory
        if self.storage == "auto":
            self._took_offer &= device == self._offered  # It may have taken another run's.
            self._offered = None if device.type == "cpu" or self.compress else device
        elif self.storage == "device" and self.device is None:
            self.device = device
        with self._all_or_nothing():
            self._settle()

    def refusal(self, estimator: Estimator) -> str | None:
        """Why this buffer cannot serve `estimator`, if it cannot."""
        return misfit(estimator, self.kind)

    def settings(self) -> dict[str, object]:
        """What must match for saved steps to mean the same."""
        return {"buffer": self.kind, "buffer.frame_stack": self.frame_stack}

    def state_dict(self) -> State:
        """Tensors and plain values. Like a module's, it shares memory with the buffer: save it before adding."""
        sync_pending(
            self._error_flags.deferred() + [d for store in self._stores() for d in store.error_flags.deferred()]
        )
        own = {"version": FORMAT_VERSION, "settings": self.settings(), "rng": self.rng.bit_generator.state}
        state: State = nest.pack(own | {"on_device": self._is_on_device} | self._state())
        return state

    def load_state_dict(self, state: State) -> None:
        """Go on from a `state_dict` of any storage. A `SettingError` refuses a damaged one, and changes nothing."""
        try:
            check_version(state["version"])
            state = format1.upgrade_buffer(state)
            check_same(state["settings"], self.settings())
            with self._all_or_nothing():
                self._bare_store = None
                self._error_flags = ErrorFlags()
                self._took_offer |= self._offered is not None and bool(state["on_device"])
                self.rng = np.random.default_rng()
                self.rng.bit_generator.state = state["rng"]
                self._load(nest.unpack(state))
        except SettingError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
            raise SettingError(f"the saved buffer is damaged, or cannot be held here: {error!r}") from error

    @abstractmethod
    def _open(self, obs: Nest, columns: dict[str, Nest], lanes: int) -> Store:
        """Make and keep the store for a first step like this."""

    @abstractmethod
    def _write(self, store: Store, targets: np.ndarray | None, step: Step, extras: dict[str, Nest]) -> None:
        """Add a step, or raise before anything has changed."""

    @abstractmethod
    def _state(self) -> State:
        """What this way of reading saves."""

    @abstractmethod
    def _load(self, state: State) -> None:
        """Replace parts by new ones. It must change none in place, so that a failure can be undone."""

    def _stores(self) -> list[Store]:
        return [] if self.store is None else [self.store]

    @property
    def _is_on_device(self) -> bool:
        return self.storage == "device" or self._took_offer

    def _use(self, store: Store) -> Store:
        """Go on with `store`, which holds the same steps in the same slots."""
        self.store = store
        self._bare_store = None
        return store

    def _widen(self, store: Store, action: Nest, extras: dict[str, Nest]) -> Store:
        """Give the extras dtypes that also hold these values."""
        wider = store.schema.columns.dtypes_for({"action": action, **extras})
        for field in store.schema.action:
            wider.pop(field.name, None)
        return self._use(saving.rebuilt(store, store.schema.retyped({}, wider), store.place)) if wider else store

    def _settle(self) -> None:
        """Move what was added before `attach` to where it belongs."""
        if self.store is not None and self._misplaced(self.store):
            self._use(saving.rebuilt(self.store, self.store.schema, self._place()))

    def _misplaced(self, store: Store) -> bool:
        if isinstance(
            store.place, FileAllocator
        ):  # The files of another run, or of a fork's parent, are not ours to write.
            foreign = store.inherited or store.place.run_directory not in (None, self._disk().run_directory)
            return foreign or self.storage != "memmap"
        place = self._place()
        return (store.on_host, store.device) != (place.on_host, place.device)

    def _place(self) -> Allocator:
        if self.storage == "memmap":
            return self._disk()
        return DeviceAllocator(self.device or self._offered) if self._is_on_device else Allocator(self.compress)

    def _disk(self) -> FileAllocator:
        directory, run = (None if path is None else path.resolve() for path in (self.directory, self._run_directory))
        return FileAllocator(directory, run, self._file_owner, self.compress)

    def _load_store(self, saved: State) -> Store:
        return saving.load(saved, self.frame_stack, self._place(), self._disk(), self.resumed_from)

    def _require(self, estimator: Estimator) -> None:
        if reason := self.refusal(estimator):
            raise SettingError(reason)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Put every attribute back if the block fails. It may replace stores, so their graphs end."""
        before = dict(vars(self))
        for store in self._stores():
            store.index.version += 1
        try:
            yield
        except BaseException:
            vars(self).update(before)
            raise


def _count_rows(reward: Nest) -> int:
    shape = (reward if isinstance(reward, torch.Tensor) else as_array("reward", reward)).shape
    if len(shape) != 1 or not shape[0]:
        raise ValueError(f"reward has shape {list(shape)}; expected [num_envs], one number for each environment")
    return count("num_envs", shape[0], maximum=MAX_LANES)
