"""What the whole package stands on: the native module's hooks, the driver, and cleanup."""
