"""What other libraries and trainers say of their weights. Each module reads the description of one."""
