"""A multilayer perceptron, tuned for the small batches of RL on a CPU."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_data.settings import choice, count

# From this many multiplications on, oneDNN repays its start-up. On AMD processors it is twice as fast as MKL.
_ONEDNN_FROM = 1 << 22 if torch.backends.mkldnn.is_available() else math.inf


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
            learns = torch.is_grad_enabled()
            y = _Fused.apply(rows, self.tanh, *weights) if learns else _run(rows, self.tanh, weights)[-1]
            return y if x.ndim == 2 else y.view(*x.shape[:-1], -1)
        for at in range(0, len(weights), 2):
            x = F.linear((x.tanh() if self.tanh else x.relu()) if at else x, weights[at], weights[at + 1])
        return x.float()


class _Fused(torch.autograd.Function):
    """The whole network as one autograd node."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tanh: bool, *weights: Tensor) -> Tensor:
        *inputs, output = _run(x, tanh, weights)
        ctx.save_for_backward(*inputs, *weights[::2])
        ctx.tanh = tanh
        return output

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("this perceptron has no second derivative on the CPU: use torch.nn layers for that")
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        layers = len(saved) // 2
        grads: list[Any] = [None] * (2 + 2 * layers)
        for layer in reversed(range(layers)):
            x, weight = saved[layer], saved[layers + layer]
            if needed[2 + 2 * layer] or needed[3 + 2 * layer]:
                grads[2 + 2 * layer], grads[3 + 2 * layer] = _linear(grad.t(), x.t(), None), grad.sum(0)
            if layer:
                grad = _linear(grad, weight.t(), None)
                grad = _TANH_BACKWARD(grad, x) if ctx.tanh else _RELU_BACKWARD(grad, x, 0)
            elif needed[0]:
                grads[0] = grad.mm(weight)
        return tuple(grads)


_TANH_BACKWARD, _RELU_BACKWARD = torch.ops.aten.tanh_backward.default, torch.ops.aten.threshold_backward.default


def _run(x: Tensor, tanh: bool, weights: Sequence[Tensor]) -> list[Tensor]:
    """Each layer's input, and the last one's output."""
    values = [x]
    for at in range(0, len(weights), 2):
        x = _linear(x, weights[at], weights[at + 1])
        if at + 2 < len(weights):
            if tanh:
                array = x.numpy()
                np.tanh(array, array)  # About ten times as fast as torch's.
            else:
                x.relu_()
        values.append(x)
    return values


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.shape[0] * weight.numel() >= _ONEDNN_FROM and x.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)
