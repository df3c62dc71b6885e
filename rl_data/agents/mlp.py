"""A multilayer perceptron. On a CPU it runs in NumPy, which is faster than torch for the small batches of RL."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_data.jit import kernel
from rl_data.settings import choice, count


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int, activation: str = "relu") -> None:
        super().__init__()
        sizes = [inputs, *(count("hidden", size) for size in hidden), outputs]
        self.layers: Any = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        self.tanh = choice("activation", activation, ("relu", "tanh")) == "tanh"
        self.weights = list(self.parameters())  # weight, bias, weight, bias, ...

    def orthogonal(self, last_gain: float) -> "MLP":
        for layer in self.layers:
            nn.init.orthogonal_(layer.weight, last_gain if layer is self.layers[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)
        return self

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        """`frozen` lets gradients reach `x` but not the weights. The output is float32 under mixed precision too."""
        weights: Any = [weight.detach() for weight in self.weights] if frozen else self.weights
        if x.is_cpu and not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu"):
            rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
            if torch.is_grad_enabled():
                y = _Fused.apply(rows, self.tanh, *weights)
            else:
                y = torch.from_numpy(_run(rows, self.tanh, weights)[-1])
            return y if x.ndim == 2 else y.view(*x.shape[:-1], -1)
        for at in range(0, len(weights), 2):
            x = F.linear((x.tanh() if self.tanh else x.relu()) if at else x, weights[at], weights[at + 1])
        return x.float()


class _Fused(torch.autograd.Function):
    """The whole network as one autograd node."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tanh: bool, *weights: Tensor) -> Tensor:
        _, *ctx.hidden, output = _run(x, tanh, weights)
        ctx.save_for_backward(x, *weights[::2])
        ctx.tanh = tanh
        return torch.from_numpy(output)

    @staticmethod
    def backward(ctx: Any, output_grad: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("this perceptron has no second derivative on the CPU: use torch.nn layers for that")
        (first, *weights), needed = [saved.numpy() for saved in ctx.saved_tensors], ctx.needs_input_grad
        grads: list[Any] = [None] * len(needed)
        grad = np.ascontiguousarray(output_grad.numpy())
        ones = np.ones(len(grad), grad.dtype)  # A product with it sums the rows faster than `sum` does.
        for layer, x in reversed([*enumerate([first, *ctx.hidden])]):
            if needed[2 + 2 * layer] or needed[3 + 2 * layer]:
                grads[2 + 2 * layer : 4 + 2 * layer] = map(torch.from_numpy, (grad.T.dot(x), ones.dot(grad)))
            if layer:
                grad = grad.dot(weights[layer])
                _scale_by_slope(grad, x, ctx.tanh)
            elif needed[0]:
                grads[0] = torch.from_numpy(grad.dot(weights[0]))
        return tuple(grads)


def _run(inputs: Tensor, tanh: bool, weights: Sequence[Tensor]) -> list[np.ndarray]:
    """Each layer's input, and the last one's output."""
    values = [inputs.numpy()]
    for at in range(0, len(weights), 2):
        x, hidden = values[-1].dot(weights[at].numpy().T), at + 2 < len(weights)
        _add_bias(x, weights[at + 1].numpy(), hidden and not tanh)
        values.append(np.tanh(x, x) if hidden and tanh else x)
    return values


@kernel
def _add_bias(x: np.ndarray, bias: np.ndarray, relu: bool) -> None:
    floor = np.float32(0 if relu else -np.inf)
    for row in range(len(x)):
        for i in range(x.shape[1]):
            total = x[row, i] + bias[i]
            x[row, i] = floor if total < floor else total


@kernel
def _scale_by_slope(grad: np.ndarray, output: np.ndarray, tanh: bool) -> None:
    grads, outputs = grad.reshape(-1), output.reshape(-1)
    for i in range(len(grads)):
        if tanh:
            grads[i] *= np.float32(1) - outputs[i] * outputs[i]
        else:
            grads[i] = grads[i] if outputs[i] > 0 else np.float32(0)
