"""`rl-data check`: checks the environment of a training command, and does not train."""

import sys

from rl_data.cli import arguments, config, imports

USAGE = """usage: rl-data check [--config-dir DIR] [key=value ...]

Steps the environment of a training command with random actions. Reports how it resets, reused arrays, observations
outside their space, NaN, and whether a resume will be exact. The exit code is 1 if there is a fault.

  rl-data check env.id=Pendulum-v1
  rl-data check experiment=ppo_atari total_steps=20_000

It takes 1,000 steps in each of 2 environments, unless num_envs or total_steps is typed."""


def check_command(argv: list[str]) -> None:
    """Print the report, and exit with 1 if it has a fault."""
    if {"-h", "--help"} & set(argv):
        print(USAGE)
        return
    command = arguments.read(argv)
    imports.use_working_folder()
    with arguments.composer(command.config_dir, command) as compose:
        settings = config.typed(config.to_plain(compose(command.overrides)))

    print("Checking the environment", flush=True)  # The imports that follow take seconds.
    from rl_data.cli.build import Builder
    from rl_data.collect.envs.check import NUM_ENVS, STEPS, check_env

    typed_keys = set(map(arguments.key_of, command.overrides))
    num_envs = settings.num_envs if "num_envs" in typed_keys and settings.num_envs else NUM_ENVS
    steps = max(settings.total_steps // num_envs, 1) if "total_steps" in typed_keys else STEPS
    info_keys = [*settings.env.info_keys, *([settings.env.life_key] if settings.env.life_key else [])]
    recipe = Builder(settings, typed_keys).env()
    report = check_env(recipe, num_envs=num_envs, steps=steps, seed=settings.seed, info_keys=info_keys)
    print(report)
    if not report.ok:
        sys.exit(1)
