"""The base class of the reference agents: spaces, observation normalisation, the optimizer and its schedule."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast

import lightning as L
import torch
import torch.nn.functional as F
from gymnasium.spaces import Space
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_data import graphs
from rl_data.agents import saving
from rl_data.agents.networks import Target
from rl_data.agents.smooth import SmoothActor
from rl_data.batch import Samples, Sequences, Transitions
from rl_data.lightning.patching import patched
from rl_data.migrations import optimizer_steps
from rl_data.moments import ObservationNormalizer
from rl_data.nest import Nest
from rl_data.settings import SettingError, choice, positive, within

if TYPE_CHECKING:
    from rl_data.datamodule import RLDataModule

Outputs = dict[str, Tensor]
NOISE_KEY = "rl_data_noise"
# Every CLEAR_EVERY updates, Adam's moments below _NEGLIGIBLE are set to 0, before they can decay into subnormal floats.
CLEAR_EVERY = 100
_NEGLIGIBLE = 1e-32


class Agent(L.LightningModule):
    """One Adam step on `loss` per batch, under Lightning's automatic optimisation. Implement `choose` and `loss`.

    Args:
        observation_space: the observation space of one environment.
        action_space: the action space of one environment.
        lr: Adam's learning rate.
        final_lr: the learning rate of the first parameter group moves linearly to this over the run, unless
            `configure_optimizers` returns a scheduler. None keeps it constant.
        max_grad_norm: clip the gradient to this norm, or with None do not. `gradient_clip_val` applies as well.
        adam_eps: the term that Adam adds to its denominator.
        normalize_obs: standardise float observations by running statistics, which are saved with the weights.
        compile: `auto` lets a run replay `act` and the update as CUDA graphs, if the class has `capturable = True` in
            its own body. True also runs `loss` through `torch.compile`. False does neither.

    Attributes:
        learns_from: the kinds of buffer whose batches `loss` takes.
        unused_options: for each given option that the other options leave without effect, the reason. A new run
            refuses them. The constructor does not, so that every saved run still opens.
    """

    learns_from: tuple[str, ...]
    takes_any_draw = False  # Whether `loss` also takes named draws, raw steps, `repeat` and `length`.
    first_param_group = 0  # The index of its first parameter group. `Groups` shares one optimizer among agents.

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        lr: float,
        final_lr: float | None = None,
        max_grad_norm: float | None = None,
        adam_eps: float = 1e-8,
        normalize_obs: bool = False,
        compile: bool | str = "auto",
    ) -> None:
        super().__init__()
        self.observation_space = observation_space
        self.action_space = action_space
        self.lr = positive("lr", lr)
        self._final_lr = None if final_lr is None else within("final_lr", final_lr, 0, float("inf"))
        self._applied_schedule = self.lr, self.final_lr
        self.max_grad_norm = None if max_grad_norm is None else positive("max_grad_norm", max_grad_norm)
        self.adam_eps = positive("adam_eps", adam_eps)
        self.normalizer = ObservationNormalizer(observation_space) if normalize_obs else None
        self.compile_mode = choice("compile", compile, ("auto", True, False))
        if not compile:
            self.capturable = False
        self.unused_options: dict[str, str] = {}
        self._in_around_update = False
        self._compiled_loss: Callable[[Any], Outputs] | None = None
        self._latest_outputs: Outputs = {}

    # Methods that an algorithm implements

    def choose(self, obs: Nest, state: Nest, explore: bool) -> dict[str, Nest]:
        """`action` `[B, ...]` for `obs` `[B, ...]`, and optionally `log_prob`, `value`, `state` and extras."""
        raise NotImplementedError

    def loss(self, batch: Any) -> Outputs:
        """The scalar `loss`, optionally each row's `priority`, and any scalars to log."""
        raise NotImplementedError

    def optimizer_for(self, weights: list[nn.Parameter]) -> Optimizer:
        """Adam. Override this to use another optimizer, and keep the schedule of `lr` and the handling of resumes."""
        # Under mixed precision Lightning neither unscales nor clips the gradients of a fused optimizer.
        precision = self.trainer.precision
        scaled = precision == "16-mixed" or (precision == "bf16-mixed" and self.trainer.gradient_clip_val)
        fused = not scaled and self.device.type != "xla"
        return torch.optim.Adam(weights, self.lr, eps=self.adam_eps, fused=fused or None)

    def before_update(self) -> None:
        """Runs before each `loss`, and is never compiled or captured. Update what depends on `progress` here."""

    def accepts_update(self, outputs: Outputs) -> bool:
        """Whether to apply the gradient of the `loss` that returned `outputs`. All ranks must agree."""
        return True

    def after_update(self, updates_done: int) -> None:
        """Runs after each optimizer step, and is never captured. `updates_done` includes that step."""

    # Helpers for an algorithm

    @property
    def data(self) -> "RLDataModule":
        """The Trainer's DataModule, or None outside a run."""
        try:
            found = self.trainer.datamodule  # type: ignore[attr-defined]
        except RuntimeError:  # Not attached to a Trainer.
            found = None
        return cast("RLDataModule", found)

    @property
    def progress(self) -> float:
        """From 0 at the run's start to 1 at its end, and 1 outside a run."""
        data = self.data
        return data.progress if data else 1.0

    @property
    def final_lr(self) -> float:
        """The learning rate at the run's end. If none was given, the current `lr`, which a tuner may have changed."""
        return self.lr if self._final_lr is None else self._final_lr

    @final_lr.setter
    def final_lr(self, rate: float | None) -> None:
        self._final_lr = rate

    def see(self, obs: Nest) -> Nest:
        """The networks' input: `obs`, with any leading axes, normalised if `normalize_obs` is set."""
        return obs if self.normalizer is None else self.normalizer(obs)

    def act(self, obs: Nest, state: Nest = None, explore: bool = False) -> dict[str, Nest]:
        """The result of `choose` for `obs` `[B, ...]`."""
        return self.choose(obs, state, explore)

    def require_one_reward(self, batch: Transitions | Samples | Sequences) -> None:
        """Refuse returns `[B, K]`, which might broadcast against values `[B]` without an error."""
        if batch.returns.ndim > (2 if isinstance(batch, Sequences) else 1):
            raise SettingError(
                f"the reward is a vector, and {type(self).__name__} learns from one number. Scalarise it in a wrapper, "
                "or choose an entry with Stream(estimator, source=0)"
            )

    def refuse_unused_options(self) -> None:
        """Raise a `SettingError` if there are `unused_options`."""
        for option, reason in self.unused_options.items():
            raise SettingError(f"{type(self).__name__}'s {option} has no effect {reason}: leave it out")

    # Lightning's hooks

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """The optimizer from `optimizer_for`, with all trainable parameters in one group."""
        optimizer = self.optimizer_for([parameter for parameter in self.parameters() if parameter.requires_grad])
        optimizer.register_load_state_dict_pre_hook(partial(saving.with_present_settings, self.trainer))
        return optimizer

    def setup(self, stage: str) -> None:
        """Silence Lightning's warning about modules in eval mode: target networks are in it on purpose."""
        if in_eval_mode := sum(not module.training for module in self.modules()):
            warnings.filterwarnings("ignore", rf"Found {in_eval_mode} module\(s\) in eval mode")

    def on_train_start(self) -> None:
        """Refuse an agent that would not train as it was asked to, and compile `loss` if `compile` is True."""
        if not self.trainer.ckpt_path:
            self.refuse_unused_options()
        for name, part in self.named_modules():
            if isinstance(part, Target) and not set(part.online.parameters()) <= set(self.parameters()):
                raise SettingError(
                    f"{type(self).__name__}.{name} follows a network that was replaced. Make it anew: Target(network)"
                )
        if not self.training:  # `load_agent` returns eval mode, in which cuDNN's LSTM has no backward pass.
            self.train()
        self._compiled_loss = graphs.Compiled(self.loss) if self.compile_mode is True else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Each new `progress` would cause a recompile.
    def _prepare_update(self) -> None:
        schedule = first, final = self.lr, self.final_lr
        # A constant `lr` is not written again, so a rate that a callback has set on the optimizer stays.
        if (first != final or schedule != self._applied_schedule) and not self.trainer.lr_scheduler_configs:
            group = self.trainer.optimizers[0].param_groups[self.first_param_group]
            group["lr"] = first + self.progress * (final - first)
            self._applied_schedule = schedule
        self.before_update()

    @contextmanager
    def around_update(self) -> Iterator[None]:
        """Wraps an update that may be a CUDA graph, so that the schedules and the update hooks run outside it."""
        self._prepare_update()
        with patched(self, "_in_around_update", True):
            yield
        self._finish_update()

    def training_step(self, batch: Any, batch_idx: int) -> Outputs:
        """The outputs of `loss`. With `automatic_optimization = False`, it also steps the optimizer."""
        if not self._in_around_update:
            self._prepare_update()
        outputs = (self._compiled_loss or self.loss)(batch)
        detached = self._latest_outputs
        detached.clear()
        for key, value in outputs.items():
            detached[key] = value.detach() if isinstance(value, Tensor) else value
        if self.automatic_optimization:
            return {**detached, "loss": outputs["loss"]}
        returned = dict(detached)
        self._step_manually(outputs["loss"])
        return returned

    def optimizer_step(
        self,
        epoch: int,
        batch_idx: int,
        optimizer: Optimizer | LightningOptimizer,
        optimizer_closure: Callable[[], Any] | None = None,
    ) -> None:
        """Lightning's step, then `after_update`."""
        super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        self._forget_outputs()
        if not self._in_around_update:
            self._finish_update()

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Log the gradient's norm and the learning rate, then clip by `max_grad_norm` and as the Trainer asks."""
        parameters = []
        gradients = []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameters.append(parameter)
                    gradients.append(parameter.grad)
        # Torch's `get_total_norm` is slower for a small network, because it first groups the gradients by device.
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients or [torch.zeros(())])))
        self.data.log_scalars(grad_norm=norm, lr=optimizer.param_groups[0]["lr"])
        # On a CPU, testing the norm can save a pass over the gradients. On a GPU the test would be a sync.
        if self.max_grad_norm is not None and (not norm.is_cpu or norm > self.max_grad_norm):
            torch.nn.utils.clip_grads_with_norm_(parameters, self.max_grad_norm, norm)
        if gradient_clip_val:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        if not self.accepts_update(self._latest_outputs):
            optimizer.zero_grad(set_to_none=True)  # Optimizers skip parameters that have no gradient.

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Clip under manual optimisation too, where Lightning does not."""
        if not self.automatic_optimization:
            self.configure_gradient_clipping(optimizer)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the spaces, as plain values, and every rank's gSDE noise."""
        saving.save_spaces(checkpoint, self.observation_space, self.action_space)
        noise = {name: part.noise() for name, part in self.named_children() if isinstance(part, SmoothActor)}
        if noise and self.data:
            checkpoint[NOISE_KEY] = self.data.ranks.gather(noise)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Refuse weights for other spaces, and restore the count of optimizer steps and this rank's gSDE noise."""
        saving.check_spaces(checkpoint, self.hparams, self.observation_space, self.action_space)
        optimizer_steps.carry_over(checkpoint)
        saved = checkpoint.get(NOISE_KEY)
        if saved and self.data and len(saved) == self.data.ranks.count:
            for name, part in self.named_children():
                if isinstance(part, SmoothActor):
                    part.load_noise(*saved[self.data.ranks.rank][name])

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: saving.Source,
        map_location: Any = None,
        hparams_file: str | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Like Lightning's method, but spaces that are not given are read from the checkpoint."""
        kwargs = saving.load_spaces(cls, checkpoint_path, weights_only, kwargs)
        return super().load_from_checkpoint(checkpoint_path, map_location, hparams_file, strict, weights_only, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_compiled_loss": None}

    def _finish_update(self) -> None:
        accumulates = self.trainer.accumulate_grad_batches > 1
        updates_done = (self.global_step if accumulates else self.data.updates_done) + 1
        if updates_done % CLEAR_EVERY == 0 and self.device.type == "cpu":
            # The moments of a dead ReLU's weights decay into subnormal floats, which triple a step's time on a CPU.
            for state in self.trainer.optimizers[0].state.values():
                for name in state.keys() & {"exp_avg", "exp_avg_sq"}:
                    state[name].copy_(F.hardshrink(state[name], _NEGLIGIBLE))
        self.after_update(updates_done)

    def _forget_outputs(self) -> None:
        """A CUDA graph is replayed only while the agent's attributes are unchanged, so none may outlast an update."""
        self._latest_outputs.clear()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step_manually(self, loss: Tensor) -> None:
        optimizers = self.optimizers()
        optimizer = optimizers[0] if isinstance(optimizers, list) else optimizers
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self._finish_update()
