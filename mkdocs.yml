site_name: gradx
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions:
  - tables
  - fenced_code
  # Mathematics between dollar signs, as on GitHub. MathJax sets it in the reader's browser.
  - pymdownx.arithmatex: {generic: true, inline_syntax: [dollar], block_syntax: [dollar]}
extra_javascript:
  - {path: "https://cdn.jsdelivr.net/npm/mathjax@3.2.2/es5/tex-chtml.js", defer: true}
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            heading_level: 3
            show_source: false
            show_bases: false
            merge_init_into_class: true
            filters: public
            # It cannot see that a stage is a dataclass. tests/test_help.py checks the arguments.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
nav:
  - Quick start: index.md
  - Coming from Optax or PyTorch: migrating.md
  - Training: training.md
  - Fit under jit, vmap and grad: transforming.md
  - Sweeps: sweeps.md
  - Guided search: search.md
  - Tuning any function: tune.md
  - NNX, Equinox and Linen models: models.md
  - Checkpoints: checkpoints.md
  - Minimising a function: minimize.md
  - The classic methods: classic-methods.md
  - Conventions: conventions.md
  - Choosing an optimizer: choosing.md
  - Float16, constraints and fine-tuning: wrappers.md
  - Losses and projections: losses.md
  - Privacy and microbatches: privacy.md
  - Plots: plots.md
  - On a GPU: gpu.md
  - Several devices: devices.md
  - Guarantees: guarantees.md
  - Writing your own: custom.md
  - Architecture: architecture.md
  - Reference:
      - api/optimizers.md
      - api/training.md
      - api/sweeps.md
      - api/minimize.md
      - api/steps.md
      - api/schedules.md
      - api/wrappers.md
      - api/losses.md
      - api/rules.md
      - api/conventions.md
      - api/plots.md
      - api/trees.md
      - api/custom.md
