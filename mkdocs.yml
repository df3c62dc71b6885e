site_name: rl_data
site_description: A PyTorch Lightning DataModule for on- and off-policy reinforcement learning
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            heading_level: 3
nav:
  - index.md
  - Getting started:
      - start/experiment.md
  - How-to guides:
      - how-to/simulators.md
      - how-to/multi-agent.md
      - how-to/observations.md
      - how-to/inspect.md
      - how-to/export.md
      - how-to/clusters.md
      - how-to/migration.md
      - how-to/draws.md
      - how-to/streams.md
      - how-to/demonstrations.md
      - how-to/datasets.md
  - Concepts:
      - concepts/returns.md
      - concepts/sequences.md
      - concepts/architecture.md
  - Reference:
      - reference/config.md
      - reference/environments.md
      - reference/metrics.md
      - reference/checkpoints.md
      - reference/devices.md
      - reference/agents.md
      - reference/algorithms.md
      - reference/buffers.md
      - reference/scores.md
      - reference/performance.md
      - reference/api/data.md
      - reference/api/returns.md
      - reference/api/agents.md
