"""A user's script, for `test_ray.py`: its agent and its environment's id exist only in `__main__`."""

import json
import os
import subprocess
import warnings

import gymnasium as gym
import lightning as L
import psutil
import pytest
import ray  # noqa: F401  Imported early, it has already read how to choose its address.
from actor_toys import Diary, VersionedAgent, check_replay
from toys import fit

from rl_data import NStep, NStepBuffer, RayOptions, RLDataModule, SettingError


class Mine(VersionedAgent):
    pass


class Watch(L.Callback):
    """Stops once both actors work again after both faults."""

    def on_train_batch_end(self, trainer, agent, outputs, batch, batch_idx):
        held = trainer.datamodule.buffer.store.index.held
        faults = sum("It is replaced" in str(each.message) for each in told)
        if faults < 2:
            self.then = held
        elif (held > self.then + 8).all():
            self.listening = subprocess.check_output(["ss", "-Hltn"], text=True)
            trainer.should_stop = True


if __name__ == "__main__":
    faults = {10: "die", 50: "hang"}
    gym.register("Mine-v0", lambda: Diary(os.getcwd(), faults, seconds=0.02))
    settings = {"total_steps": 10**6, "num_envs": 2, "collect_steps": 4, "eval_every": 64, "eval_episodes": 2}
    for address, message in {"127.0.0.1": "must be host:port", "127.0.0.1:6379": "cannot be joined"}.items():
        data = RLDataModule("Mine-v0", NStepBuffer(), NStep(3, 0.5), **settings, actors=2, ray=RayOptions(address))
        with pytest.raises(SettingError, match=message):
            fit(Mine(), data)
    options = RayOptions(timeout=5, evaluate=True, max_lag=10**6)
    data = RLDataModule("Mine-v0", NStepBuffer(10**6), NStep(3, 0.5), **settings, actors=2, ray=options)
    watch = Watch()
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        fit(Mine(), data, callbacks=[watch])
    found = {
        "told": [str(each.message) for each in told],
        "short": check_replay(data.buffer)[1],
        "steps": [len(data.buffer), data.env_steps],
        "evaluated": data.metrics.latest["eval/length"],
        "listening": [line.split()[3] for line in watch.listening.splitlines()],
        "children": [child.name() for child in psutil.Process().children(recursive=True)],
    }
    print(json.dumps(found))
