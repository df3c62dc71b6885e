"""What the reference agents share. Each supplies `choose`, for acting, and `loss`."""

import copy
import math
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import Tensor, nn

from rl_data import nest
from rl_data.agents.adam import Adam
from rl_data.agents.graphs import Graphs
from rl_data.moments import ObservationNormalizer
from rl_data.nest import Nest
from rl_data.settings import choice, positive, within

Outputs = dict[str, Tensor]


class Agent(L.LightningModule):
    """One loss, one backward pass and one Adam step a batch.

    Args:
        lr, final_lr: the learning rate moves linearly between them over the run; None keeps it constant.
        max_grad_norm: None does not clip.
        normalize_obs: standardise float observations by running statistics, saved with the weights.
        compile: `auto` replays acting and the gradient computation as CUDA graphs on one GPU. True also runs the
            loss through `torch.compile`; False does neither.
    """

    learns_from: tuple[str, ...]

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        lr: float,
        final_lr: float | None = None,
        max_grad_norm: float | None = None,
        adam_eps: float = 1e-8,
        normalize_obs: bool = False,
        compile: bool | str = False,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.observation_space, self.action_space = observation_space, action_space
        self.lr, self.adam_eps = positive("lr", lr), positive("adam_eps", adam_eps)
        self.final_lr = self.lr if final_lr is None else within("final_lr", final_lr, 0, float("inf"))
        self.max_grad_norm = None if max_grad_norm is None else positive("max_grad_norm", max_grad_norm)
        self.normalizer = ObservationNormalizer(observation_space) if normalize_obs else None
        self.compile_mode = choice("compile", compile, ("auto", True, False))
        self.graphs: Graphs | None = None

    def choose(self, obs: Nest, state: Nest, explore: bool) -> dict[str, Any]:
        raise NotImplementedError

    def loss(self, batch: Any) -> Outputs:
        """`loss`, optionally `priority`, and any scalars to log. No Python branch may depend on a tensor."""
        raise NotImplementedError

    def after_update(self, updates_done: int) -> None:
        pass

    @property
    def data(self) -> Any:
        return self._trainer and self._trainer.datamodule  # type: ignore[attr-defined]

    @property
    def progress(self) -> float:
        return self.data.progress if self.data else 1.0

    def see(self, obs: Nest) -> Nest:
        return obs if self.normalizer is None else self.normalizer(obs)

    def act(self, obs: Nest, state: Nest = None, explore: bool = False) -> dict[str, Any]:
        if self.graphs is None:
            return self.choose(obs, state, explore)
        return nest.copy(self.graphs(self.choose, obs, state, explore))

    def configure_optimizers(self) -> Any:
        self.learned = [parameter for parameter in self.parameters() if parameter.requires_grad]
        scaled = self.trainer.precision == "16-mixed"
        # Lightning's backward pass is needed to average over ranks and to scale float16, and otherwise only costs time.
        self.direct = self.trainer.world_size == 1 and not scaled
        kind: Any = Adam if self.device.type in ("cpu", "cuda") and not scaled else torch.optim.Adam
        return kind(self.learned, self.lr, eps=self.adam_eps)

    def on_train_start(self) -> None:
        self.train()  # `load_agent` gives eval mode, in which cuDNN's LSTM has no backward pass.
        self.optimizer: Any = self.optimizers()
        self.objective = torch.compile(self.loss) if self.compile_mode is True else self.loss
        # A subclass may branch in Python, which a graph would freeze, so it must ask.
        wanted = self.compile_mode is True or (self.compile_mode and type(self).__module__.startswith("rl_data."))
        if wanted and self.direct and self.device.type == "cuda" and not self.data.background:
            self.graphs = Graphs(self.device)

    def on_train_end(self) -> None:
        self.graphs = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "graphs": None, "optimizer": None, "objective": None}

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":  # Lightning sets it around every hook, some thirty times a batch.
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def training_step(self, batch: Any, batch_idx: int) -> Outputs:
        self.optimizer.param_groups[0]["lr"] = self.lr + self.progress * (self.final_lr - self.lr)
        if self.direct:
            outputs, gradients = self._gradients(batch) if self.graphs is None else self.graphs(self._gradients, batch)
            for parameter, gradient in zip(self.learned, gradients, strict=True):
                parameter.grad = gradient
        else:
            self.optimizer.zero_grad()
            outputs = self.objective(batch)
            self.manual_backward(outputs["loss"])
        self.optimizer.step()
        self.after_update(self.data.updates_done + 1)
        return {key: value.detach() if self.graphs is None else value.clone() for key, value in outputs.items()}

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        if not self.direct:
            self._clip([parameter.grad for parameter in self.learned if parameter.grad is not None])

    def _gradients(self, batch: Any) -> tuple[Outputs, list[Tensor]]:
        outputs = self.objective(batch)
        found = torch.autograd.grad(outputs["loss"], self.learned, materialize_grads=True)
        gradients = [gradient.contiguous() for gradient in found]
        self._clip(gradients)
        return {key: value.detach() for key, value in outputs.items()}, gradients

    def _clip(self, gradients: list[Tensor]) -> None:
        if self.max_grad_norm is None:
            return
        if not gradients[0].is_cpu:
            total = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            torch._foreach_mul_(gradients, (self.max_grad_norm / total).clamp(max=1.0))
            return
        arrays = [gradient.numpy() for gradient in gradients]
        norm = math.sqrt(sum(float(np.vdot(array, array)) for array in arrays))
        for array in arrays if norm > self.max_grad_norm else ():
            array *= self.max_grad_norm / norm


class Target(nn.Module):
    """A frozen copy of a network, which follows it when told to."""

    def __init__(self, online: nn.Module) -> None:
        super().__init__()
        self.network: Any = copy.deepcopy(online).requires_grad_(False)
        self.pairs: tuple[list[Any], list[Any]] = list(self.network.parameters()), list(online.parameters())

    @torch.no_grad()
    def follow(self, tau: float) -> None:
        torch._foreach_lerp_(*self.pairs, tau)
