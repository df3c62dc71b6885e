"""Train an agent: `python train.py buffer=nstep gamma=0.99`. See `python train.py --help`."""

from rl_data.cli import main

if __name__ == "__main__":
    main()
