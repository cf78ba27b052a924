"""One module for each command, whose main(arguments, signals) returns the exit code."""
