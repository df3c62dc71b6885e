"""`RLDataModule`: steps environments, fills a buffer, and serves its batches to any LightningModule."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from rl_data.buffers.base import Buffer
from rl_data.buffers.on_policy import batches_per_pass
from rl_data.collect import envs, evaluation, seeds, spaces
from rl_data.collect.envs import EnvRecipe, Stepper
from rl_data.formats import FORMAT_VERSION, VERSION_KEY, check_same, check_version
from rl_data.lightning.checkpoint import AtomicCheckpointIO, find_state
from rl_data.lightning.hooks import Hooks, Loader
from rl_data.loop import pairing
from rl_data.loop.metrics import Metrics
from rl_data.loop.ranks import Ranks
from rl_data.loop.rounds import Rounds
from rl_data.loop.schedule import Position, Schedule
from rl_data.loop.source import Source
from rl_data.returns import Estimator
from rl_data.settings import SettingError, count

EnvSource = str | Callable[[], Any] | EnvRecipe


class RLDataModule(L.LightningDataModule):
    """A round takes `collect_steps` steps in each environment, then serves batches. The fit stops by itself.

    Args:
        env: a Gymnasium id, or a function that returns an `Env` or a `VectorEnv`.
        num_envs, batch_size: for each rank. `num_envs` defaults to 1, or to the size of a ready vector environment.
        updates: batches a round, from a replay buffer (default 1).
        passes: passes over each round, from an on-policy buffer (default 1).
        warmup_steps, total_steps, eval_every: environment steps, over all environments and ranks.
        eval_env: like `env`, which is the default.
        eval_max_steps: cuts off an evaluation episode that does not end.
        offline_updates: batches of demonstrations alone, before any acting. With `total_steps=0` they are the
            whole run, and `eval_every` counts updates.
        info_keys: these entries of each step's `info` are stored, and come back in `batch.extras`.
        life_key: when this `info` entry falls, the return ends but the logged episode goes on.
        background: a copy of the agent collects the next round during this one's updates. Not exactly repeatable.
        save_buffer: False leaves the buffer out of checkpoints; a resume then warms up again.
    """

    def __init__(
        self,
        env: EnvSource,
        buffer: Buffer,
        estimator: Estimator,
        *,
        total_steps: int,
        num_envs: int | None = None,
        batch_size: int = 64,
        collect_steps: int = 1,
        updates: int | None = None,
        passes: int | None = None,
        warmup_steps: int = 0,
        seed: int = 0,
        eval_every: int = 0,
        eval_episodes: int = 20,
        eval_env: EnvSource | None = None,
        eval_max_steps: int = evaluation.MAX_EPISODE_STEPS,
        offline_updates: int = 0,
        info_keys: Sequence[str] = (),
        life_key: str | None = None,
        background: bool = False,
        save_buffer: bool = True,
    ) -> None:
        super().__init__()
        pairing.check_estimator(buffer, estimator)
        self.buffer, self.estimator = buffer, estimator
        self.recipe = _recipe(env)
        self.eval_recipe = self.recipe if eval_env is None else _recipe(eval_env)
        self.num_envs = self._probe[0] if num_envs is None else count("num_envs", num_envs)
        self.batch_size, self.collect_steps = count("batch_size", batch_size), count("collect_steps", collect_steps)
        self.seed, self.warmup_steps = count("seed", seed, 0), count("warmup_steps", warmup_steps, 0)
        self.eval_episodes = count("eval_episodes", eval_episodes)
        self.eval_max_steps, self.save_buffer = count("eval_max_steps", eval_max_steps), save_buffer
        self.background = background
        offline_updates = count("offline_updates", offline_updates, 0)
        self.passes = count("passes", 1 if passes is None else passes)
        if (updates if buffer.on_policy else passes) is not None:
            wrong, right = ("updates", "passes") if buffer.on_policy else ("passes", "updates")
            raise SettingError(f"{wrong} does not apply to buffer={buffer.kind}: set {right}")
        any_buffer: Any = buffer
        if buffer.on_policy:
            self.warmup_steps = 0
            items = self.num_envs * any_buffer.items(self.collect_steps)
            batches = self.passes * batches_per_pass(items, self.batch_size)
        else:
            batches = count("updates", 1 if updates is None else updates)
            if not any_buffer.replace and self.batch_size > any_buffer.capacity // self.num_envs * self.num_envs:
                raise SettingError(f"batch_size={batch_size} without replacement needs a larger buffer.capacity")
        schedule = Schedule(
            total_steps=count("total_steps", total_steps, 0 if offline_updates else 1),
            offline_updates=offline_updates,
            eval_every=count("eval_every", eval_every, 0),
            batches_per_round=batches,
            steps_per_round=self.num_envs * self.collect_steps,
            position=Position(serve_after=self.warmup_steps),
        )
        info_keys = [info_keys] if isinstance(info_keys, str) else list(info_keys)
        self.ranks = Ranks()
        self.rounds = Rounds(self, schedule, Source(self.recipe, info_keys, life_key, buffer.on_policy, background))
        self._eval_stepper: Stepper | None = None
        self._goal_env: Any = None
        self._lends_goals = False

    @property
    def observation_space(self) -> Any:
        return self._probe[1]

    @property
    def action_space(self) -> Any:
        return self._probe[2]

    @property
    def metrics(self) -> Metrics:
        return self.rounds.metrics

    @property
    def env_steps(self) -> int:
        return self.rounds.position.env_steps

    @property
    def updates_done(self) -> int:
        """Batches learned from, on this rank. Unlike `global_step`, it does not count optimizers."""
        return self.rounds.position.updates_done

    @property
    def progress(self) -> float:
        return min(self.rounds.schedule.clock / self.rounds.schedule.length, 1.0)

    @property
    def warming_up(self) -> bool:
        return self.env_steps < self.warmup_steps

    @property
    def agent(self) -> Any:
        if self.trainer is None:
            raise SettingError("RLDataModule needs an agent: pass it to Trainer.fit(agent, datamodule=...)")
        return self.trainer.lightning_module

    def log_scalars(self, **scalars: float | torch.Tensor) -> None:
        """Log numbers as `train/<name>`, like those that `training_step` returns, from any hook of the agent."""
        self.metrics.logged |= scalars

    def check(self, agent: Any) -> None:
        """Refuse what cannot work, before any step."""
        pairing.check_agent(self.buffer, self.estimator, agent, self.rounds.source.overlaps)
        demos = getattr(self.buffer, "demos", None)
        if demos:
            spaces.check_demonstrations(demos.store, self.observation_space, self.action_space)
        elif self.rounds.schedule.offline_updates:
            raise SettingError("offline_updates needs a replay buffer with demonstrations: set demos.dataset")

    def evaluate(self, agent: Any, final: bool = False) -> float:
        """The mean greedy return of `eval_episodes` episodes, shared out over the ranks, which must all call."""
        ranks = self.ranks
        episodes = len(range(ranks.rank, self.eval_episodes, ranks.count))
        if self._eval_stepper is None:
            self._eval_stepper = Stepper(self.eval_recipe, min(self.num_envs, self.eval_episodes), exact=False)
        purpose = seeds.FINAL_EVALUATION if final else seeds.EVALUATION
        stepper, clock = self._eval_stepper, self.rounds.schedule.clock
        env_seeds = seeds.for_envs(stepper.num_envs, self.seed, ranks.rank, purpose, clock)
        returns = evaluation.evaluate(agent, stepper, episodes, env_seeds, self.eval_max_steps)
        return float(np.mean(np.concatenate(ranks.gather(returns))))

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        if stage != "fit" or trainer is None:
            return
        if trainer.min_epochs or trainer.min_steps:
            raise SettingError("min_epochs and min_steps would override the stop at total_steps: leave them unset")
        if trainer.precision in ("16-true", "bf16-true"):
            raise SettingError(f"precision={trainer.precision} would round the returns: use bf16-mixed")
        self.check(self.agent)
        self.ranks = Ranks(trainer.global_rank, trainer.world_size)
        self.rounds.schedule.ranks = trainer.world_size
        trainer.callbacks = [Hooks(), *(other for other in trainer.callbacks if not isinstance(other, Hooks))]
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        if isinstance(trainer.strategy.checkpoint_io, AtomicCheckpointIO):
            # Before Lightning loads the weights, whose error would not name the setting.
            trainer.strategy.checkpoint_io.after_load = lambda loaded: self.check_state(find_state(loaded))
        self._folder = Path(self.ranks.gather(trainer.default_root_dir)[0])
        seed = seeds.derive(self.seed if self.buffer.seed is None else self.buffer.seed, self.ranks.rank, seeds.BUFFER)
        keeps_seed = self.updates_done or (self.buffer.seed is not None and self.ranks.rank == 0)
        self.buffer.attach(None if keeps_seed else seed, self._folder / "buffer", trainer.strategy.root_device)
        self._attach_goal_env()

    def train_dataloader(self) -> Loader:
        return Loader(self.rounds)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch if batch.returns.device == device else batch.to(device)

    def teardown(self, stage: str) -> None:
        with contextlib.ExitStack() as closing:
            closing.callback(self.rounds.close)
            for opened in (self._eval_stepper, self._goal_env):
                if opened is not None:
                    closing.callback(opened.close)
            self._eval_stepper = self._goal_env = None

    def on_exception(self, exception: BaseException) -> None:
        with contextlib.suppress(Exception):  # A dead worker's second error must not hide the first.
            self.teardown("fit")

    def state_dict(self) -> dict[str, Any]:
        own = self.rounds.state_dict(self.save_buffer)
        ranks = self.ranks.gather_states(own, self._folder) if self.ranks.count > 1 else [own]
        return {VERSION_KEY: FORMAT_VERSION, "settings": self._settings(), "ranks": ranks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.check_state(state_dict)
        if self.trainer is not None and self.trainer.ckpt_path:
            self.buffer.resumed_from = Path(self.trainer.ckpt_path)
        self.rounds.load_state_dict(state_dict["ranks"][self.ranks.rank])

    def check_state(self, state: dict[str, Any], ranks: int | None = None) -> None:
        check_version(state[VERSION_KEY])
        check_same(state["settings"], self._settings(ranks))

    def _settings(self, ranks: int | None = None) -> dict[str, Any]:
        settings = {
            "env.id": self.recipe.name,
            "the observation space": spaces.describe(self.observation_space),
            "the action space": spaces.describe(self.action_space),
            "num_envs": self.num_envs,
            "the number of ranks (trainer.devices)": ranks or self.ranks.count,
            **self.buffer.settings(),
        }
        if self.buffer.on_policy:
            settings["batches a round (passes, batch_size, collect_steps)"] = self.rounds.schedule.batches_per_round
        return settings

    @cached_property
    def _probe(self) -> tuple[int, Any, Any]:
        probe = self.recipe.build(1, exact=False, in_process=True)
        envs.close(probe)
        return probe.num_envs, probe.single_observation_space, probe.single_action_space

    def _attach_goal_env(self) -> None:
        hindsight = getattr(self.buffer, "hindsight", None)
        if hindsight is None:
            return
        if hindsight.compute_reward is None or self._lends_goals:
            self._goal_env, self._lends_goals = self.recipe.build(1, exact=False, in_process=True), True
            hindsight.compute_reward = envs.method_of(self._goal_env, "compute_reward")
            hindsight.compute_terminated = envs.method_of(self._goal_env, "compute_terminated")
        hindsight.check(self.observation_space)


def _recipe(env: EnvSource) -> EnvRecipe:
    return env if isinstance(env, EnvRecipe) else EnvRecipe(env)
