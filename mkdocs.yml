site_name: jaxplay
site_description: Fused attention and convolution for JAX
site_dir: build/site
strict: true
validation: { omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn }

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            show_overloads: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_", "!^tree_"]
            docstring_section_style: list

nav:
  - index.md
  - Guides:
      - guides/existing-model.md
      - guides/mixed-precision.md
      - guides/masks.md
      - guides/serving.md
      - guides/long-sequence.md
      - guides/slow-call.md
  - Topics:
      - attention.md
      - mods.md
      - serving.md
      - convolution.md
      - precision.md
      - backends.md
      - models.md
      - devices.md
      - deploying.md
      - porting.md
  - Before you choose:
      - performance.md
      - limits.md
      - comparison.md
  - Reference:
      - reference/attention.md
      - reference/mods.md
      - reference/convolution.md
      - reference/transformations.md
      - reference/precision.md
      - reference/backends.md
      - reference/adapters.md
  - Contributing:
      - architecture.md
      - testing.md
