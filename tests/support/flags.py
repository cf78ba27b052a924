from hvdtrain.runs.reading_commands import read_command


def config_from_flags(arguments):
    """The config, and a name for its run."""
    command = read_command(arguments)
    return command.config, command.name
