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
  - Getting started: index.md
  - Using it:
      - Converting and prefetching: converting.md
      - Gradients between torch and JAX: bridging.md
      - Ownership and streams: ownership.md
      - Finding and ending races: checking.md
      - The checker in a project: checker-in-a-project.md
      - Races in released packages: found-races.md
      - Libraries: libraries.md
      - Views and copies: copies.md
      - Memory resources: resources.md
      - One pool: one-pool.md
      - Who holds memory: tracking.md
      - Cleanup: cleanup.md
      - For library authors: authors.md
      - Coming from RMM or cuda.core: migrating.md
  - Going further:
      - Growing a buffer: growth.md
      - Pickles: pickle.md
      - Sharing between processes: sharing.md
      - Dask: dask.md
  - Reference:
      - API: api.md
      - Machines and versions: machines.md
      - What it changes in other libraries: patches.md
      - Performance: performance.md
  - Maintaining it:
      - Contributing: contributing.md
      - Architecture: architecture.md
      - Testing: testing.md
hooks:
  - docs/api_hook.py
exclude_docs: |
  api_hook.py
  __pycache__
