# The manual as a site. CONTRIBUTING.md says how to build it.
site_name: Roundel
site_description: An allreduce runtime for data-parallel training
site_dir: build/site
use_directory_urls: false # so that the pages also open straight from the disk
exclude_docs: "*.dot"
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, bindings/roundel]

nav:
  - Getting started:
      - Overview: index.md
      - install.md
      - tutorial.md
      - existing-scripts.md
      - horovod.md
  - Guides:
      - Training:
          - prepare.md
          - training.md
          - integrations.md
          - frameworks.md
          - gpu.md
      - Running:
          - launcher.md
          - clusters.md
          - recovery.md
          - sweep.md
      - Troubleshooting:
          - failures.md
          - report.md
          - gpu-check.md
  - Reference:
      - collectives.md
      - Python:
          - Overview: python/index.md
          - python/torch.md
          - python/elastic.md
          - python/numpy.md
          - python/keras.md
          - python/tensorflow.md
          - python/jax.md
      - cpp.md
      - settings.md
      - formats.md
      - glossary.md
      - CHANGELOG.md
  - Internals:
      - architecture.md
      - performance.md
      - CONTRIBUTING.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the pages then load nothing from other sites
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy]

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

hooks: [tools/manual/repository_pages.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [bindings]
          options:
            extensions: [tools/manual/public_names.py]
            allow_inspection: false # the source is enough, so the site needs no build
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            group_by_category: false
            show_labels: false
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            filters: ["!^_", "^__call__$"]
