"""Makes one world of the ranks, and knows the hardware that they run on."""
