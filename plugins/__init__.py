"""The built-in plugins. They register through entry points, as those of any other package do."""
