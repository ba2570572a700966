site_name: interop
site_description: Share GPU memory between CuPy, Numba, PyTorch and JAX without copies or early reuse
site_dir: build/site
strict: true
theme:
  name: readthedocs
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - index.md
  - safety.md
  - converting.md
  - races.md
  - one-pool.md
  - ops.md
  - bridging.md
  - processes.md
  - buffers.md
  - cleanup.md
  - libraries.md
  - performance.md
  - api.md
  - maintaining.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false}
