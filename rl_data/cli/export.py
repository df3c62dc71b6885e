"""`rl-data export`: writes a checkpoint's policy as torch and ONNX files."""

import argparse
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

from gymnasium.spaces import Dict

from rl_data.cli.imports import use_working_folder
from rl_data.cli.saved import open_run
from rl_data.lightning.export import ONNX_MODULES, export_policy
from rl_data.lightning.policy import ModulePolicy
from rl_data.lightning.run.folder import folder_of
from rl_data.settings import SettingError, choice


def export_command(args: argparse.Namespace) -> None:
    """Write a run's greedy policy, and list the files' inputs."""
    use_working_folder(None if args.trust else args.run)
    run = open_run(args.run, ("agent",), args.trust, agent=args.agent, env=args.env)
    path, agent = run.saved.path, run.agent
    if run.spaces is None:
        raise SettingError(f"{path} holds no spaces: name its environment with --env")
    observation_space, action_space = run.spaces
    if isinstance(action_space, Dict) and isinstance(observation_space, Dict):
        group = choice("--group", args.group, list(action_space))
        agent = ModulePolicy(agent).group(group).module
        observation_space, action_space = observation_space[group], action_space[group]
    elif args.group:
        raise SettingError("--group is for a run with several groups of agents")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It would list torchvision's missing operators.
    warnings.simplefilter("ignore", FutureWarning)  # Torch warns about its own code.
    for file in args.files or _default_files(folder_of(path) or path.parent, args.group):
        inputs = export_policy(agent, file, observation_space, action_space, batch_size=args.batch_size)
        print(f"Wrote {file}, which acts as {path} does. It takes:")
        for name, example in inputs.items():
            shape = ", ".join(map(str, [args.batch_size or "batch", *example.shape[1:]]))
            print(f"  {name}: {example.numpy().dtype} [{shape}]")


def _default_files(folder: Path, group: str | None) -> list[Path]:
    stem = "policy" if group is None else f"policy-group-{quote(group, safe='')}"
    if all(map(find_spec, ONNX_MODULES)):
        return [folder / f"{stem}.pt2", folder / f"{stem}.onnx"]
    print('For ONNX too, install the onnx extra, from the checkout: pip install ".[onnx]"')
    return [folder / f"{stem}.pt2"]
