site_name: fla-zoo
site_description: Linear-attention kernels, layers and Hugging Face models
strict: true
use_directory_urls: false # so that the site also opens from a folder
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py] # adds the README, CONTRIBUTING.md and the API reference
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  navigation_depth: 3
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # only reads the source, so the build needs no torch
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - install.md
      - linear-attention.md
      - tutorial-run.md
      - tutorial-finetune.md
      - linearize.md
      - cli.md
      - glossary.md
  - Guides:
      - models.md
      - moe.md
      - patching.md
      - converting.md
      - training.md
      - distributed.md
      - generation.md
      - decoding.md
      - serving.md
      - server.md
      - evals.md
      - drop-in.md
  - Reference:
      - ops.md
      - attention.md
      - modules.md
      - performance.md
      - limits.md
  - Developing:
      - new-model.md
      - architecture.md
      - kernels.md
      - contributing.md
