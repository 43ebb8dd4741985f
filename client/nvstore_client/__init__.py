"""What runs on a GPU node: the command line and the mount."""
