"""Run the ``jaxlpa`` command as ``python -m jaxlpa``."""

from ._cli import main

if __name__ == "__main__":
    main()
