site_name: layerkeep
site_description: Teach a trained PyTorch model new things while it keeps what it knew.
use_directory_urls: false # The built site also opens from disk.

theme:
  name: material
  font: false
  features:
    - navigation.sections
    - navigation.footer
    - content.code.copy

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            # The trainers' hooks and LoadedModel.network are not public.
            filters: ["!^_", "!^on_", "!^state_key$", "!^network$"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/language-model.md
      - tutorials/own-loop.md
      - tutorials/classifier.md
      - tutorials/repair.md
      - tutorials/research.md
  - Guides:
      - guides/keeper.md
      - guides/language-models.md
      - guides/other-models.md
      - guides/protect.md
      - guides/trainers.md
      - guides/devices.md
      - guides/audit.md
      - guides/repair.md
      - guides/learn.md
      - guides/shipping.md
      - guides/data.md
      - guides/starting-models.md
      - guides/model-folder.md
      - guides/profile.md
      - guides/sweeps.md
      - guides/pretrained.md
      - guides/limits.md
  - Reference:
      - reference/api.md
      - reference/cli.md
      - reference/recipes.md
      - reference/state-format.md
      - reference/folder-formats.md
      - reference/methods.md
      - reference/classifier.md
      - reference/research-methods.md
      - reference/theory.md
  - Results:
      - Overview: results/index.md
      - results/language-models.md
      - results/other-models.md
      - results/keeper.md
      - results/audit.md
      - results/repair.md
      - results/learn.md
      - results/methods.md
      - results/costs.md
      - results/paper.md
      - results/profiles.md
  - glossary.md
