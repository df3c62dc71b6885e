"""`CollectorConfig`: which environments a `Source` builds, and what it reads from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rl_data.collect.envs import EnvRecipe, VectorEnvAdapter
from rl_data.collect.envs.agent_groups import Reports
from rl_data.collect.envs.group_adapter import GroupAdapter
from rl_data.collect.envs.info import SUCCESS_KEYS, Defaults
from rl_data.collect.multiagent.collector import MultiAgentOptions
from rl_data.collect.multiagent.view import spaces_of, views_of
from rl_data.collect.reward_streams import RewardStreams
from rl_data.collect.seeds import FACTORY, derive
from rl_data.collect.spaces import Spaces, require_same
from rl_data.settings import SettingError

# An entry of `info` with one of these names would collide with a field of the step or of the batch.
_OWN_FIELDS = ("action", "log_prob", "value", "weight", "state", "next_state", "returns", "span")


@dataclass(frozen=True)
class CollectorConfig:
    """The settings of collection and evaluation. `RLDataModule` describes the fields that are its arguments."""

    recipe: EnvRecipe
    eval_recipe: EnvRecipe  # If it is `recipe` itself, evaluation may borrow the training environments.
    num_envs: int
    evaluates: bool  # Whether there are evaluations during the fit.
    eval_episodes: int
    eval_max_steps: int
    info_keys: Sequence[str]
    life_key: str | None
    stream_keys: Defaults = field(default_factory=dict)  # Entries of `info` that evaluation needs too.
    reward_streams: RewardStreams | None = None
    seed: int = 0
    rank: int = 0
    multi_agent_options: MultiAgentOptions = field(default_factory=MultiAgentOptions)
    spaces: Spaces | None = None  # The training spaces. `eval_recipe` must have the same.
    eval_explore: bool = False
    cores: int | None = None  # This rank's or actor's share of the machine, for `env.vector=pool`.
    keeps_last_info: bool = False  # Whether `on_episodes` needs the whole `info` of each episode's last step.
    group_size: int | None = None  # See `EpisodeBuffer`. Evaluation has no groups.

    def __post_init__(self) -> None:
        for key in self.info_keys:
            if key in _OWN_FIELDS:
                raise SettingError(
                    f"info_keys names {key!r}, which would replace the batch's own {key}. Give that entry another "
                    "name, in the environment or in a wrapper"
                )

    def training_envs(self) -> VectorEnvAdapter:
        """Build the training environments, or take over those that `EnvRecipe.probe` built."""
        seed = derive(self.seed, self.rank, FACTORY)
        keys = self.info_keys, self.life_key, self.stream_keys
        arguments = self.recipe.on_cores(self.cores), self.num_envs, True, *keys, seed, self.rank, self.keeps_last_info
        return GroupAdapter(self.group_size, *arguments) if self.group_size else VectorEnvAdapter(*arguments)

    def evaluation_envs(self) -> VectorEnvAdapter:
        """Build the evaluation environments: no more of them than there are episodes to play."""
        seed = derive(self.seed, self.rank, FACTORY, 1)
        size = min(self.num_envs, self.eval_episodes)
        recipe = self.eval_recipe.on_cores(self.cores)
        envs = VectorEnvAdapter(
            recipe,
            size,
            for_training=False,
            info_keys=SUCCESS_KEYS,
            defaults=self.stream_keys,
            seed=seed,
            rank=self.rank,
        )
        if self.spaces is not None:
            try:
                advice = "Give it the wrappers of training, or a wrapper that declares the same spaces"
                names = "training", "the evaluation environment"
                require_same(self.spaces, agent_spaces(envs, self.multi_agent_options.teams), names, advice)
            except SettingError:
                envs.close()
                raise
        return envs


def agent_spaces(envs: VectorEnvAdapter, teams: bool) -> Spaces:
    """The spaces of one lane, as the agent meets them. With several groups, each is a Dict by group."""
    if isinstance(envs.observation_space, Reports):
        return spaces_of(views_of(envs.observation_space, teams))
    return envs.observation_space, envs.action_space
