"""The DataModule inside your own Hydra app.

python examples/own_app/app.py data.estimator.n=5
"""

import hydra
import lightning as L
from hydra.utils import instantiate
from omegaconf import DictConfig


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    L.seed_everything(config.data.seed)
    data = instantiate(config.data, _convert_="all")
    agent = instantiate(config.agent, data.observation_space, data.action_space, _convert_="all")
    trainer = instantiate(config.trainer)
    trainer.fit(agent, datamodule=data)
    print(f"Greedy return: {trainer.callback_metrics['eval/return']:.1f}")


if __name__ == "__main__":
    main()
