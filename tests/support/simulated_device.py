"""A simulated accelerator, `sim:0`: real values, CUDA's rules, and a count of launches, copies and waits.

It is a PrivateUse1 backend set up from Python. Its tensors are plain `torch.Tensor`s whose storage points at host
memory, and each kernel is the CPU's, run on an alias. Importing this changes torch for the whole process, for good,
so import it only in a subprocess. It needs torch's private names, and so the release in constraints.txt.

    import simulated_device as sim
    L.Trainer(**sim.trainer_options()).fit(agent, datamodule=data)
    sim.events              # a Counter of (kind, "file:line"); kind is "wait", "upload" or "download"
    sim.launches            # a Counter of "file:line": kernels, copies and replays that the host has queued
    sim.allow_float64(False)  # as on Apple's GPUs

Code finds the device through `torch.accelerator` and `torch.get_device_module`.
"""

import contextlib
import functools
import os
import sys
import types
from collections import Counter

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
events = Counter()
launches = Counter()
rules = types.SimpleNamespace(float64=True, free_bytes=8 << 30)
generator = torch.Generator()
generator.seed()  # CUDA's default generator starts from entropy too.
_capture = None  # The graph that is being captured.
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_NOT_CALLERS = os.path.dirname(torch.__file__) + os.sep, __file__
_HELPERS = {"nest.py", "layout.py", "transfer.py"}  # An event is booked to the caller of these.


def allow_float64(allowed):
    from rl_data.devices import widest_float

    rules.float64 = allowed
    widest_float.cache_clear()  # A real device never changes its answer.


# torch.sim and torch.accelerator


class Stream:
    """There is one queue, and it runs at once: races between streams are not simulated."""

    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        _note("wait")


class CUDAGraph:
    """Replays the captured kernels on the same memory, so Python values freeze. A capture itself has no effect."""

    replays = 0

    def __init__(self):
        self.calls = []
        self.undo = []
        self.made = []

    @contextlib.contextmanager
    def capturing(self, pool=None, stream=None, capture_error_mode=None):
        global _capture
        _capture = self
        random = generator.get_state()
        try:
            yield
        finally:
            _capture = None
            for tensor, before in reversed(self.undo):
                tensor.copy_(before)
            for tensor in self.made:  # No kernel has run, so what they hold means nothing yet.
                tensor.untyped_storage().fill_(0x7F)
            generator.set_state(random)

    @torch.no_grad()
    def replay(self):
        CUDAGraph.replays += 1
        launches[_call_site()] += 1
        for call, kept in self.calls:
            for old, new in zip(kept, _tensors(call()), strict=True):
                old.copy_(new)


module = types.ModuleType("torch.sim")
vars(module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 1,
    current_device=lambda: 0,
    set_device=lambda device: None,
    device=lambda device: contextlib.nullcontext(),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    default_generators=(generator,),
    manual_seed=generator.manual_seed,
    manual_seed_all=generator.manual_seed,
    get_rng_state=lambda device=None: generator.get_state(),
    set_rng_state=lambda state, device=None: generator.set_state(state),
    synchronize=lambda device=None: _note("wait"),
    empty_cache=lambda: None,
    memory_reserved=lambda device=None: 0,
    memory_allocated=lambda device=None: 0,
    mem_get_info=lambda device=None: (rules.free_bytes, 8 << 30),
    CUDAGraph=CUDAGraph,
    graph=CUDAGraph.capturing,
    Stream=Stream,
    current_stream=Stream,
    stream=lambda stream: contextlib.nullcontext(),
)
_setup_privateuseone_for_python_backend("sim", module)
# These ask the backend's allocator and streams in C++, which a backend in Python does not have.
vars(torch.accelerator).update(
    synchronize=module.synchronize,
    empty_cache=module.empty_cache,
    memory_reserved=module.memory_reserved,
    memory_allocated=module.memory_allocated,
    get_memory_info=module.mem_get_info,
)
DEVICE = torch.device("sim", 0)
torch.autograd.set_multithreading_enabled(False)  # Backward in the caller's thread, so that waits have a call site.


# Memory


def host(tensor):
    """The same memory as a CPU tensor. Not counted, so tests may look."""
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    memory = getattr(tensor.untyped_storage(), "host", None)
    return alias if memory is None else alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _device_storage(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.host = memory  # Owns the bytes. Torch keeps a storage's attributes for as long as any tensor uses it.
    return storage


def _point(tensor, alias):
    place = _device_storage(alias.untyped_storage()), alias.storage_offset(), alias.shape, alias.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, tensor, *place)
    return tensor


def _adopt(alias):
    if alias.dtype == torch.float64 and not rules.float64:
        raise TypeError("Cannot convert a sim Tensor to float64 dtype, as MPS doesn't support float64")
    return _point(torch._C._acc.create_empty_tensor((0,), alias.dtype), alias)


def _note(kind):
    if kind == "wait" and _capture:
        raise RuntimeError("operation not permitted when stream is capturing")
    events[kind, _call_site()] += 1


def _call_site():
    frame = sys._getframe(1)
    while frame.f_back and not _is_call_site(frame.f_code.co_filename, frame.f_code.co_name):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


