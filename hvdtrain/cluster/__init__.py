"""Makes one world of the processes that a launcher started."""
