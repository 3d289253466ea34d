"""TVM's RPC protocol, with a deadline on every step and a shared secret."""
