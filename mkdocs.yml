site_name: pyembed
site_description: Look up, search and train embeddings on a CPU
site_dir: build/site
exclude_docs: /results/
hooks: [tools/site_hooks.py]

# A broken link, a broken anchor or a page that `nav` lacks fails the build.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # or each page would fetch one from Google
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [site.css]

plugins:
  - search:
      separator: '[\s\-.,()=]+' # so that "upsert" finds Collection.upsert

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

nav:
  - Home: README.md
  - Learn:
      - guide.md
      - torch.md
      - importing.md
      - scaling-out.md
  - Look up:
      - reference.md
      - formats.md
      - inputs.md
      - approximate-search.md
      - torch-support.md
      - sources.md
      - runtime.md
      - guarantees.md
      - performance.md
      - CHANGELOG.md
  - Contribute:
      - architecture.md
      - file-format.md
      - development.md
      - benchmarks.md
