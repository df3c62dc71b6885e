"""`torch.compile`, with a fallback to eager code."""

import warnings
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")


class Compiled(Generic[Result]):
    """Calls `function` through `torch.compile`. After a compiler failure it warns, and calls `function` eagerly."""

    def __init__(self, function: Callable[..., Result]) -> None:
        self.function = function
        self.compiled: Callable[..., Result] | None = torch.compile(function)

    def __call__(self, *args: object) -> Result:
        if self.compiled is None:
            return self.function(*args)
        try:
            # Compile the backward pass now. A failure during `backward` would be too late for the fallback.
            with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
                return self.compiled(*args)
        except torch._dynamo.exc.TorchDynamoException as error:
            reason = " ".join(str(error).strip().partition("\n\n")[0].split())
        self.compiled = None
        result = self.function(*args)  # A mistake in the function itself raises here, with its own traceback.
        warnings.warn(f"The run goes on without torch.compile, because it failed: {reason}", stacklevel=1)
        return result
