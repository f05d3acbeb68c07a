site_name: tensorspan
site_dir: build/site
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - The bridge: [conversion.md, routes.md, datasets.md, scoring.md, features.md]
  - Jobs: [training.md, evaluation.md, recommending.md, files.md, etl.md, models.md, spark-ml.md, clusters.md, stores.md, determinism.md, step.md]
  - Reference: [api.md, glossary.md, coming-from.md, benchmarks.md, architecture.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/typing]
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            filters: ["!^_", "^__(call|getitem)__$"]
