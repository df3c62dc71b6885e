"""Serves only checkpoints and subclasses from version 0.1, whose agents used manual optimisation."""

import inspect

import lightning as L


def steps_within_training_step(kind: type) -> bool:
    """Whether a subclass's `training_step` counts on manual optimisation: it runs a backward pass, or calls ours."""
    steps = [inspect.unwrap(vars(base)["training_step"]) for base in kind.__mro__ if "training_step" in vars(base)]
    names = {name for step in steps if inspect.isfunction(step) for name in step.__code__.co_names}
    return bool(names & {"manual_backward", "backward", "training_step"})


def carry_over_steps(trainer: L.Trainer) -> None:
    """Keep `global_step` going: Lightning counts manual and automatic steps apart, and reads only one count."""
    loop = trainer.fit_loop.epoch_loop
    manual = loop.manual_optimization.optim_step_progress
    automatic = loop.automatic_optimization.optim_progress.optimizer.step
    if manual.total.completed > automatic.total.completed:
        automatic.load_state_dict(manual.state_dict())
