"""The nvstore command, with a module for each command group."""
