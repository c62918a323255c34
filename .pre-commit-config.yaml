# The hooks run the project's own pinned tools, so they agree with `make lint` and with CI.
repos:
  - repo: local
    hooks:
      - id: format
        name: ruff's fixes and formatting
        entry: make format
        language: system
        types_or: [python, jupyter]
        pass_filenames: false
      - id: lint
        name: ruff, mypy and import-linter
        entry: make lint
        language: system
        types_or: [python, jupyter, toml]
        pass_filenames: false
