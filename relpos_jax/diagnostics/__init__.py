"""What a machine does with the package: the check, the benchmark, compiling for absent chips."""
