"""The pool with an agent on the simulated device."""

import simulated_checks


def pixels_go_up_as_bytes_in_one_pinned_copy():
    import simulated_device as sim
    import torch
    from pool_toys import Random
    from toys import Probe, fit

    from rl_data import NStep, NStepBuffer, RLDataModule
    from rl_data.collect.envs import EnvRecipe

    uploads, waits = [], []

    class Watcher(Probe):
        def act(self, obs, state, explore):
            assert obs["screen"].dtype == torch.uint8 and not obs["screen"].is_cpu
            uploads.append(sum(count for (kind, _), count in sim.events.items() if kind == "upload"))
            waits.append(sum(count for (kind, _), count in sim.events.items() if kind == "wait"))
            return obs["parts"][0] % 3

        def value(self, obs, state):
            return obs["parts"][1].float()

    recipe = EnvRecipe(Random, vector="pool", workers=2)
    data = RLDataModule(recipe, NStepBuffer(100), NStep(1, 0.9), total_steps=40, num_envs=4, collect_steps=10)
    fit(Watcher(), data, **sim.trainer_options())
    # A copy that is not pinned counts as a wait. The one wait of a step is for its actions.
    assert torch.tensor(uploads).diff().tolist() == torch.tensor(waits).diff().tolist() == [1] * 9


CHECKS = {"one-copy": pixels_go_up_as_bytes_in_one_pinned_copy}

if __name__ == "__main__":
    simulated_checks.main(CHECKS)
else:
    test_on_the_simulated_device = simulated_checks.as_test(__file__, CHECKS)
