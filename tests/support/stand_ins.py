"""Scripted batched simulators with the habits of each library, and the steps that they must give."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from reference import Step
from toys import Probe

from rl_data import nest

OBS = Dict({"policy": Box(0, np.inf, (3,))})
ACTION = Box(-9, 9, (1,))


def scripted_steps(lane, count, hidden=False, finite_horizon=False):
    """One lane's steps under `Player`. Episodes last 1 to 3 steps, and end by either flag or by both."""
    steps, episode, t = [], 0, 0
    while len(steps) < count:
        obs, following = np.array([lane, episode, t]), np.array([lane, episode, t + 1])
        ends, kind = t == (lane + episode) % 3, episode % 3
        terminated, truncated = ends and (kind != 1 or finite_horizon), ends and kind != 0
        reward = 10 * lane + (t + 1) + t / 4
        steps.append(Step(len(steps), obs, obs if ends and hidden else following, reward, terminated, truncated, t))
        episode, t = (episode + 1, 0) if ends else (episode, t + 1)
    return steps


class Player(Probe):
    """Its action is a quarter of the time in the episode, and its value is that time."""

    def act(self, obs, state, explore):
        return obs["policy"][:, 2:] / 4

    def value(self, obs, state):
        return obs["policy"][:, 2]


class Script:
    """The dynamics of all stand-ins. Like a real simulator, it returns tensors that the next call overwrites."""

    _built = _open = 0  # Private, or a pool would refuse every test module that imports this one.

    def __init__(self, num_envs=3, device="cpu"):
        Script._built += 1
        Script._open += 1
        self.num_envs = num_envs
        self.single_observation_space, self.single_action_space = OBS, ACTION
        self.observation_space, self.action_space = batch_space(OBS, num_envs), batch_space(ACTION, num_envs)
        self.state = torch.zeros(num_envs, 3, device=device)
        self.state[:, 0] = torch.arange(num_envs, device=device)
        self.reward = torch.zeros(num_envs, device=device)
        self.terminated, self.truncated = torch.zeros(2, num_envs, dtype=torch.bool, device=device)
        self.info = {"t": self.state[:, 2], "success": self.terminated.clone()}

    def reset(self, *, seed=None, options=None):
        self.state[:, 1:] = 0
        return {"policy": self.state}, self.info

    def move(self, action):
        assert action.shape == (self.num_envs, 1) and action.device == self.state.device
        lane, episode, t = self.state.unbind(1)
        ends = t >= (lane + episode) % 3
        t += 1
        self.reward.copy_(10 * lane + t + action[:, 0])
        self.terminated.copy_(ends & (episode % 3 != 1))
        self.truncated.copy_(ends & (episode % 3 != 0))
        self.info["success"].copy_(ends & (lane == 0))
        self.info["log"] = {"height": lane.mean(), "level": 7}
        return ends

    def restart(self, ended):
        self.state[:, 1] += ended
        self.state[:, 2].masked_fill_(ended, 0)

    def results(self):
        return {"policy": self.state}, self.reward, self.terminated, self.truncated, self.info

    def close(self):
        Script._open -= 1


class SameStep(Script, gym.Env):
    """Resets within the step that ends an episode. With `final_obs`, its info has the final observation."""

    def __init__(self, num_envs=3, device="cpu", final_obs=True):
        super().__init__(num_envs, device)
        self.final_obs = final_obs

    def step(self, action):
        ended = self.move(action)
        self.info["final_info"] = {"t": self.state[:, 2].clone()}
        if self.final_obs:
            self.info["final_obs"] = {"policy": self.state.masked_fill(~ended[:, None], torch.nan)}
        self.restart(ended)
        return self.results()


class AliasesFinalObs(SameStep):
    """Forgets to copy its last observation."""

    def step(self, action):
        *results, info = super().step(action)
        return *results, info | {"final_obs": {"policy": self.state[:]}}


class Saving(SameStep):
    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state.copy_(state["state"])


class OneInstance(SameStep):
    """A batched simulator of which only one may be open, as in Isaac Sim."""

    def __init__(self, num_envs=3):
        if Script._open:
            raise RuntimeError("Simulation context already exists")
        super().__init__(num_envs)


class OneInstanceUnbatched(gym.Wrapper):
    """An ordinary environment, of which only one may be open."""

    def __init__(self):
        OneInstance()
        super().__init__(gym.make("CartPole-v1"))

    def close(self):
        Script._open -= 1


class OnlyBatchedSpaces(SameStep):
    def __init__(self, num_envs=3):
        super().__init__(num_envs)
        del self.single_observation_space, self.single_action_space


class NeverResets(Script):
    """Resets only the environments of a `reset_mask`, when it is asked to."""

    def reset(self, *, seed=None, options=None):
        if options is None:
            return super().reset()
        self.restart(options["reset_mask"])
        self.reward.zero_()
        self.terminated.zero_()
        self.truncated.zero_()
        return {"policy": self.state}, self.info

    def step(self, action):
        self.move(action)
        return self.results()


