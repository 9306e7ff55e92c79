site_name: lightning_nanwatch
site_description: Lightning callbacks that name the rank, sample and line behind a multi-GPU NaN, divergence or hang.
strict: true
theme:
  name: readthedocs
  highlightjs: false
extra_css: [api.css]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            docstring_section_style: list
nav:
  - Overview: index.md
  - Using it:
      - Symptoms: symptoms.md
      - Promises: promises.md
      - Callbacks: callbacks.md
      - Your logger: loggers.md
      - No code change: no-code-change.md
      - Your own loop: own-loop.md
      - Incidents: incidents.md
      - Diagnosis: diagnosis.md
      - Divergence: divergence.md
      - Hangs: hangs.md
      - Silent faults: silent-faults.md
      - Dashboards: dashboards.md
      - Report: report.md
      - Parity: parity.md
      - Doctor: doctor.md
      - Synced BatchNorm: sync-batchnorm.md
      - Launching: launching.md
  - Reference:
      - API: api.md
      - Set-ups: setups.md
      - Limits: limits.md
      - Cost: cost.md
      - Architecture: architecture.md
