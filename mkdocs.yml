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
  - Quick start: index.md
  - Guides:
      - A NaN: guides/nan.md
      - A divergence: guides/divergence.md
      - Stuck or dead: guides/hang.md
      - Worse on N devices: guides/worse-on-n-devices.md
      - FSDP and DeepSpeed: guides/fsdp-and-deepspeed.md
      - Symptoms: symptoms.md
  - Reference:
      - Callbacks and options: callbacks.md
      - Any script: any-script.md
      - Your own loop: own-loop.md
      - Commands: commands.md
      - Parity: parity.md
      - Incidents: incidents.md
      - Curves and loggers: curves.md
      - When each check reports: checks.md
      - Diagnosis and replay: diagnosis.md
      - API: api.md
      - Promises: promises.md
      - What the pack installs: footprint.md
      - Set-ups: setups.md
      - Limits: limits.md
      - Cost: cost.md
      - Architecture: architecture.md
