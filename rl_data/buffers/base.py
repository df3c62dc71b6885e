"""What all four buffers share: adding steps, choosing the storage, seeding and checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch

from rl_data import graphs, nest
from rl_data.batch import VECTOR_REWARD, Steps
from rl_data.buffers.estimator_traits import buffer_refusal
from rl_data.buffers.extras import ALWAYS_CHECKED, check_discount, checked_extras, floats, is_vector
from rl_data.buffers.pickling import PicklesByState
from rl_data.buffers.state_dtypes import StateDtypes
from rl_data.conversion import Limits
from rl_data.devices import checked_device
from rl_data.formats import FORMAT_VERSION, check_same, check_version
from rl_data.graphs.recording import current
from rl_data.migrations import format1
from rl_data.nest import Nest
from rl_data.protocols import State
from rl_data.returns.protocol import Estimator
from rl_data.settings import SettingError, choice, count, switch
from rl_data.storage import saving, shared
from rl_data.storage.episodes import episodes_of
from rl_data.storage.layout import DoesNotFit, as_array
from rl_data.storage.payload import Allocator
from rl_data.storage.payload.compressed import zstandard
from rl_data.storage.payload.device import DeviceAllocator
from rl_data.storage.payload.memmap import FileAllocator
from rl_data.storage.store import Step, Store
from rl_data.transfer import PendingRead, sync_pending
from rl_data.validator import ValidatedStep, Validator, on_accelerator

MAX_FRAME_STACK = 10_000
MAX_LANES = 2**20
MAX_LENGTH = 1_000_000


class StorageOptions(TypedDict, total=False):
    """The options of `Buffer` that every buffer takes by keyword only."""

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
        frame_stack: observations are stacks of this many frames along their first axis. Each frame is stored once.
        seed: of the buffer's random choices. `RLDataModule` supplies one if this is None.
        steps: also serve the raw `Steps` behind each batch, as `batch.steps`.
        storage: `ram`, `memmap` (a file in `directory`) or `device` (on `device`). `auto` means `device` if a `device`
            is given, or if the run's agent and simulator are on an accelerator. Otherwise it means `ram`.
        directory: for `memmap`. Default: `buffer` in the run's folder, and outside a run a temporary file.
        device: default: the agent's, and outside a run the current accelerator.
        compress: for replay: store pixels with lossless compression, in `ram` or `memmap`. Needs the `compress` extra.

    Attributes:
        kind: the buffer's name in the config.
        sequential: whether its batches are `Sequences`.
        on_policy: whether it serves a round's steps and then drops them.
        group_size: see `EpisodeBuffer`. None for the other buffers.
        resumed_from: the checkpoint being loaded. A memmap file is looked for next to it.
        shares_state: whether `obs["state"]`, which the agents of one environment have in common, is stored only once.
    """

    kind: str
    sequential = False
    on_policy = False
    group_size: int | None = None
    shares_state = False
    # With storage=auto, the store moves to the run's accelerator as soon as a step arrives from there.
    _run_accelerator: torch.device | None = None
    _auto_on_device = False
    _discount_keys: tuple[str, ...] = ()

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
        self.serve_steps = switch("steps", steps)
        self.storage = choice("storage", storage, ("auto", "ram", "memmap", "device"))
        if device is not None:
            if storage in ("ram", "memmap"):
                raise SettingError(f"device={device} has no effect with storage={storage}: set storage=device")
            self.storage = "device"
        self.compress = switch("compress", compress)
        if compress and self.storage == "device":
            raise SettingError("compress=True runs on the CPU, so it needs storage=ram or memmap, not device")
        if compress:
            zstandard()  # Fail now if the package is missing, and not at the first step.
        self.directory = None if directory is None else Path(directory).expanduser()
        self.device = None if device is None else checked_device("device", device)
        self.resumed_from: Path | None = None
        self.store: Store | None = None
        self._direct_store: Store | None = None  # `store`, while `add` has nothing to update but the store.
        self._run_directory: Path | None = None
        self._file_owner = object()
        self._validator = Validator("row")  # For the checks of extras.
        self._state_dtypes = StateDtypes()

    def __len__(self) -> int:
        return sum(map(len, self._stores()))

    def add(
        self, obs: Nest, action: Nest, reward: Nest, next_obs: Nest, terminated: Nest, truncated: Nest, **extras: Nest
    ) -> None:
        """Copy in one step of every environment. Each argument holds arrays, tensors or lists, `[num_envs, ...]`.

        `next_obs` is the true successor, never a reset observation. If `obs` differs from the previous `next_obs`,
        the previous step counts as truncated. A reward `[num_envs, K]` is stored as the extra `reward_vector`, and its
        sum is the step's reward.

        The first step fixes the fields and their dtypes, but an extra's dtype widens when a later value needs it.
        Bad input raises `ValueError` and changes nothing. On an accelerator, checking values would force a sync, so
        bad ones are stored and raise later: see `pending_reads`.
        """
        direct = self._direct_store
        if direct is not None and not extras and direct.takes_bare_steps:
            return direct.write((obs, action, reward, next_obs, terminated, truncated), extras)
        self.add_to(None, obs, action, reward, next_obs, terminated, truncated, extras)

    def add_to(
        self,
        row_lanes: np.ndarray | None,
        obs: Nest,
        action: Nest,
        reward: Nest,
        next_obs: Nest,
        terminated: Nest,
        truncated: Nest,
        extras: dict[str, Nest],
        validated: bool = False,
    ) -> None:
        """`add` for some environments.

        Args:
            row_lanes: `[num_envs]`, each row's own number, or -1 to skip the row. None adds all rows.
            validated: the six arrays come from a collector, which has checked their values.
        """
        if current.recording is not None:
            graphs.requires(self)
            graphs.depends_on(lambda: (self.store, self._run_accelerator))
        if self._run_accelerator is not None and not self._auto_on_device and on_accelerator(reward):
            with self._rollback_on_error():
                self._auto_on_device = True
                self._relocate()
        store = self.store
        if (store is None or VECTOR_REWARD in store.schema.columns.template) and is_vector("reward", reward):
            vector = floats("reward", reward, len(reward), self._validator)
            extras = {**extras, VECTOR_REWARD: vector}
            reward = vector.sum(1)
        for key in self._discount_keys:
            if key in extras:
                check_discount(key, extras[key], len(reward), row_lanes, self._validator)
        step: Step = obs, action, reward, next_obs, terminated, truncated
        if validated:
            step = ValidatedStep(step)
        if store is None:
            return self._add_first(row_lanes, step, extras)
        store.validator.limits = self._validator.limits
        for name, value in extras.items():
            if value is None:
                extras = extras.copy()
                del extras[name]
        if self._state_dtypes.names:
            extras = self._state_dtypes.encode(extras)
        if not ALWAYS_CHECKED.isdisjoint(extras):
            extras = checked_extras(extras, store.lanes, row_lanes, self._validator, action)
        try:
            self._write(store, row_lanes, step, extras)
        except DoesNotFit:
            # Convert `log_prob` and `value` first: they stay float32, and must not be widened.
            extras = checked_extras(extras, store.lanes, row_lanes, self._validator, action)
            with self._rollback_on_error():
                self._write(self._widen(store, action, extras), row_lanes, step, extras)

    def expect_state(self, example: Nest) -> None:
        """Serve recurrent states in the dtypes of `example`, `[N, ...]`. Default: those of the first step added."""
        self._state_dtypes = StateDtypes.of(example)

    def expect_limits(self, limits: Limits) -> None:
        """Refuse steps that break a run's `limits`: those that are held already, and all that are added or written."""
        reads_obs = bool(limits.obs) or limits.choices is not None
        for store in self._stores() if reads_obs or limits.action or limits.rewards else ():
            index = store.index
            for slots in index.filled().chunks(store.schema.width * store.schema.frames):
                held = index.host_index(slots)
                if len(held := held[index.host_slots(held) >= 0]):
                    window = index.window(nest.to_device(held, store.device), 0, 1, 1)
                    _check_held(store.steps(window, reads_obs, reads_obs), limits)
        self._validator.limits = limits
        self._direct_store = None

    def expect_discounts(self, keys: tuple[str, ...]) -> None:
        """Refuse each step that is added with a value outside 0 to 1 in one of these extras."""
        self._discount_keys = keys

    def pending_reads(self) -> list[PendingRead]:
        """The checks that were postponed to avoid a GPU sync. `RLDataModule` runs them at the end of each round."""
        pending = self._validator.pending_reads() if self._validator.flags else []
        for store in self._stores():
            if store.validator.flags or not store.on_host:
                pending += store.validator.pending_reads() + store.index.free.pending_reads()
        return pending

    def cut(self, lanes: np.ndarray | None = None) -> None:
        """Truncate every open episode at its newest step; or only those where `lanes`, bool `[num_envs]`, is set."""
        if self.store is not None:
            self.store.index.cut(lanes)

    def episodes(self) -> Iterator[dict[str, Nest]]:
        """The held steps as arrays under Minari's names. An open episode is truncated at its newest step.

        `observations` is `[T + 1, ...]`; `actions`, `rewards`, `terminations`, `truncations` and `extras` are
        `[T, ...]`.
        """
        for store in self._stores():
            yield from episodes_of(store)

    def attach(self, seed: int | None, directory: Path, device: torch.device) -> None:
        """Fill in what the constructor left open with a run's `seed`, memmap `directory` and agent's `device`."""
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        if self.directory in (None, self._run_directory):
            vars(self).update(directory=directory)
        self._run_directory = directory
        if self.storage == "auto":
            self._auto_on_device &= device == self._run_accelerator  # An earlier run may have used another device.
            self._run_accelerator = None if device.type == "cpu" or self.compress else device
        elif self.storage == "device" and self.device is None:
            vars(self).update(device=device)
        with self._rollback_on_error():
            self._relocate()

    def refusal(self, estimator: Estimator) -> str | None:
        """Why this buffer cannot serve `estimator`. None if it can."""
        return buffer_refusal(estimator, self.kind)

    def settings(self) -> dict[str, object]:
        """The settings that must be equal in a buffer that loads this one's state."""
        return {"buffer": self.kind, "buffer.frame_stack": self.frame_stack}

    def state_dict(self) -> State:
        """Tensors and plain values. As with a module, they share memory with the buffer: save them before adding."""
        validator = [self._validator, *(store.validator for store in self._stores())]
        sync_pending(check for flags in validator for check in flags.pending_reads())
        common = {
            "version": FORMAT_VERSION,
            "settings": self.settings(),
            "rng": self.rng.bit_generator.state,
            "on_device": self._is_on_device,
            "state_dtypes": self._state_dtypes.names,
        }
        state: State = nest.pack(common | self._state())
        return state

    def load_state_dict(self, state: State) -> None:
        """Load a `state_dict` that was saved with any storage. A damaged one raises `SettingError`, with no effect."""
        try:
            check_version(state["version"])
            state = format1.upgrade_buffer(state)
            check_same(state["settings"], self.settings())
            with self._rollback_on_error():
                self._direct_store = None
                self._validator = Validator("row", self._validator.limits)
                self._state_dtypes = StateDtypes(dict(state.get("state_dtypes", {})))
                self._auto_on_device |= self._run_accelerator is not None and bool(state["on_device"])
                self.rng = np.random.default_rng()
                self.rng.bit_generator.state = state["rng"]
                self._load(nest.unpack(state))
        except SettingError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
            raise SettingError(f"the saved buffer is damaged, or cannot be held here: {error!r}") from error

    @abstractmethod
    def _create_store(self, obs: Nest, columns: dict[str, Nest], lanes: int) -> Store:
        """Create `store` for steps like this first one."""

    @abstractmethod
    def _write(self, store: Store, row_lanes: np.ndarray | None, step: Step, extras: dict[str, Nest]) -> None:
        """Add a step, or raise before anything has changed."""

    @abstractmethod
    def _state(self) -> State:
        """The subclass's entries of `state_dict`."""

    @abstractmethod
    def _load(self, state: State) -> None:
        """The inverse of `_state`. It must replace attributes and modify none in place, so that it can be undone."""

    def _add_first(self, row_lanes: np.ndarray | None, step: Step, extras: dict[str, Nest]) -> None:
        obs, action, reward, *_ = step
        lanes = _count_rows(reward)
        with self._rollback_on_error():
            self._state_dtypes = self._state_dtypes or StateDtypes.of(extras.get("state"))
            extras = checked_extras(self._state_dtypes.encode(extras), lanes, row_lanes, self._validator, action)
            example = shared.numbered(obs) if self.shares_state else obs
            store = self._create_store(example, {"action": action, **extras}, lanes)
            if self.shares_state:
                store.shared = shared.SharedStates(obs[shared.KEY], store.device)
            store.validator.limits = self._validator.limits
            self._write(store, row_lanes, step, extras)

    def _stores(self) -> list[Store]:
        return [] if self.store is None else [self.store]

    @property
    def _is_on_device(self) -> bool:
        return self.storage == "device" or self._auto_on_device

    def _replace_store(self, store: Store) -> Store:
        """Switch to `store`, which holds the same steps in the same slots."""
        self.store = store
        self._direct_store = None
        return store

    def _widen(self, store: Store, action: Nest, extras: dict[str, Nest]) -> Store:
        """Rebuild the store with dtypes that also fit these `extras`."""
        wider = store.schema.columns.dtypes_for({"action": action, **extras})
        for field in store.schema.action:
            wider.pop(field.name, None)
        if not wider:
            return store
        return self._replace_store(saving.rebuilt(store, store.schema.retyped({}, wider), store.allocator))

    def _relocate(self) -> None:
        """Move the stored steps if they are not where the settings now say, as after `attach`."""
        if self.store is not None and self._is_misplaced(self.store):
            self._replace_store(saving.rebuilt(self.store, self.store.schema, self._allocator()))

    def _is_misplaced(self, store: Store) -> bool:
        if isinstance(store.allocator, FileAllocator):
            # Never write to the files of another run, or to those inherited through a fork.
            is_other_runs = store.allocator.run_directory not in (None, self._file_allocator().run_directory)
            return store.inherited or is_other_runs or self.storage != "memmap"
        wanted = self._allocator()
        return (store.on_host, store.device) != (wanted.on_host, wanted.device)

    def _allocator(self) -> Allocator:
        if self.storage == "memmap":
            return self._file_allocator()
        return DeviceAllocator(self.device or self._run_accelerator) if self._is_on_device else Allocator(self.compress)

    def _file_allocator(self) -> FileAllocator:
        directory, run = (None if path is None else path.resolve() for path in (self.directory, self._run_directory))
        return FileAllocator(directory, run, self._file_owner, self.compress)

    def _load_store(self, saved: State) -> Store:
        return saving.load(saved, self.frame_stack, self._allocator(), self._file_allocator(), self.resumed_from)

    @contextmanager
    def _rollback_on_error(self) -> Iterator[None]:
        """Restore every attribute if the block raises. The block may replace a store, so its graphs are invalidated."""
        before = dict(vars(self))
        for store in self._stores():
            store.index.version += 1
        try:
            yield
        except BaseException:
            vars(self).update(before)
            raise


def _check_held(steps: Steps, limits: Limits) -> None:
    """Validate stored `steps`, `[1, B]`."""
    step = steps.obs, steps.action, steps.reward, steps.next_obs, steps.terminated, steps.truncated
    step, extras = nest.apply(lambda leaf: nest.to_numpy(leaf[0]), (step, steps.extras))
    Validator("step", limits).step(step, extras)


def _count_rows(reward: Nest) -> int:
    shape = (reward if isinstance(reward, torch.Tensor) else as_array("reward", reward)).shape
    if len(shape) != 1 or not shape[0]:
        raise ValueError(f"reward has shape {list(shape)}; expected [num_envs], one number for each environment")
    return count("num_envs", shape[0], maximum=MAX_LANES)
