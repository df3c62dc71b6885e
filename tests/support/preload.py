"""What the fork server of `commands` imports."""

import matplotlib.figure  # noqa: F401
import torch._dynamo  # noqa: F401

import rl_data.agents
import rl_data.cli.run

rl_data.NStepBuffer(1).add([0], [0], [0], [0], [0], [0])  # Starts numba.
