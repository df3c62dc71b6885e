"""Torch's fused Adam, without the bookkeeping that costs more than a small network's step."""

from typing import Any

import torch


class Adam(torch.optim.Adam):
    """For one group of parameters, which all get a gradient at every step. It calls no step hooks."""

    def __init__(self, parameters: list[Any], lr: float, eps: float) -> None:
        super().__init__(parameters, lr, eps=eps, fused=True)
        self.lists: list[list[torch.Tensor]] = []

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for state in self.state.values():
            state["step"] = state["step"].clone()
        self.lists = []

    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        parameters = group["params"]
        if not self.lists:
            loss = super().step(closure)  # Creates the state.
            for parameter in parameters:  # One counter serves all.
                self.state[parameter]["step"] = self.state[parameters[0]]["step"]
            self.lists = [[self.state[p][key] for p in parameters] for key in ("exp_avg", "exp_avg_sq", "step")]
            return loss
        loss = closure and closure()
        means, squares, steps = self.lists
        beta1, beta2 = group["betas"]
        with torch.no_grad():
            steps[0].add_(1)
            torch._fused_adam_(
                *(parameters, [parameter.grad for parameter in parameters], means, squares, [], steps),
                lr=group["lr"],
                beta1=beta1,
                beta2=beta2,
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
            )
        return loss

    step.hooked = True  # type: ignore[attr-defined]  # Keeps torch's profiling wrapper off.
