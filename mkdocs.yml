site_name: tensorspan
site_dir: build/site
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - Convert and feed: [conversion.md, datasets.md, views.md, pytorch.md, features.md]
  - Train: [training.md, models.md, evaluation.md, spark-ml.md]
  - Serve and recommend: [serving.md, scoring.md, recommending.md]
  - Clusters: [clusters.md, stores.md, platforms.md]
  - Reference: [api.md, docstrings.md, config.md, files.md, glossary.md, coming-from.md]
  - How it works: [routes.md, etl.md, step.md, determinism.md, benchmarks.md, architecture.md]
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
