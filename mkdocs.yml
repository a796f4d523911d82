site_name: optgrad
theme: readthedocs
nav:
  - A tour: index.md
  - Choosing: choosing.md
  - Today's optimizers: optimizers.md
  - Recipes: recipes.md
  - Transforms: transforms.md
  - Sweeps: sweeps.md
  - Longer runs: runs.md
  - Verdicts: verdicts.md
  - The benchmark: benchmark.md
  - Models: modules.md
  - Stores: stores.md
  - Newton: newton.md
  - Devices: devices.md
  - Coming from Optax: from-optax.md
  - API: api.md
  - Performance: performance.md
  - Gallery: gallery.md
  - Architecture: architecture.md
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
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
