"""`RLDataModule`: builds the parts of a run from its arguments, and connects them to Lightning's hooks."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Protocol, Self, SupportsFloat, cast, runtime_checkable

import gymnasium as gym
import lightning as L
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_only

from rl_data.attributes import ReadOnlyMapping, guard_arguments
from rl_data.averages import Averages, EpisodeStatistics
from rl_data.batch import POLICY_VERSION, Samples, Sequences, Transitions
from rl_data.buffers.base import Buffer
from rl_data.buffers.draw import Draw
from rl_data.buffers.nstep import NStepBuffer
from rl_data.buffers.replay import Replay
from rl_data.collect import envs, evaluation, placement, seeds, spaces
from rl_data.collect.actors.options import MAX_ACTORS, RayOptions
from rl_data.collect.actors.source import LearnerInfo, RaySource
from rl_data.collect.background import BackgroundSource
from rl_data.collect.config import CollectorConfig
from rl_data.collect.envs import EnvRecipe
from rl_data.collect.envs.agent_groups import AgentGroups, Names, Reports
from rl_data.collect.envs.calls import EnvCall
from rl_data.collect.envs.pool import usable_cores
from rl_data.collect.envs.recipe import Probe
from rl_data.collect.multiagent.collector import MultiAgentOptions
from rl_data.collect.multiagent.opponents import SelfPlay
from rl_data.collect.reward_streams import RewardStreams
from rl_data.collect.source import Source
from rl_data.formats import FORMAT_VERSION, VERSION_KEY, check_same, check_version
from rl_data.graphs import Graphs, depends_on, refuse
from rl_data.lightning import checkpoint, internals, loggers, trainer_settings, validation
from rl_data.lightning.callback import FitHooks, LastFitHooks, Loader
from rl_data.lightning.checkpoint import ORIGIN_KEY, AtomicCheckpointIO
from rl_data.lightning.policy import ModulePolicy, as_opponent
from rl_data.lightning.replica import ModuleLearnerPolicy
from rl_data.lightning.stubs import progress_of
from rl_data.lightning.updates import captured_updates
from rl_data.loop import offline, pairing
from rl_data.loop.episodes import EpisodeHooks
from rl_data.loop.feeds import MAX_COUNT, Member, ReplayFeed, make_feed
from rl_data.loop.goals import GoalFunctions
from rl_data.loop.grouping import Grouping, Parts, refuse_for_one_agent
from rl_data.loop.metrics import Metrics
from rl_data.loop.offline import Dataset, Episodes, HeldOut, HeldOutBatches, Spaces, no_environment
from rl_data.loop.ranks import Ranks
from rl_data.loop.rounds import Rounds
from rl_data.loop.schedule import Schedule
from rl_data.migrations import format1, format2
from rl_data.nest import Nest
from rl_data.protocols import Policy, State
from rl_data.returns import Estimator, Info
from rl_data.returns.streams import info_defaults
from rl_data.settings import SettingError, choice, count, switch
from rl_data.transfer import SideStream

MAX_STEPS = 2**63 - 1
MAX_EVAL_EPISODES = 10**7
EnvSource = str | Callable[[], Any] | EnvRecipe
Space = gym.Space[Any]
DEFAULT_BATCH_SIZE = 64
_CHANGEABLE = ("estimator", "batch_size", "eval_episodes", "eval_max_steps", "save_buffer")
_ONLY_FOR_COLLECTING = ("collect_steps", "warmup_steps", "life_key", "background", "actors", "ray", "self_play")


@runtime_checkable
class _HasGamma(Protocol):
    gamma: object


@guard_arguments(*_CHANGEABLE, change=lambda data, name, value: data._change(name, value))
class RLDataModule(L.LightningDataModule):
    """Collects steps from environments into a buffer, and serves batches from it to any LightningModule.

    Each round takes `collect_steps` steps in every environment, and then serves batches. The fit stops by itself at
    `total_steps`.

    Every argument is also an attribute. `estimator`, `batch_size` (for replay), `eval_episodes`, `eval_max_steps` and
    `save_buffer` may be assigned during a run; assigning another raises `SettingError`.

    Args:
        env: a Gymnasium id, or a function that returns an `Env`, a `VectorEnv`, a batched simulator or a PettingZoo
            environment. None, with `total_steps=0`, learns from a dataset alone: see `offline`.
        buffer: holds the steps, and sets the kind of batch: `Transitions`, `Samples` or `Sequences`.
        estimator: turns steps into the batches' returns.
        draws: instead of `estimator` and `batch_size`: a `Draw`, or for replay several by name. Each update then
            gets a dict with those names.
        total_steps: environment steps in the run, over all environments and ranks.
        num_envs: for each rank. The default is 1, or the size of a ready vector environment, for each of `actors`.
        batch_size: rows or sequences in a batch, `B`, for each rank (default 64).
        collect_steps: steps that each environment takes in a round. `RolloutBuffer` needs it; otherwise it is 1.
        updates: batches per round, from a replay buffer (default 1).
        passes: passes over each round, from an on-policy buffer (default 1).
        warmup_steps: a replay buffer serves no batch until more than this many environment steps are taken.
        seed: seeds the environments and the buffer's sampling.
        eval_every: environment steps between evaluations; 0 means none, or one at the end if `eval_env` is given.
        eval_episodes: episodes in an evaluation, over all ranks.
        eval_env: where to evaluate, given like `env` and with the same spaces. By default, new copies of `env`; a
            batched simulator is shared with training instead.
        eval_max_steps: cuts off an evaluation episode that does not end.
        eval_explore: evaluate with `act(explore=True)`, on a copy of the agent, instead of greedily.
        offline_updates: batches of demonstrations alone, before any acting. With `total_steps=0` they are the
            whole run, and `eval_every` counts updates.
        info_keys: these entries of each step's `info` are stored, and come back in `batch.extras`.
        life_key: when this `info` entry falls, the return ends but the logged episode goes on.
        background: a copy of the agent collects the next round during this one's updates. Not exactly repeatable.
        actors: collect in this many Ray actors for each rank, which share its `num_envs` evenly. Each step then has
            the extra `policy_version`. Needs the `ray` extra.
        ray: where the actors run, and how late or faulty they may be.
        save_buffer: False leaves the buffer out of checkpoints; a resume then warms up again.
        groups: the agents that share a policy, by name; default: all. With several, each has a copy of `buffer` and of
            the estimators, and observations, actions and batches are dicts by group.
        global_state: each agent's observation becomes `{"obs": ..., "state": ...}`, with the environment's `state()`.
        teams: a row is a step of a whole group: `{"obs": [agents, ...], "present": [agents]}`, with the summed reward.
        sides: the agents that win or lose together, by name. Default: each of several groups, or else each agent.
        self_play: also train against earlier weights. Without it, the current weights play every agent.
        eval_opponent: `"random"`, or an agent that plays all sides but one in evaluation, which then logs a win rate.
        compile: `auto` replays acting, recording, drawing and updating as CUDA graphs, wherever the results equal those
            of False. True also fuses the draw with `torch.compile`.

    Attributes:
        graphs: the CUDA graphs of the latest fit. Their `status` says what was captured.
    """

    def __init__(
        self,
        env: EnvSource | None,
        buffer: Buffer,
        estimator: Estimator | None = None,
        *,
        draws: Draw | Mapping[str, Draw] | None = None,
        total_steps: int,
        num_envs: int | None = None,
        batch_size: int | None = None,
        collect_steps: int | None = None,
        updates: int | None = None,
        passes: int | None = None,
        warmup_steps: int = 0,
        seed: int = 0,
        eval_every: int = 0,
        eval_episodes: int = 20,
        eval_env: EnvSource | None = None,
        eval_max_steps: int = evaluation.MAX_EPISODE_STEPS,
        eval_explore: bool = False,
        offline_updates: int = 0,
        info_keys: Sequence[str] = (),
        life_key: str | None = None,
        background: bool = False,
        actors: int = 0,
        ray: RayOptions | None = None,
        save_buffer: bool = True,
        groups: Names | None = None,
        global_state: bool = False,
        teams: bool = False,
        sides: Names | None = None,
        self_play: SelfPlay | None = None,
        eval_opponent: L.LightningModule | Literal["random"] | None = None,
        compile: bool | str = "auto",
    ) -> None:
        self._stage = contextlib.ExitStack()  # Undoes the changes made for one call of the Trainer.
        super().__init__()
        if draws is None:
            pairing.check_estimator(buffer, estimator)
        elif batch_size is not None:
            raise SettingError("batch_size has no effect beside draws: give each Draw its size")
        self.buffer = buffer
        self.draws = ReadOnlyMapping(draws) if isinstance(draws, Mapping) else draws
        self.background = switch("background", background)
        self.actors = count("actors", actors, 0, MAX_ACTORS)
        self.save_buffer = switch("save_buffer", save_buffer)
        self.compile = choice("compile", compile, ("auto", True, False))
        self.graphs: Graphs | None = None
        self.ranks = Ranks()
        self.held_out: HeldOut | None = None
        if eval_env is not None and eval_every == 0:
            eval_every = MAX_STEPS  # The last round always evaluates.
        if env is None:
            if total_steps:
                raise SettingError("total_steps needs an environment to take them in. With none, set total_steps=0")
            env = no_environment if eval_env is None else eval_env
            eval_env = None
        agent_groups = AgentGroups(groups, switch("global_state", global_state))
        self.recipe = _recipe(env, agent_groups)
        is_same_recipe = isinstance(env, EnvRecipe) and eval_env is env  # A function would build a second simulator.
        self.eval_recipe = self.recipe if eval_env is None or is_same_recipe else _recipe(eval_env, agent_groups)
        self.eval_episodes = count("eval_episodes", eval_episodes, 1, MAX_EVAL_EPISODES)
        self.eval_max_steps = count("eval_max_steps", eval_max_steps, 1, MAX_STEPS)
        self.eval_explore = switch("eval_explore", eval_explore)
        self.seed = count("seed", seed, 0)
        self.estimator = cast(Estimator, estimator)  # None only with `draws`.
        self.batch_size = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
        self.collect_steps = count("collect_steps", 1 if collect_steps is None else collect_steps, 1, MAX_COUNT)
        self._requested_envs = None if num_envs is None else _envs_in_one_process(num_envs, self.actors)
        self.num_envs = (self._requested_envs or (self.probe.num_envs if self.has_env else 1)) * (self.actors or 1)
        pairing.check_groups(buffer, self.num_envs, self.collect_steps, background, self.actors, life_key)
        averages = Averages()
        self._make_feed = partial(
            make_feed,
            ranks=self.ranks,
            updates=updates,
            passes=passes,
            averages=averages,
            upcoming_obs=self._upcoming_obs,
        )
        self._feed = self._feed_of((buffer, estimator, draws), self.num_envs)
        if collect_steps is None and buffer.kind == "rollout" and total_steps:
            raise SettingError(
                "RolloutBuffer needs collect_steps, the length of a rollout, since no return looks further ahead than "
                "that. A usual value is collect_steps=128"
            )
        self.batch_size = self._feed.batch_size
        self.passes = 1 if passes is None else int(passes)
        self.warmup_steps = count("warmup_steps", warmup_steps, 0, MAX_STEPS)
        if self.warmup_steps and buffer.on_policy:
            raise SettingError("warmup_steps has no effect on-policy: it needs buffer=nstep or buffer=sequence")
        if ray not in (None, RayOptions()) and not self.actors:
            raise SettingError("ray has no effect without actors: set actors=<number>")
        offline_updates = count("offline_updates", offline_updates, 0, MAX_STEPS)
        self._schedule = Schedule(
            total_steps=count("total_steps", total_steps, 0 if offline_updates else 1, MAX_STEPS),
            offline_updates=offline_updates,
            warmup_steps=self.warmup_steps,
            eval_every=count("eval_every", eval_every, 0, MAX_STEPS),
            collect_steps=self.collect_steps,
            batches_per_round=self._feed.most_batches_per_round,
            envs=self.num_envs,
        )
        estimators = self._feed.estimators.values()
        stream_keys = info_defaults(estimators)
        task = CollectorConfig(
            recipe=self.recipe,
            eval_recipe=self.eval_recipe,
            num_envs=self.num_envs,
            evaluates=bool(eval_every),
            eval_episodes=self.eval_episodes,
            eval_max_steps=self.eval_max_steps,
            eval_explore=self.eval_explore,
            info_keys=list(dict.fromkeys([*([info_keys] if isinstance(info_keys, str) else info_keys), *stream_keys])),
            life_key=life_key,
            stream_keys=stream_keys,
            reward_streams=RewardStreams(estimators),
            group_size=buffer.group_size,
            seed=self.seed,
            rank=_launcher_rank(),
            multi_agent_options=MultiAgentOptions(switch("teams", teams), sides, self_play, as_opponent(eval_opponent)),
        )
        gammas = [each.gamma for each in estimators if isinstance(each, _HasGamma)]
        gamma = next((each for each in gammas if isinstance(each, (SupportsFloat, Info))), 1.0)
        episodes = EpisodeStatistics(self.num_envs, gamma.key if isinstance(gamma, Info) else float(gamma), averages)
        self.metrics = Metrics(self._schedule, self.ranks, episodes, self._evaluation_metrics, self._publish)
        self._source = self._make_source(task, RayOptions() if ray is None else ray)
        self.rounds = Rounds(self._source, self._feed, self._schedule, self.metrics, self.seed)
        self._copy_stream: SideStream | None = None
        self._goals = GoalFunctions()
        self._evaluation: dict[str, float] = {}

    @classmethod
    def offline(
        cls,
        episodes: Episodes,
        draws: Draw | Mapping[str, Draw] | Estimator,
        *,
        updates: int,
        holdout: float = 0.0,
        info_keys: Sequence[str] = (),
        eval_env: EnvSource | None = None,
        buffer: Replay | None = None,
        spaces: Spaces | None = None,
        **options: Any,
    ) -> Self:
        """A run that learns from `episodes` alone. `add_dataset` describes them, `holdout`, `info_keys` and `spaces`.

        Args:
            draws: a `Draw`, or several by name; or an estimator, for batches of `batch_size`.
            updates: batches in the whole run.
            eval_env: where to play greedy episodes. Without one, the agent needs no `act`.
            buffer: an empty one, to choose the storage, the sampler or the kind of batch. The data sets its capacity.
            options: other arguments of the constructor, such as `seed`, and `eval_every`, which counts updates.
        """
        for name in _ONLY_FOR_COLLECTING:
            if options.get(name):
                raise SettingError(f"{name} has no effect offline, where no steps are collected: leave it out")
        options["draws" if isinstance(draws, (Draw, Mapping)) else "estimator"] = draws
        buffer = NStepBuffer() if buffer is None else buffer
        updates = count("updates", updates, 1, MAX_STEPS)
        data = cls(None, buffer, total_steps=0, offline_updates=updates, eval_env=eval_env, **options)
        data.add_dataset(episodes, holdout=holdout, info_keys=info_keys, spaces=spaces)
        return data

    def add_dataset(
        self,
        episodes: Episodes,
        *,
        share: float | None = 0.5,
        holdout: float = 0.0,
        info_keys: Sequence[str] = (),
        bonus: float = 0.0,
        spaces: Spaces | None = None,
    ) -> None:
        """Make `episodes` the replay buffer's demonstrations. Checkpoints hold only their digest. Call it once.

        Args:
            episodes: a local Minari id or folder; an `.npz` or `.hdf5` file or a dict of D4RL's flat arrays; or any
                iterable of the episodes that `buffer.add_demonstrations` takes.
            share: the dataset's fraction of each batch, once there are live steps. None draws its steps like others.
            holdout: this fraction of the episodes goes to `validation_step`, and is never trained on.
            info_keys: these entries of each episode's `infos` become extras. So do the run's own.
            bonus: added to a dataset step's error before it becomes a priority.
            spaces: the observation and action space, for a run with no environment. Default: from the data.
        """
        if self.has_env and self._grouping is not None:
            self._grouping.check_demonstrations()
        if not isinstance(self._feed, ReplayFeed):
            raise SettingError("a dataset needs a replay buffer: buffer=nstep or buffer=sequence")
        if spaces is not None and self.has_env:
            raise SettingError("spaces is for a run with no environment: this one has its environment's")
        task = self._source.task
        keys = [*([info_keys] if isinstance(info_keys, str) else info_keys), *task.info_keys]
        is_legacy = self.recipe.legacy_defaults  # Such a run took a dataset with other bounds, or without its keys.
        defaults: dict[str, float | None] = dict.fromkeys(task.info_keys if is_legacy else (), 0.0)
        defaults |= info_defaults(self._feed.estimators.values(), no_discount=None)
        dataset = Dataset(episodes, holdout, keys, self.buffer.directory, defaults)
        if is_legacy and self.has_env:
            dataset.training.spaces = dataset.held_out.spaces = []
        if not self.has_env:
            self.probe = Probe(1, *(spaces or dataset.spaces))
        self.held_out = dataset.add_to(self._feed, self._schedule, self._spaces, share, bonus)

    @property
    def has_env(self) -> bool:
        """Whether there is an environment, if only for evaluation."""
        return self.recipe.source is not no_environment

    @property
    def observation_space(self) -> Space:
        """The observation space of one environment, or of one of its agents. With several groups, a Dict by group."""
        return self.probe.observation_space if self._grouping is None else self._grouping.observation_space

    @property
    def action_space(self) -> Space:
        """The action space of one environment, or of one of its agents. With several groups, a Dict by group."""
        return self.probe.action_space if self._grouping is None else self._grouping.action_space

    @property
    def buffers(self) -> dict[str, Buffer]:
        """Each group's buffer, by group name. The first is `buffer`. Empty for an environment of one agent."""
        feeds = {} if self._grouping is None else self._grouping.feeds.feeds
        return {name: feed.buffer for name, feed in feeds.items()}

    @property
    def env_steps(self) -> int:
        """Environment steps so far, over all environments and ranks."""
        return cast(int, depends_on(partial(getattr, self._schedule, "env_steps")))

    @property
    def updates_done(self) -> int:
        """Batches learned from, on this rank. Unlike `global_step`, it does not count optimizers."""
        return cast(int, depends_on(partial(getattr, self._schedule, "updates_done")))

    @property
    def progress(self) -> float:
        """From 0 at the run's start to 1 at its end."""
        return cast(float, depends_on(partial(getattr, self._schedule, "progress")))

    @property
    def warming_up(self) -> bool:
        """Whether the first `warmup_steps` are still being taken."""
        return cast(bool, depends_on(partial(getattr, self._schedule, "warming_up")))

    @property
    def agent(self) -> L.LightningModule:
        """The module that the Trainer runs."""
        return self._require_trainer().lightning_module

    def log_scalars(self, **scalars: float | torch.Tensor) -> None:
        """Log numbers as `train/<name>`, like those that `training_step` returns, from any hook of the agent."""
        self.metrics.averages.observe(scalars)

    def call_envs(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the method `name` of each of this rank's training environments, as a curriculum does.

        Evaluation's environments are left alone. Checkpoints record the call, and a resume repeats it.

        Args:
            *args: numbers, strings, arrays or tensors, or lists, tuples and dicts of them.
            **kwargs: likewise.

        Returns:
            Each environment's result, or the one result of a batched simulator. Before a fit, no environments
            exist, so the list is empty: the call is made as soon as they are built. After the run, it is refused.
        """
        if self.actors or not self._schedule.total_steps:
            raise SettingError("call_envs needs training environments in this rank: set actors=0, and total_steps")
        if self._schedule.finished and self.trainer is not None and self.trainer.state.stopped:
            raise SettingError("the environments are closed after the run's end: use call_envs from a hook")
        refuse("it calls call_envs")
        return self._source.call_envs(EnvCall.queued(name, args, kwargs))

    def check(self, agent: L.LightningModule) -> None:
        """Refuse an agent that cannot work with this buffer and estimator, before any step is taken."""
        policy = ModulePolicy(agent)
        if self.buffer.group_size and (self._grouping is not None or not self.probe.is_single):
            raise SettingError(
                "buffer.group_size needs environments of one agent that can be reset one by one: have env return a "
                "single gymnasium.Env, not a vector environment or a simulator"
            )
        if self._grouping is None:
            refusal = pairing.agent_refusal(policy, self.buffer, self.has_env, self.draws)
            pairing.refuse(refusal or self._feed.refusal(policy, self.background))
        else:
            self._grouping.check(policy, self.draws, self.background)
        if isinstance(self.buffer, Replay) and self.buffer.demos:
            offline.check_demonstrations(self.buffer, *self._spaces)
            offline.check_stream_keys(self.buffer, self._source.task.stream_keys)
        elif self._schedule.offline_updates:
            raise SettingError("offline_updates needs a replay buffer with demonstrations: set demos.dataset")
        if self._grouping is None and not self.env_steps:  # Later, the buffer holds this run's own steps.
            self.buffer.expect_limits(spaces.limits(*self._spaces, self._source.task.stream_keys))

    def evaluate(self, agent: L.LightningModule, final: bool = False) -> float:
        """Play `eval_episodes` episodes, split over the ranks, and return their mean return. All ranks must call.

        `final` uses other seeds than the periodic evaluations, which were used to choose the best weights.
        """
        rank = self.ranks.rank
        purpose = seeds.FINAL_EVALUATION if final else seeds.EVALUATION
        env_seeds = partial(seeds.for_envs, seed=self.seed, rank=rank, purpose=purpose, env_steps=self._schedule.clock)
        share = len(range(rank, self.eval_episodes, self.ranks.count))
        before = sum(len(range(other, self.eval_episodes, self.ranks.count)) for other in range(rank))
        self._update_task(
            eval_max_steps=self.eval_max_steps,
            multi_agent_options=replace(self._source.task.multi_agent_options, first_side=before),
        )
        running = self.rounds.policy  # Its graphs are already captured.
        policy = running if running is not None and running.module is agent else ModulePolicy(agent)
        played = self._source.evaluate(policy, share, env_seeds)
        self._evaluation = evaluation.summary([part for parts in self.ranks.gather(played) for part in parts])
        return self._evaluation["return"]

    @property
    def trainer(self) -> L.Trainer | None:
        """The Trainer, which sets this attribute at the start of `fit`, `validate`, `test` and `predict`."""
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: L.Trainer | None) -> None:
        self._trainer = trainer
        self._stage.close()
        if trainer is not None:
            self._stage.enter_context(trainer_settings.no_default_epoch_limit(trainer))
            if self.held_out is not None:
                self._stage.enter_context(validation.held_out_loop(trainer, self, self._held_out_batches))
            self._stage.enter_context(validation.idle_loop(trainer, self))

    def setup(self, stage: str) -> None:
        """Connect the ranks, and add this package's callbacks to the Trainer."""
        trainer = self.trainer
        if trainer is None:
            return
        self._check_what_is_loaded(trainer)
        if stage == "predict":
            return
        self.ranks.join(trainer.global_rank, trainer.world_size, internals.ddp_timeout(trainer))
        self._update_task(seed=self.seed, rank=trainer.global_rank, cores=usable_cores(self.ranks.gather))
        if trainer.strategy.root_device.type != "cpu":
            self._stage.enter_context(placement.using_devices(trainer.device_ids))
        self._schedule.envs = self.num_envs * trainer.world_size
        self._stage.enter_context(loggers.one_axis(trainer, self._schedule))
        callbacks: list[L.Callback] = trainer.callbacks  # type: ignore[attr-defined]
        ours = FitHooks, LastFitHooks, validation.EvaluationHooks
        others = [other for other in callbacks if not isinstance(other, ours)]
        if stage == "fit":
            callbacks[:] = [FitHooks(self.rounds), *others, LastFitHooks(trainer.max_steps)]
            self._set_up_fit(trainer)
        else:
            callbacks[:] = [validation.EvaluationHooks(self._evaluation_metrics), *others]

    def train_dataloader(self) -> Loader:
        """An iterable of batches. It collects a new round whenever the last round's batches are used up."""
        return Loader(self.rounds, self._require_trainer)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Copy a batch on a side stream, so that the copy overlaps queued updates. Lightning moves other batches."""
        if isinstance(batch, dict) and (isinstance(self.draws, Mapping) or len(self.buffers) > 1):
            return {name: self.transfer_batch_to_device(each, device, dataloader_idx) for name, each in batch.items()}
        if not isinstance(batch, (Transitions, Samples, Sequences)):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        if batch.returns.device == device:
            return batch
        if not batch.returns.is_cpu:
            return batch.to(device)
        if self._copy_stream is None:
            self._copy_stream = SideStream(device)
        with self._copy_stream.entered():
            moved = batch.to(device)
        self._copy_stream.lead_caller(moved)
        return moved

    def teardown(self, stage: str) -> None:
        """Close the environments."""
        self._copy_stream = None
        with self._stage:
            self.rounds.close()

    def on_exception(self, exception: BaseException) -> None:
        """Close the environments, since Lightning then skips `teardown`."""
        with contextlib.suppress(Exception):  # A dead worker's second error must not hide the first.
            self.teardown("fit")

    def state_dict(self) -> State:
        """Everything that a resume needs, from all ranks, as tensors and plain values. All ranks must call."""
        device = self._require_trainer().strategy.root_device  # After a fit, Lightning has moved the agent to the CPU.
        own = self.rounds.state_dict(device, self.save_buffer)
        ranks = self.ranks.gather_states(own, Path(self._require_trainer().default_root_dir))
        versions = {VERSION_KEY: FORMAT_VERSION, format2.LEGACY_DEFAULTS: self.recipe.legacy_defaults}
        return {**versions, ORIGIN_KEY: self._origin(), "settings": self._settings(), "ranks": ranks}

    def load_state_dict(self, state_dict: State) -> None:
        """Resume from a state of any format. `validate` and `test` take only the weights from their `ckpt_path`."""
        if self.trainer is not None and (self.trainer.validating or self.trainer.testing or self.trainer.predicting):
            checkpoint.check_spaces(state_dict, self._spaces)
            return
        self.check_state(state_dict)
        if format2.has_legacy_defaults(state_dict):  # In place, because a probed simulator is tied to its recipe.
            self.recipe.legacy_defaults = self.eval_recipe.legacy_defaults = True
        state_dict = format1.upgrade_run(state_dict, self.warmup_steps)
        state_dict = offline.unbound(state_dict, self._schedule, self.metrics.episodes.state_dict())
        if self.trainer is not None and self.trainer.ckpt_path:
            for buffer in self.buffers.values() or [self.buffer]:
                buffer.resumed_from = checkpoint.local_file(self.trainer.ckpt_path)
        self.rounds.load_state_dict(state_dict["ranks"][self.ranks.rank])
        self._match_policy_versions()

    def check_state(self, state: State, ranks: int | None = None) -> None:
        """Refuse a state from a later release, or from a run with other spaces, settings or number of `ranks`."""
        check_version(state[VERSION_KEY])
        checkpoint.check_spaces(state, self._spaces)
        check_same(offline.tied_settings(state), {"background": self.background, **self._settings(ranks)})

    @property
    def _spaces(self) -> Spaces:
        return self.observation_space, self.action_space

    def _change(self, name: str, value: Any) -> Any:
        """Check and apply a new value for one of `_CHANGEABLE`, and return the value to store."""
        if name == "save_buffer":
            return switch(name, value)
        if name in ("eval_episodes", "eval_max_steps"):
            return count(name, value, 1, MAX_EVAL_EPISODES if name == "eval_episodes" else MAX_STEPS)
        if name == "batch_size" and self.buffer.on_policy:
            raise SettingError("batch_size sets an on-policy run's number of updates, so it cannot change once built")
        if name == "estimator":
            pairing.check_estimator(self.buffer, value)
            if missing := info_defaults([value]).keys() - set(self._source.task.info_keys):
                raise SettingError(f"the new estimator reads info[{min(missing)!r}], which is not in info_keys")
        setattr(self._feed, name, value)
        return getattr(self._feed, name)

    def _update_task(self, **changes: Any) -> None:
        has_eval_env = self.eval_recipe is not self.recipe
        own_spaces = self._spaces if has_eval_env else None  # First: finding the spaces may replace the task.
        self._source.task = replace(self._source.task, spaces=own_spaces, **changes)

    def _make_source(self, task: CollectorConfig, ray: RayOptions) -> Source:
        if not isinstance(ray, RayOptions):
            raise SettingError(f"ray must be RayOptions(...); got {ray!r}")
        if not self.actors:
            return (BackgroundSource if self.background else Source)(task, self.metrics.parts)
        if self.background:
            raise SettingError("background and actors exclude each other: actors collect during the updates anyway")
        learner = LearnerInfo(
            progress=self._schedule,
            original=partial(ModuleLearnerPolicy, progress=self._schedule),
            takes_lag=self._tolerates_lag,
            replays=not self.buffer.on_policy,
            updates_per_round=partial(getattr, self._feed, "batches_per_round"),
            frame_stack=self.buffer.frame_stack,
            averages=self.metrics.averages,
        )
        return RaySource(task, self.metrics.parts, self.actors, ray, learner)

    def _tolerates_lag(self, policy: Policy) -> bool:
        return self._feed.refusal(policy, lags=True) is None

    def _match_policy_versions(self) -> None:
        """Store `policy_version` if the buffer's earlier steps have it: the first step fixes the columns."""
        store = self.buffer.store
        held = store is not None and POLICY_VERSION in store.schema.columns.template
        self.rounds.stamps = held and not self.actors and not self.background
        if isinstance(self._source, RaySource):
            self._source.stamps = held or store is None

    def _set_up_fit(self, trainer: L.Trainer) -> None:
        trainer_settings.check(trainer)
        self.check(self.agent)
        self._schedule.dev_run = bool(trainer.fast_dev_run)  # type: ignore[attr-defined]
        self._attach_buffers(trainer)
        self._attach_episode_hooks(trainer)
        self._match_policy_versions()
        self._stage.enter_context(self._goals.attached(self.buffer, self.recipe, self.observation_space))
        self._stage.enter_context(trainer_settings.dynamic_counters())
        wait = self._source.wait if isinstance(self._source, BackgroundSource) else None
        self.graphs = Graphs(trainer.strategy.root_device, bool(self.compile), self.compile is True, wait)
        self._stage.enter_context(self.graphs.active())
        if self.graphs.are_available:
            self._stage.enter_context(captured_updates(trainer, self.graphs))
        self._stage.callback(internals.set_max_steps, trainer, trainer.max_steps)
        trainer_settings.announce_length(trainer, self._schedule)

    def _attach_episode_hooks(self, trainer: L.Trainer) -> None:
        # The members of `Groups` are submodules.
        agents = [module for module in self.agent.modules() if isinstance(module, L.LightningModule)]
        owners: list[Any] = [*agents, *trainer.callbacks]  # type: ignore[attr-defined]
        hooks = [owner.on_episodes for owner in owners if callable(getattr(owner, "on_episodes", None))]
        self.rounds.episode_hooks = EpisodeHooks(hooks, self._source.task.info_keys) if hooks else None
        self._update_task(keeps_last_info=bool(hooks) and not self.actors and self._grouping is None)

    def _attach_buffers(self, trainer: L.Trainer) -> None:
        folder = Path(self.ranks.gather(trainer.default_root_dir)[0])
        for number, buffer in enumerate(self.buffers.values() or [self.buffer]):
            key = (number,) if number else ()
            seed = seeds.derive(self.seed if buffer.seed is None else buffer.seed, self.ranks.rank, seeds.BUFFER, *key)
            keeps_seed = self.updates_done or (buffer.seed is not None and self.ranks.rank == number == 0)
            buffer.attach(None if keeps_seed else seed, folder / "buffer", trainer.strategy.root_device)

    def _check_what_is_loaded(self, trainer: L.Trainer) -> None:
        """Have this call's `ckpt_path` checked before Lightning loads the weights, whose error names no setting."""
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        if isinstance(checkpoint_io := trainer.strategy.checkpoint_io, AtomicCheckpointIO):
            checkpoint_io.after_load = self._check_loaded
            self._stage.callback(setattr, checkpoint_io, "after_load", None)

    def _check_loaded(self, loaded: State) -> None:
        checkpoint.check_spaces(loaded, self._spaces)
        if self._require_trainer().state.fn == TrainerFn.FITTING:
            self.check_state(checkpoint.find_state(loaded))

    def _origin(self) -> State:
        """What `load_agent`, `rl-data eval` and `export` need to know about a run that has no config."""
        recipe = self.eval_recipe
        is_plain_id = not (recipe.kwargs or recipe.wrappers or recipe.vector == "native")
        return {
            **checkpoint.pack_spaces(self._spaces),
            "agent": f"{type(self.agent).__module__}.{type(self.agent).__qualname__}",
            "progress": progress_of(self._schedule),
            "has_env": self.has_env,
            "env_id": recipe.name if is_plain_id else None,
            "eval_max_steps": self.eval_max_steps,
            "eval_explore": self.eval_explore,
            "groups": _as_text(recipe.agent_groups.groups),
            "global_state": recipe.agent_groups.global_state,
            "teams": self._source.task.multi_agent_options.teams,
            "sides": _as_text(self._source.task.multi_agent_options.sides),
        }

    def _settings(self, ranks: int | None = None) -> dict[str, object]:
        return {
            "env.id": self.recipe.name,
            **({} if self._grouping is None else self._grouping.settings()),
            "the observation space": spaces.describe(self.observation_space),
            "the action space": spaces.describe(self.action_space),
            "num_envs": self.num_envs,
            "the number of ranks (trainer.devices)": ranks or self.ranks.count,
            **self._feed.settings(),
            **({"background": self.background} if self.actors or self.rounds.stamps else {}),
        }

    def _evaluation_metrics(self, final: bool = False) -> dict[str, float]:
        """The metrics of one evaluation. It calls `evaluate`, which a subclass may override."""
        if not self.has_env and type(self).evaluate is RLDataModule.evaluate:
            if final or (self.held_out is None and self._require_trainer().state.fn != TrainerFn.FITTING):
                no_environment()
            return {}
        self._evaluation = {}
        mean = self.evaluate(self.agent, final=True) if final else self.evaluate(self.agent)
        return {**self._evaluation, "return": mean}

    def _held_out_batches(self) -> HeldOutBatches:
        assert self.held_out is not None and isinstance(self._feed, ReplayFeed)
        trainer = self._require_trainer()
        self.held_out.buffer.attach(None, Path(trainer.default_root_dir, "buffer"), trainer.strategy.root_device)
        return HeldOutBatches(self.held_out.buffer, self._feed, ModulePolicy(self.agent), self._schedule)

    def _publish(self, report: dict[str, float]) -> None:
        loggers.publish(self._require_trainer(), report, self._schedule.clock)

    def _require_trainer(self) -> L.Trainer:
        if self.trainer is None:
            raise SettingError("RLDataModule needs an agent: pass it to Trainer.fit(agent, datamodule=...)")
        return self.trainer

    @cached_property
    def probe(self) -> Probe:
        """What `env` returns. It is built once to find that out."""
        rank = _launcher_rank()
        return self.recipe.probe(self._requested_envs, seeds.derive(self.seed, rank, seeds.FACTORY), rank)

    @cached_property
    def _grouping(self) -> Grouping | None:
        """The groups of a multi-agent environment, known only once it is built. Their feeds replace `_feed`."""
        reports = self.probe.observation_space
        if not isinstance(reports, Reports):
            refuse_for_one_agent(self._source.task)
            return None
        if self.actors:
            raise SettingError("actors need an environment of one agent. For several, use env.vector=pool")
        parts = self.buffer, self.estimator, self.draws
        grouping = Grouping(reports, self._source.task, parts, self._feed_of)
        self._source.task = grouping.task
        self._feed = grouping.feeds.first
        self.rounds.feed = grouping.feeds
        self._schedule.batches_per_round = self._feed.most_batches_per_round
        return grouping

    def _upcoming_obs(self) -> Nest:
        return self._source.upcoming_obs()

    def _feed_of(self, parts: Parts, rows: int) -> Member:
        buffer, estimator, draws = parts
        return self._make_feed(
            buffer, estimator, draws=draws, batch_size=self.batch_size, num_envs=rows, collect_steps=self.collect_steps
        )


def _recipe(env: EnvSource, agent_groups: AgentGroups) -> EnvRecipe:
    """The run's own copy, since a resume may change it."""
    recipe = env if isinstance(env, EnvRecipe) else EnvRecipe(env)
    return replace(recipe, agent_groups=recipe.agent_groups if agent_groups == AgentGroups() else agent_groups)


def _as_text(names: Names | None) -> dict[str, list[str]] | None:
    return None if names is None else {name: list(map(str, agents)) for name, agents in names.items()}


def _launcher_rank() -> int:
    """The rank according to the launcher's environment variables, which is known before there is a Trainer."""
    return int(rank_zero_only.rank)  # type: ignore[attr-defined]


def _envs_in_one_process(num_envs: int, actors: int) -> int:
    each, left = divmod(count("num_envs", num_envs, 1, envs.MAX_ENVS), actors or 1)
    if left:
        raise SettingError(
            f"actors={actors} cannot share num_envs={num_envs} evenly. It counts the environments of all of a rank's "
            f"actors: set num_envs={(each + 1) * actors}, or another multiple"
        )
    return each
