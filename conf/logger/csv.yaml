# metrics.csv is always written.
_target_: null
