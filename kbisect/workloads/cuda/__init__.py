"""Raw CUDA kernels: compiling and launching them, the nine that ship with kbisect, and their mutants."""
