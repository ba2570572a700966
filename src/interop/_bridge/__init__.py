"""What bridge() does between torch and JAX. These modules import both."""
