accelerator: auto  # a GPU if there is one
devices: 1
precision: 32-true
max_epochs: -1
