"""Where the step runs: devices, sharding, clusters, compiler options and signals."""
