"""Once an environment has shown that it has several agents: their spaces, their feeds, and what is refused."""

from collections.abc import Callable
from dataclasses import replace

from rl_data.buffers.base import Buffer
from rl_data.buffers.replay import Replay
from rl_data.collect.envs.roster import Reports
from rl_data.collect.games.seating import Sides
from rl_data.collect.games.view import spaces_of, views_of
from rl_data.collect.task import Task
from rl_data.loop import pairing
from rl_data.loop.feeds.base import Draws
from rl_data.loop.feeds.followers import Member, copy_for_group
from rl_data.loop.feeds.groups import GroupFeeds
from rl_data.protocols import Actor
from rl_data.returns import Estimator
from rl_data.settings import SettingError

Parts = tuple[Buffer, Estimator | None, Draws | None]


class Grouping:
    """The groups of a run. The first has the user's own `parts`, and each other one a copy of them.

    Args:
        make_feed: from the parts, and the rows that a step gives at most, to a feed.

    Attributes:
        task: the given one, with environments that report each agent's own entries of `info`.
        observation_space, action_space: of one lane. With several groups, each is a Dict by group.
    """

    def __init__(self, reports: Reports, task: Task, parts: Parts, make_feed: Callable[[Parts, int], Member]) -> None:
        self.reports = reports
        self.rules = rules = task.rules
        buffer = parts[0]
        rules.check(reports)
        if task.life_key:
            raise SettingError("life_key needs an environment of one agent: have each agent terminate by itself")
        if isinstance(buffer, Replay) and buffer.hindsight is not None:
            raise SettingError("buffer.hindsight needs an environment of one agent")
        if len(buffer):
            self.check_demonstrations()
        views = views_of(reports, rules.teams)
        feeds: dict[str, Member] = {}
        for name, view in views.items():
            own = copy_for_group(parts, next(iter(feeds.values()))) if feeds else parts
            lanes = task.num_envs * view.width
            takes_turns = reports.in_turns and buffer.on_policy  # A round is planned by the steps that it will have.
            feeds[name] = make_feed(own, max(lanes // len(reports.agents), 1) if takes_turns else lanes)
            own[0].shares_state = reports.state is not None and view.width > 1 and not reports.in_turns
        self.feeds = GroupFeeds(feeds, {name: view.width for name, view in views.items()})
        self.observation_space, self.action_space = spaces_of(views)
        self.task = _asking_for_info(task)

    def check(self, actor: Actor, draws: Draws | None, background: bool) -> None:
        """Refuse an agent that cannot learn from each group's feed."""
        name = type(actor.module).__name__
        if background and self.reports.refuses_threads:
            raise SettingError(f"background cannot be used: {self.reports.refuses_threads}")
        if not actor.has("act"):
            raise SettingError(f"{name} has no act(obs, state, explore), which the collector needs")
        unserved = self.feeds.several and not actor.has("group")
        hint = f"With several groups, {name} needs group(name), which gives the module with that group's methods"
        if unserved and (actor.normalizers or actor.initial_state(1) is not None):
            raise SettingError(hint)
        for feed, member in self.feeds.members(actor):
            refusal = pairing.agent_refusal(member, feed.buffer, False, draws) or feed.refusal(member, background)
            if refusal and unserved:
                raise SettingError(f"{hint}: {refusal}")
            pairing.refuse(refusal)

    def check_demonstrations(self) -> None:
        """Refuse them, unless they can be those of one agent."""
        if len(self.reports.groups) > 1 or self.reports.state is not None:
            raise SettingError("demonstrations cannot be combined with several groups or with global_state")

    def settings(self) -> dict[str, object]:
        """What must match for a saved run to go on."""
        rules = self.rules
        sides = Sides(self.reports, rules.sides).of if rules.pool else {}
        return {
            "groups": {name: list(map(str, group.agents)) for name, group in self.reports.groups.items()},
            "teams": rules.teams,
            "self_play.pool": "above 0" if rules.pool else 0,
            "sides": {name: numbers.tolist() for name, numbers in sides.items()},
        }


def refuse_for_one_agent(task: Task) -> None:
    """Refuse the settings that only an environment of several agents has a use for."""
    lineup = task.recipe.lineup
    rules = task.rules
    given = {
        "groups": lineup.groups,
        "global_state": lineup.global_state,
        "teams": rules.teams,
        "sides": rules.sides,
        "self_play": rules.self_play,
        "an opponent": rules.opponent,
    }
    for name, value in given.items():
        if value:
            raise SettingError(f"{name} needs an environment of several agents, from PettingZoo or VMAS")


def _asking_for_info(task: Task) -> Task:
    if not task.info_keys:
        return task
    lineup = replace(task.recipe.lineup, info={key: task.stream_keys.get(key) for key in task.info_keys})
    recipe = replace(task.recipe, lineup=lineup)
    eval_recipe = recipe if task.eval_recipe is task.recipe else replace(task.eval_recipe, lineup=lineup)
    return replace(task, recipe=recipe, eval_recipe=eval_recipe)
