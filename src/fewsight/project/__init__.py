"""The project directory: creating it, upgrading it and running its stages."""
