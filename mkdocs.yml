site_name: fedalign
site_dir: site
strict: true
# The pages then also open straight from the disk.
use_directory_urls: false
theme:
  name: readthedocs
  # It would come from another host.
  highlightjs: false
markdown_extensions:
  - pymdownx.superfences
  # GitHub's anchors, so that a link works in both places.
  - toc:
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_source: false
            show_submodules: false
            show_root_toc_entry: false
extra_css: [site.css]
nav:
  - Start: index.md
  - tutorial.md
  - findings.md
  - Experiments:
      - python.md
      - compare.md
      - reports.md
      - metrics.md
      - fusion.md
      - export.md
  - Data and models:
      - data.md
      - tasks.md
      - text.md
      - pretrained.md
  - Federations:
      - methods.md
      - protocols.md
      - personalisation.md
      - privacy.md
      - uploads.md
      - continual.md
  - Your own code:
      - local-methods.md
      - extending.md
      - flower.md
  - Machines:
      - gpu.md
      - clusters.md
  - Reference:
      - config.md
      - api.md
      - run-folder.md
