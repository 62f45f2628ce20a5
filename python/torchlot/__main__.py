"""The entry point of `python -m torchlot` and the `torchlot` command."""

from torchlot.tools.cli import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
