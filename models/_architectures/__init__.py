"""The built-in models, a file each."""
