"""One interface to a device, with the CPU, CUDA and a simulated card behind it."""
