"""What every command that runs on ranks needs."""
