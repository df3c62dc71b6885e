"""What CUDA needs around a capture, beyond `torch.cuda.graph`. Torch's own compiler does the same."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch


@contextmanager
def capture_pool(device: torch.device) -> Iterator[tuple[int, int] | None]:
    """The memory pool for one capture. None on another kind of device."""
    if device.type != "cuda":
        yield None
        return
    # Dropping a graph frees the cuBLAS workspace of its stream. So each graph must have its own, in its own pool.
    torch._C._cuda_clearCublasWorkspaces()
    pool = torch.cuda.graph_pool_handle()
    try:
        yield pool
    except BaseException:
        with suppress(RuntimeError):  # Unless the capture did end, the allocator would go on filling this pool.
            torch._C._cuda_endAllocateToPool(device.index, pool)
            torch._C._cuda_releasePool(device.index, pool)
        raise
    finally:
        torch._C._cuda_clearCublasWorkspaces()
