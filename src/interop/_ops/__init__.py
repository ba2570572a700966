"""interop.op: one kernel for the arrays of every library."""
