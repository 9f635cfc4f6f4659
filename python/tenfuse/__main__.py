"""The `tenfuse` command, which is a program inside the package."""

import os
import sys

from tenfuse import _libraries


def main() -> None:
    """Replaces this process with the program, which then finds the libraries that Python would."""
    variable = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
    directories = filter(None, [*_libraries.directories(), os.environ.get(variable)])
    program = os.path.join(_libraries.PACKAGE, "bin", "tenfuse")
    environment = {**os.environ, variable: os.pathsep.join(directories)}
    os.execve(program, ["tenfuse", *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
