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
  - Overview: index.md
  - Getting started:
      - start/first-run.md
      - start/own-environment.md
      - start/own-agent.md
      - start/experiment.md
  - How-to guides:
      - how-to/configure.md
      - how-to/environments.md
      - how-to/curricula.md
      - how-to/observations.md
      - how-to/simulators.md
      - how-to/multi-agent.md
      - how-to/agents.md
      - how-to/estimators.md
      - how-to/draws.md
      - how-to/streams.md
      - how-to/goals.md
      - how-to/language-models.md
      - how-to/datasets.md
      - how-to/resume.md
      - how-to/results.md
      - how-to/sweeps.md
      - how-to/gpu.md
      - how-to/clusters.md
      - how-to/migration.md
  - Concepts:
      - concepts/run.md
      - concepts/returns.md
      - concepts/storage.md
      - concepts/sequences.md
      - concepts/glossary.md
      - concepts/architecture.md
  - Reference:
      - reference/commands.md
      - reference/config.md
      - reference/metrics.md
      - reference/checkpoints.md
      - reference/environments.md
      - reference/simulators.md
      - reference/multi-agent.md
      - reference/agents.md
      - reference/algorithms.md
      - reference/estimators.md
      - reference/buffers.md
      - reference/devices.md
      - reference/actors.md
      - reference/performance.md
      - reference/scores.md
      - reference/api/data.md
      - reference/api/returns.md
      - reference/api/agents.md