@functools.cache
def _is_call_site(file, function):
    helper = os.path.basename(file) in _HELPERS or function.startswith("<")
    return not helper and not file.startswith(_NOT_CALLERS)


# Kernels


def _map(function, value):
    if isinstance(value, Tensor):
        return function(value)
    return type(value)(_map(function, item) for item in value) if type(value) in (list, tuple) else value


def _tensors(value):
    found = []
    _map(found.append, value)
    return found


def _launch(call, written, kernels=1):
    if not _capture:
        if kernels:
            launches[_call_site()] += kernels
        return call()
    # An empty `out=` is about to be resized, and has nothing to go back to.
    _capture.undo += [(alias, alias.clone()) for alias in written if alias.numel()]
    result = call()
    _capture.calls.append((call, _tensors(result)))
    _capture.made += _tensors(result) if not written else []
    return result


def _kernels_of(name, arguments):
    """As CUDA: allocating launches nothing, and a list of dense tensors of one dtype takes one kernel."""
    if name in ("empty", "empty_strided", "resize_"):
        return 0
    if not name.startswith("_foreach_"):
        return 1
    tensors = _tensors(arguments)
    alike = len({each.dtype for each in tensors}) == 1 and all(each.is_contiguous() for each in tensors)
    return -(-len(arguments[0]) // 64) if alike else len(arguments[0])


def _kernel(op, function=None):
    schema, function = op._schema, function or op
    name, names = schema.name.removeprefix("aten::"), [argument.name for argument in schema.arguments]
    writes = {argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write}
    indexes = name in ("index", "_index_put_impl_")
    waits = not indexes and {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags)
    packet = op.overloadpacket
    pointwise = any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())
    takes_scalars = pointwise or name in ("fill_", "masked_fill_", "index_fill_", "_index_put_impl_")
    takes_numbers = torch._C._should_allow_numbers_as_tensors(name)
    random = torch.Tag.nondeterministic_seeded in op.tags
    tensors = {argument.name for argument in schema.arguments if str(argument.type) == "Tensor"}

    def kernel(*args, **kwargs):
        given, written = dict(zip(names, args, strict=False)) | kwargs, {}

        def lower(key, tensor):
            if not tensor.is_cpu:
                alias = host(tensor)
                if key in writes:
                    written[id(alias)] = tensor, alias
                return alias
            if indexes and key == "indices" and not given["self"].is_cpu:
                _note("upload")
                _note("wait")
            elif tensor.ndim or key in writes or not takes_scalars:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but found sim:0 and cpu ({key} of {op})"
                )
            return tensor.clone()

        lowered = {key: _map(lambda tensor, key=key: lower(key, tensor), value) for key, value in given.items()}
        for key in tensors & lowered.keys():  # `x % 4` arrives with a bare number where the schema wants a tensor.
            if isinstance(lowered[key], (int, float)) and not takes_numbers:
                like = _tensors(list(lowered.values()))[0]
                lowered[key] = torch.tensor(lowered[key], dtype=torch.result_type(like, lowered[key]))
        if waits or (indexes and any(i.dtype == torch.bool and not i.is_cpu for i in _tensors(given["indices"]))):
            _note("wait")
        if "device" in names:
            lowered["device"] = torch.device("cpu")
        if lowered.get("generator") is not None:
            raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
        positional = [lowered.pop(key) for key in names[: len(args)]]

        def call():
            with _own_random_numbers() if random else contextlib.nullcontext():
                return function(*positional, **lowered)

        result = _launch(call, [alias for _, alias in written.values()], _kernels_of(name, positional))
        for tensor, alias in written.values():
            if (tensor.shape, tensor.stride()) != (alias.shape, alias.stride()):  # An out= that was resized.
                _point(tensor, alias)
        return _map(lambda alias: written[id(alias)][0] if id(alias) in written else _adopt(alias), result)

    return kernel


@contextlib.contextmanager
def _own_random_numbers():
    before = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(before)


def _copy(target, source, non_blocking=False):
    if not isinstance(source, Tensor):
        return target.fill_(source)
    if source.is_cpu != target.is_cpu and target.numel():
        if _capture:
            raise RuntimeError("a replay would copy from or to host memory that is gone by then")
        _note("upload" if source.is_cpu else "download")
        # Only a copy with non_blocking=True, from pinned memory, is sure not to hold the host up.
        if not (non_blocking and getattr(source.untyped_storage(), "pinned", False)):
            _note("wait")
    to, origin = (tensor.detach() if tensor.is_cpu else host(tensor) for tensor in (target, source))
    _launch(lambda: to.copy_(origin), [to])
    return target


