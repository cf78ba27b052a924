"""One module for each command. Each has main(arguments, signals), which returns the exit code."""
