"""Serves only checkpoints of format 1, whose agents used manual optimisation."""

import lightning as L


def carry_over_steps(trainer: L.Trainer) -> None:
    """Keep `global_step` going: Lightning counts manual and automatic steps apart, and reads only one count."""
    loop = trainer.fit_loop.epoch_loop
    manual = loop.manual_optimization.optim_step_progress
    automatic = loop.automatic_optimization.optim_progress.optimizer.step
    if manual.total.completed > automatic.total.completed:
        automatic.load_state_dict(manual.state_dict())
