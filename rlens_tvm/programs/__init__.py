"""C and C++: the compiler driver."""
