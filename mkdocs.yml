site_name: codemode
site_description: Give an agent one exec tool, whose JavaScript calls your Python functions.
strict: true
use_directory_urls: false  # So that the pages also work when opened from a folder.
docs_dir: .docs_cache  # docs/stage.py fills it.
not_in_nav: /examples/

theme:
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
            extensions: [docs/hide_noise.py]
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
  - Start: [index.md, tutorial.md, concepts.md, embedding.md, frameworks.md, agent.md]
  - Define tools: [tools.md, values.md, recipes/database.md, search.md, saved-cells.md]
  - Connect sources:
      [openapi.md, mcp.md, mcp-config.md, recipes/desktop-client.md, gateway.md, workspace.md]
  - Ask a person: [approvals.md, recipes/approvals.md]
  - Run a service:
      [security.md, sessions.md, storage.md, durable.md, operating.md, recipes/quotas.md, temporal.md]
  - Test: [recipes/testing-tools.md, testing.md, fuzzing.md]
  - Look up:
      - cells.md
      - globals.md
      - documents.md
      - limits.md
      - cli.md
      - Python API:
          - api/runtime.md
          - api/tools.md
          - api/results.md
          - api/agent.md
          - api/providers.md
          - api/integrations.md
          - api/testing.md
      - The project: [performance.md, conformance.md, architecture.md, CHANGELOG.md, CONTRIBUTING.md]
