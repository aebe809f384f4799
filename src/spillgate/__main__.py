"""`python -m spillgate` is the `spillgate` command."""

from spillgate.cli import main

if __name__ == "__main__":
    main()
