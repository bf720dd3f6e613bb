# The manual as a site: `hatch run docs:build` writes it to site/, and `hatch run docs:serve` shows it.
site_name: DockRL
site_description: Reinforcement-learning post-training of language and vision-language models

# It makes the menu from docs/README.md, and a page for each file outside docs/ that the manual links to.
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # it would be loaded from another host
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