def _fused_lstm_cell(input_gates, hidden_gates, c, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    i, f, g, o = gates.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c + i * g
    return o * c.tanh(), c, torch.cat([i, f, g, o], 1)


def _fused_lstm_cell_backward(grad_h, grad_c, before, after, workspace, has_bias):
    i, f, g, o = workspace.chunk(4, 1)
    grad_h, squashed = torch.zeros_like(after) if grad_h is None else grad_h, after.tanh()
    grad_c = grad_h * o * (1 - squashed**2) + (0 if grad_c is None else grad_c)
    parts = grad_c * g * i * (1 - i), grad_c * before * f * (1 - f), grad_c * i * (1 - g**2)
    gates = torch.cat([*parts, grad_h * squashed * o * (1 - o)], 1)
    return gates, grad_c * f, gates.sum(0) if has_bias else None


def _lstm(input, hx, params, has_biases, layers, dropout, train, *rest):
    """cuDNN's two demands."""
    if not all(part.is_contiguous() for part in hx):
        raise RuntimeError("rnn: hx is not contiguous")
    result = aten.lstm.input.decompose(input, hx, params, has_biases, layers, dropout, train, *rest)

    def refuse(grad):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    if not train and result[0].requires_grad:
        result[0].register_hook(refuse)
    return result


def _linear_under_autocast(*tensors):
    dtype = torch.get_autocast_dtype("sim")
    with torch.autocast("sim", enabled=False):
        return aten.linear.default(*_map(lambda tensor: tensor.to(dtype), tensors))


def _register():
    library, has = torch.library.Library("aten", "IMPL"), torch._C._dispatch_has_kernel_for_dispatch_key
    special = {
        aten.copy_.default: _copy,
        aten._copy_from.default: lambda source, target, non_blocking=False: _copy(target, source, non_blocking),
        aten._has_compatible_shallow_copy_type.default: lambda *_: True,  # Module.to keeps its Parameter objects.
        aten.record_stream.default: lambda tensor, stream: None,
        aten.convolution.default: _kernel(aten.convolution.default),
        aten.convolution_backward.default: _kernel(aten.convolution_backward.default),
        aten._thnn_fused_lstm_cell.default: _kernel(aten._thnn_fused_lstm_cell.default, _fused_lstm_cell),
        aten._thnn_fused_lstm_cell_backward_impl.default: _kernel(
            aten._thnn_fused_lstm_cell_backward_impl.default, _fused_lstm_cell_backward
        ),
        aten.set_.source_Storage: lambda tensor, storage: tensor.set_(
            storage, 0, (storage.nbytes() // tensor.itemsize,), (1,)
        ),
    }
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("aten::") and has(qualified, "CPU") and not has(qualified, "CompositeImplicitAutograd"):
            name, _, overload = qualified.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, name), overload or "default")
            if op.is_view or name in ("set_", "is_set_to"):  # These touch no data, so the CPU's code serves as it is.
                special.setdefault(op, lambda *args, op=op, **kwargs: op.redispatch(_CPU_KEY, *args, **kwargs))
            elif op not in special:
                special[op] = _kernel(op)
    for name in ("copy_", "lerp_", "mul_", "norm"):  # The CPU has only a loop over the tensors for these.
        packet = getattr(aten, f"_foreach_{name}")
        for op in (getattr(packet, overload) for overload in packet.overloads() if "out" not in overload):
            special[op] = _kernel(op)
    for op, kernel in special.items():
        library.impl(op, kernel, "PrivateUse1")
    library.impl(aten._has_compatible_shallow_copy_type.default, lambda *_: True, "AutogradPrivateUse1")
    library.impl(aten.lstm.input, _lstm, "AutogradPrivateUse1")
    library.impl(aten.linear.default, _linear_under_autocast, "AutocastPrivateUse1")
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return library, others


_libraries = _register()  # Collecting them would remove the kernels.


# What needs an allocator, which a backend in Python does not have.


def _pin_memory(tensor, device=None):
    if not tensor.is_cpu:
        raise RuntimeError("cannot pin a device tensor: only dense CPU tensors can be pinned")
    pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
    pinned.untyped_storage().pinned = True
    return pinned


def _new_empty(tensor, *args, pin_memory=False, **kwargs):
    made = torch._C.TensorBase.new_empty(tensor, *args, **kwargs)
    return _pin_memory(made) if pin_memory else made


_clone = torch.UntypedStorage.clone
Tensor.pin_memory = _pin_memory
Tensor.new_empty = _new_empty
Tensor.record_stream = lambda tensor, stream: None
torch.UntypedStorage.clone = lambda self: _device_storage(_clone(self.host)) if hasattr(self, "host") else _clone(self)
torch.serialization.register_package(
    1, lambda storage: None, lambda storage, where: _device_storage(storage) if where.startswith("sim") else None
)


# Lightning


def trainer_options():
    from lightning.pytorch.accelerators import Accelerator, CPUAccelerator
    from lightning.pytorch.strategies import SingleDeviceStrategy

    class Simulated(Accelerator):
        setup_device = teardown = lambda *_: None
        parse_devices = staticmethod(CPUAccelerator.parse_devices)
        get_parallel_devices = staticmethod(lambda devices: [DEVICE] * devices)
        auto_device_count = staticmethod(lambda: 1)
        is_available = staticmethod(lambda: True)
        name = staticmethod(lambda: "sim")

    # Without the strategy, Lightning puts an accelerator that it does not know on the CPU, silently.
    return {"accelerator": Simulated(), "strategy": SingleDeviceStrategy(DEVICE), "devices": 1}
