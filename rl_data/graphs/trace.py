"""Traces the kernels that an eager call launches, to check that a graph can replace the call."""

import os
import traceback
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_SYNCING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_NOT_CALLERS = os.path.dirname(torch.__file__), os.path.dirname(__file__)
_HELPERS = ("nest.py", "transfer.py")


class Trace(TorchDispatchMode):
    """Records a call's `kernels`. If two calls' lists are equal, they use the same ops, scalars and memory.

    Attributes:
        fault: the first thing that the call did that a graph cannot do, or None.
        outside: the tensors that the call used, other than its inputs and temporaries. They are kept alive so that a
            replacement cannot reuse the same address and go unnoticed.
    """

    def __init__(self, inputs: Iterable[Tensor], device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kernels: list[tuple[object, ...]] = []
        self.fault: str | None = None
        self.outside: list[Tensor] = []
        self.paused = False
        self._device = device
        self._inputs = set(map(_memory, inputs))
        self._made: set[int] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """True, so that `torch.compile` keeps running compiled code during a trace."""
        return True

    def add_input(self, tensor: Tensor) -> None:
        """Count `tensor` among the inputs."""
        self._inputs.add(_memory(tensor))

    def __torch_dispatch__(
        self, op: Any, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        result = op(*args, **(kwargs or {}))
        if not (self.paused or op.is_view or op.namespace == "profiler"):
            names = [argument.name for argument in op._schema.arguments]
            self._note(op, dict(zip(names, args, strict=False)) | dict(kwargs or {}), result)
        return result

    def _note(self, op: Any, arguments: dict[str, object], result: object) -> None:
        given = _tensors(arguments)
        made = _tensors(result)
        self.kernels.append((op, *map(self._described, tree_leaves(arguments))))
        if self.fault is None and (fault := self._fault(op, arguments, given, made)):
            self.fault = f"it {fault} at {_caller()}"
        fresh = set(map(_memory, made)) - set(map(_memory, given))
        self._made |= fresh
        self._inputs -= fresh  # The memory of a freed input may be reused.

    def _described(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return repr(value)  # NaN is then equal to itself.
        if self._is_outside(value):
            self.outside.append(value)
            return value.data_ptr(), value.shape, value.stride(), value.dtype
        return value.shape, value.dtype

    def _is_outside(self, tensor: Tensor) -> bool:
        return bool(tensor.numel()) and _memory(tensor) not in self._made and _memory(tensor) not in self._inputs

    def _fault(self, op: Any, arguments: dict[str, object], given: list[Tensor], made: list[Tensor]) -> str | None:
        on_host = [each for each in given + made if each.is_cpu and each.numel()]
        on_device = any(not each.is_cpu for each in given + made)
        random = torch.Tag.nondeterministic_seeded in op.tags
        if op.namespace == "c10d":
            return "talks to other ranks"
        if any(not each.is_cpu and each.device != self._device for each in given + made):
            return "uses another device"
        if on_host and on_device:
            return "copies between the host and the device"
        if random and (on_host or arguments.get("generator") is not None):
            return "draws from a generator other than the device's own"
        if any(each.is_cpu and self._is_outside(each) for each in given):
            return "computes on the host"
        if on_device and _syncs(op, arguments):
            return "waits for the device"
        written = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
        if any(each.numel() and _memory(each) in self._inputs for each in _tensors([*map(arguments.get, written)])):
            return "changes its input"
        return None


def _syncs(op: Any, arguments: dict[str, object]) -> bool:
    if "indices" in arguments and op.__name__.startswith("index"):  # Only boolean indexing syncs.
        return any(each.dtype == torch.bool for each in _tensors(arguments["indices"]))
    return not _SYNCING_TAGS.isdisjoint(op.tags)


def _tensors(values: object) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _caller() -> str:
    for frame in reversed(traceback.extract_stack()):
        if not frame.filename.startswith(_NOT_CALLERS) and not frame.filename.endswith(_HELPERS):
            return f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return "an unknown line"
