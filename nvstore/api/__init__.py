"""The blocking API that programs call."""
