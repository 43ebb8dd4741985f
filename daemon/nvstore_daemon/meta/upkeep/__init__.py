"""Background work, done in bounded steps that each commit on their own."""
