"""Checkpoints of agents that stepped their optimizer by hand, and now leave that to Lightning."""

from rl_data.protocols import State


def carry_over(checkpoint: State) -> None:
    """Keep `global_step` going: Lightning counts manual and automatic steps apart, and reads only one count."""
    loop = checkpoint.get("loops", {}).get("fit_loop")
    if loop is None:
        return
    manual = loop["epoch_loop.manual_optimization.optim_step_progress"]
    automatic = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]
    if manual["total"]["completed"] > automatic["step"]["total"]["completed"]:
        automatic["step"] = manual
