"""One module a command. Each measures, returns a `Report` and prints nothing."""
