"""The command line. Heavy imports wait until they are needed, so that help and typing errors are quick."""

import os
import sys

from rl_data.settings import RunError, SettingError


def main() -> None:
    """Run the command in `sys.argv`."""
    sys.path.append(os.getcwd())  # For a user's own `_target_`, as under `python train.py`.
    try:
        if sys.argv[1:2] == ["eval"]:
            from rl_data.cli.saved import eval_command

            eval_command(sys.argv[2:])
        elif sys.argv[1:2] == ["check"]:
            from rl_data.cli.check import check_command

            check_command(sys.argv[2:])
        elif sys.argv[1:2] == ["inspect"]:
            from rl_data.cli.inspect import inspect_command

            inspect_command(sys.argv[2:])
        elif sys.argv[1:2] == ["export"]:
            from rl_data.cli.export import export_command

            export_command(sys.argv[2:])
        elif sys.argv[1:2] == ["report"]:
            from rl_data.cli.report import report_command

            report_command(sys.argv[2:])
        else:
            from rl_data.cli.app import train_command

            train_command(sys.argv[1:])
    except (SettingError, RunError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
