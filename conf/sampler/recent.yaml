_target_: rl_data.Recent
window: 10_000  # the newest steps, over a rank's environments
