site_name: widelimit
site_description: How far a neural network is from its infinite-width limit
use_directory_urls: false # The built pages open from disk.

theme:
  name: readthedocs
  highlightjs: false # Pygments colours the code as the pages are built.

extra_css: [style.css]

nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/pytorch.md
      - guides/initialization.md
      - guides/scaling.md
      - guides/kernels.md
      - guides/layers.md
      - guides/gradients.md
      - guides/neural-tangents.md
      - guides/distance.md
      - guides/after-data.md
      - guides/sampling.md
      - guides/predict.md
      - guides/tables.md
      - guides/long-runs.md
      - guides/pictures.md
  - Reference:
      - accuracy.md
      - paper.md
      - command.md
      - api.md
  - Appendix:
      - methods/index.md
      - methods/kernels.md
      - methods/bounds.md
      - methods/one-input.md
      - methods/marginals.md
      - methods/families.md
      - methods/bracket.md
      - methods/heat-path.md
      - methods/width.md
      - methods/finite-posterior.md
      - methods/training.md
      - methods/initialization.md
      - methods/scaling.md
      - methods/prediction.md
      - methods/sampling.md
      - methods/conversion.md
      - methods/modules.md
      - methods/tables.md
      - methods/running.md
      - methods/references.md
      - benchmarks.md
      - architecture.md

markdown_extensions:
  - l2m4m:LaTeX2MathMLExtension # Formulas become MathML, so the pages need no script and no network.
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: { warn_missing_types: false }
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

exclude_docs: draw_images.py