class NextStep(Script, gym.Env):
    """Resets in the step after the one that ends an episode."""

    def reset(self, *, seed=None, options=None):
        self.ended = torch.zeros_like(self.terminated)
        return super().reset()

    def step(self, action):
        resetting = self.ended
        self.ended = self.move(action) & ~resetting
        self.restart(resetting)
        for result in (self.reward, self.terminated, self.truncated, self.info["success"]):
            result[resetting] = 0
        return self.results()


class InNumPy(SameStep):
    """Lists its last observations, as Gymnasium does."""

    def reset(self, *, seed=None, options=None):
        return nest.apply(np.asarray, super().reset())

    def step(self, action):
        result = nest.apply(np.asarray, super().step(torch.from_numpy(action)))
        rows = result[4]["final_obs"]["policy"]
        result[4]["final_obs"] = np.array([None if np.isnan(row[0]) else {"policy": row} for row in rows])
        return result


class TensorVector(Script, VectorEnv):
    autoreset_mode = AutoresetMode.SAME_STEP
    final_obs = True
    step = SameStep.step


class IsaacLab(Script, gym.Env):
    """Its `final_obs` comes only with an end, and then stays in the one `extras` dict."""

    def __init__(self, num_envs=3, **cfg):
        super().__init__(num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.cfg = SimpleNamespace(**{"is_finite_horizon": False, "compute_final_obs": False, **cfg})

    def reset(self, env_ids=None, *, seed=None, options=None):
        return super().reset()

    def step(self, action):
        ended = self.move(action)
        self.info["t"] = self.state[:, 2].clone()
        if ended.any() and self.cfg.compute_final_obs:
            self.info["final_obs"] = {"policy": self.state.clone()}
        self.restart(ended)
        return self.results()


class _DirectTask(IsaacLab):
    def _reset_envs_from_buffer(self):
        """Isaac Lab's own resets by ids."""


class IsaacLabByMask(_DirectTask):
    """A direct task that resets by mask, and so cannot give last observations."""

    def _reset_envs_from_buffer(self):
        assert not self.cfg.compute_final_obs

    def step(self, action):
        self._reset_envs_from_buffer()
        return super().step(action)


def _mjlab_space(name, **fields):
    return type(name, (SimpleNamespace,), {})(**fields)


class MjLab(Script):
    """No Gymnasium class, and no Gymnasium spaces. The log of finished episodes comes with their reset."""

    def __init__(self, num_envs=3, auto_reset=False):
        super().__init__(num_envs)
        self.cfg = SimpleNamespace(is_finite_horizon=False, auto_reset=auto_reset)
        group = _mjlab_space("Box", shape=(3,), low=-np.inf, high=np.inf, dtype="float32")
        self.single_observation_space = _mjlab_space("Dict", spaces={"policy": group})
        self.single_action_space = _mjlab_space("Box", shape=(1,), low=-np.inf, high=np.inf, dtype="float32")
        self.pending = torch.zeros(num_envs, dtype=torch.bool)

    def reset(self, *, seed=None, env_ids=None, options=None):
        if env_ids is None:
            self.pending[:] = False
            return super().reset()
        self.pending[env_ids] = False
        self.restart(torch.isin(torch.arange(self.num_envs), env_ids))
        self.info["log"] = {"level": 7}
        return {"policy": self.state}, self.info

    def step(self, action):
        assert not self.pending.any()
        ended = self.move(action)
        self.info["t"] = self.state[:, 2].clone()
        if self.cfg.auto_reset:
            self.restart(ended)
        else:
            self.pending = ended
            del self.info["log"]["level"]
        return self.results()


class ManiSkillTask(Script, gym.Env):
    """Known as ManiSkill's while `MANISKILL_MODULES` are in `sys.modules`."""

    def reset(self, *, seed=None, options=None):
        if options is None:
            return super().reset()
        self.restart(torch.isin(torch.arange(self.num_envs), options["env_idx"]))
        return {"policy": self.state}, {"t": self.state[:, 2], "success": torch.zeros_like(self.terminated)}

    def step(self, action):
        self.move(action)
        return self.results()


MANISKILL_MODULES = {"mani_skill.envs.sapien_env": SimpleNamespace(BaseEnv=ManiSkillTask)}


class ManiSkillVector(VectorEnv):
    """Declares the same-step mode whatever it does. Its final entries come only with an end."""

    def __init__(self, num_envs=3, auto_reset=True):
        self.task, self.num_envs, self.auto_reset = ManiSkillTask(num_envs), num_envs, auto_reset
        self.single_observation_space, self.single_action_space = OBS, ACTION
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.reset, self.close = self.task.reset, self.task.close

    @property
    def unwrapped(self):
        return self.task

    def step(self, action):
        obs, reward, terminated, truncated, info = self.task.step(action)
        ended = terminated | truncated
        if ended.any() and self.auto_reset:
            final = {"final_observation": nest.copy(obs), "final_info": nest.copy(info), "_final_info": ended}
            obs, info = self.reset(options={"env_idx": ended.nonzero().flatten()})
            info = {**info, **final, "log": final["final_info"]["log"]}
        return obs, reward, terminated, truncated, info
