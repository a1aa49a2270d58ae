"""Works out how much room there is, on the GPUs, in host memory and on disk."""
