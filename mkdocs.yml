site_name: codemode
site_description: Give an agent one exec tool, whose JavaScript calls your Python functions.
strict: true
use_directory_urls: false  # So that the pages also work when opened from a folder.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /examples/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  icon: { logo: material/code-braces }
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra:
  generator: false
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            extensions: [docs/hooks.py]
            filters: public
            inherited_members: true
            members_order: source
            group_by_category: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_overloads: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Recipes:
      - recipes/rest-api.md
      - recipes/database.md
      - recipes/dataframes.md
      - recipes/approvals.md
      - recipes/quotas.md
      - recipes/desktop-client.md
      - recipes/testing-tools.md
  - Explanations:
      - concepts.md
      - durable.md
      - security.md
      - performance.md
      - architecture.md
  - Reference:
      - Tools and sessions:
          [tools.md, sessions.md, limits.md, declarations.md, search.md, learned-types.md]
      - Agents: [embedding.md, frameworks.md, agent.md]
      - Sources of tools:
          [openapi.md, mcp.md, mcp-config.md, mcp-login.md, saved-cells.md, workspace.md, workspace-tools.md]
      - Inside a cell: [cells.md, source.md, globals.md, documents.md, intl.md]
      - Services: [operating.md, storage.md, tracing.md, temporal.md, gateway.md]
      - Tests and commands: [testing.md, fuzzing.md, cli.md]
      - Python API:
          - api/runtime.md
          - api/tools.md
          - api/results.md
          - api/agent.md
          - api/providers.md
          - api/integrations.md
          - api/testing.md
  - Changelog: CHANGELOG.md
  - Contributing: CONTRIBUTING.md
