"""Model files and servers that the benchmarks and the tests both make."""
